"""Real vLLM engines, compiled and graphed, with and without the plug-in. They all start at once."""

import importlib.util
import json
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support import served_checkpoints, served_engine  # noqa: E402
from support.child_process import child_environment  # noqa: E402

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.whole_gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

LAYERS = 6
DENSE = served_checkpoints.LLAMA | {"num_hidden_layers": LAYERS, "hidden_size": 512, "intermediate_size": 1024}
SPARSE = served_checkpoints.QWEN3_MOE | {"num_hidden_layers": LAYERS, "hidden_size": 512}
DENSE_PRODUCTS = {"rms_weight": 1, "addend rms_weight": LAYERS - 1, "addend rms_weight silu": LAYERS, "": 2 * LAYERS}
# Each has a model, its format, and the products of one step. The last is quantized as it loads, by an engine in a child
# process.
CASES = {
    "rows": (DENSE, "compressed-row", DENSE_PRODUCTS),
    "blocks": (DENSE, "fp8-block", DENSE_PRODUCTS),
    "experts": (SPARSE, "fp8-block", {"rms_weight": 1, "addend rms_weight": LAYERS - 1, "": LAYERS}),
    "online": (SPARSE, "compressed-row", None),
}
ENGINES = {"fp8mm": {"additional_config": {"fp8mm": True}}, "stock": {}, "uncompiled": {"enforce_eager": True}}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """Maps each case to its folder and its engines' processes."""
    cases = {}
    for case, (model, format, _) in CASES.items():
        folder = tmp_path_factory.mktemp(case)
        served_checkpoints.write(folder, model, format)
        cases[case] = folder, {name: start(folder, name, is_online=case == "online") for name in ENGINES}
    yield cases
    for _, processes in cases.values():
        for process in processes.values():
            process.terminate()


def start(folder, name, is_online):
    source = {"model": f"{folder}/floats", "quantization": "fp8"} if is_online else {"model": f"{folder}/fp8"}
    environment = child_environment() | {
        "VLLM_CACHE_ROOT": str(folder / name),
        "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(is_online and name == "fp8mm")),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_DEEP_GEMM": "0",  # It compiles for minutes.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    command = [sys.executable, served_engine.__file__, folder / f"{name}.pt", json.dumps(source | ENGINES[name])]
    with open(folder / f"{name}.log", "w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)


def float_logits(folder):
    model, rows = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for batch in served_engine.prompts():
        ids = torch.nn.functional.pad(batch, (0, served_engine.STEPS - 1), value=served_engine.FORCED_TOKEN)
        rows.append(model(ids).logits[:, -served_engine.STEPS :].flatten(0, 1).detach())
    return torch.cat(rows)


def errors(logits, expected):
    """Returns each step's relative error. Log-probabilities are logits but for a constant."""
    logits, expected = (each - each.mean(1, keepdim=True) for each in (logits, expected))
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("case", CASES)
def test_an_engine_gives_stocks_logits(started, case):
    (folder, processes), (model, _, products) = started[case], CASES[case]
    floats = float_logits(folder / "floats")
    for name, process in processes.items():
        assert process.wait(600) == 0, (folder / f"{name}.log").read_text()[-6000:]
    results = {name: torch.load(folder / f"{name}.pt") for name in ENGINES}
    ours, stock, uncompiled = (result["logprobs"] for result in results.values())
    pairs = {"ours": (ours, stock), "control": (uncompiled, stock), "float": (ours, floats), "stock": (stock, floats)}
    # A median overlooks the few tokens that a rounding sends to another expert.
    off = {name: errors(*pair).median().item() for name, pair in pairs.items()}

    taken = "fp8mm took 24 linear layers," if model is DENSE else "linear layers and 6 expert layers,"
    assert taken in (folder / "fp8mm.log").read_text()
    assert "fp8mm took" not in (folder / "stock.log").read_text()
    assert results["fp8mm"].get("products") == products
    assert off["ours"] < 1.5 * off["control"]
    assert off["float"] < 1.15 * off["stock"]
    assert errors(ours, floats).max() < 2 * errors(stock, floats).max()
