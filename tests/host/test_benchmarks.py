"""Runs every section of bench/ on small shapes, with the CPU in the GPU's place."""

import importlib
import json
import sys
import types
from pathlib import Path

import pytest

import fp8mm

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

BENCH = Path(__file__).parents[2] / "bench"


class FixedTimer:
    """Gives fp8mm 10 ms a call, and every peer 20."""

    gpu_name = "no GPU"

    def race(self, graphs, **_):
        for graph in graphs.values():
            graph.replay()
        return {name: 1e4 if name.startswith("fp8mm") else 2e4 for name in graphs}


def scaled_mm(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum=False, out=None):
    if b.shape[1] % 16:
        raise RuntimeError("N must be a multiple of 16")
    assert b.stride(0) == 1
    if scale_a.ndim == 2 and scale_a.shape[1] > 1:
        scale_a, scale_b = (
            scale_a.repeat_interleave(128, 1),
            scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1),
        )
        return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


def scaled_grouped_mm(a, b, scale_a, scale_b, *, offs, out_dtype):
    if a.dim() == b.dim():
        scale_a, scale_b = scale_a.view(len(offs), -1, 1), scale_b.view(len(offs), 1, -1)
        return (grouped_mm(a.float(), b.float(), offs=offs) * scale_a * scale_b).to(out_dtype)
    return grouped_mm(a.float() * scale_a[..., None], b.float() * scale_b[..., None, :], offs=offs).to(out_dtype)


def grouped_mm(a, b, *, offs, bias=None, out_dtype=None):
    assert bias is None and out_dtype is None
    cuts = offs[:-1].tolist()
    if a.dim() == b.dim():
        return torch.stack([x @ w for x, w in zip(a.tensor_split(cuts, 1), b.tensor_split(cuts), strict=True)])
    if a.dim() == 3:
        return grouped_mm(b.T, a.mT, offs=offs).T
    return torch.cat([x @ w for x, w in zip(a.tensor_split(cuts), b, strict=True)])


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    paths = {"run": "run", "rig": "harness.rig", "shapes": "harness.shapes"}
    modules = types.SimpleNamespace(**{name: importlib.import_module(path) for name, path in paths.items()})
    shapes, shape = modules.shapes, modules.shapes.Shape

    importlib.import_module("torch._dynamo")

    class CpuRig(modules.rig.Rig):
        def __init__(self):
            self.timer, self.device = FixedTimer(), torch.device("cpu")
            self.counters = torch.zeros(1)

        def synchronize(self):
            pass

        def capture(self, entrants, calls):
            return {
                name: modules.rig.Graph(lambda e=entrant: e.call(calls - 1), 8) for name, entrant in entrants.items()
            }

    small = [shape(1, 32, 64), shape(70, 32, 64), shape(520, 16, 32)]
    modules.rig.Rig, modules.run.unavailable_reason = CpuRig, lambda: None
    shapes.SUITES.update(dict.fromkeys(shapes.SUITES, small[:1]), suite=small)
    shapes.LAYERS = shapes.OTHER_LAYERS = {"small": [(32, 64), (16, 32)]}
    shapes.SUITE_ROWS = shapes.OTHER_ROWS = shapes.MLP_ROWS = (1, 70)
    shapes.EPILOGUES, shapes.MLP = [small[1], shape(2, 16, 4096)], (64, 128)
    shapes.BLOCK_SCALED, shapes.QUANTIZED_LARGE = [shape(3, 256, 384)], [(130, 256)]
    shapes.SUSTAINED = shapes.ERROR_AGAINST_K = shapes.HOST = shapes.CPU = small[:1]
    shapes.MEMORY_BOUND, shapes.COMPUTE_BOUND, shapes.UNSEEN = *small[:2], shape(200, 16, 16)
    shapes.ODD_N, shapes.QUANTIZED = [shape(3, 21, 32)], [(4, 32)]
    shapes.REPACKED = small[0]
    shapes.GROUPED, shapes.MORE_GROUPED = [(4, shape(1, 16, 32))], [(2, shape(9, 16, 32))]
    ragged = importlib.import_module("sections.ragged_axes")
    ragged.ALONG_K = ragged.ALONG_N = [(3, shape(32, 48, 64))]
    shapes.MOE, shapes.MOE_TOKENS = [shapes.Experts(4, 2, 256, 128)], (1, 9)
    layers = importlib.import_module("sections.compiled_models")
    heads = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    layers.LLAMA.sizes.update(heads, intermediate_size=256)
    layers.QWEN.sizes.update(heads, moe_intermediate_size=32, num_experts=16)
    layers.CASES = [(model, min(tokens, 12)) for model, tokens in layers.CASES]
    layers.UNCAPTURED_CALLS = 1
    scopes, narrow = importlib.import_module("sections.scopes"), heads | {"intermediate_size": 64}
    scopes.LAYERS, scopes.CALLS = 1, 1
    scopes.CASES = [("bert", narrow | {"vocab_size": 1000}, [(2, 40)]), ("vit", narrow, [(1, 3, 224, 224)])]
    generate = importlib.import_module("sections.generate")
    generate.SIZES, generate.NEW_TOKENS = {"num_hidden_layers": 1, "vocab_size": 64}, 2
    top_k = importlib.import_module("sections.top_k")
    top_k.CASES = [search._replace(shape=shape(3, 300, 256)) for search in top_k.CASES[2:3] + top_k.CASES[-3:]]
    shapes.GRAM = [(256, 16, 0), (16, 256, 1)]
    shapes.TRAINING, shapes.FROZEN = [(40, 64, 128), (8, 32, 64)], small[1:2]
    experts = importlib.import_module("sections.trained_experts")
    experts.FROZEN = experts.TRAINED = [(shapes.Experts(4, 2, 64, 32), 40)]
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm, raising=False)
    monkeypatch.setattr(torch, "_grouped_mm", grouped_mm, raising=False)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    for peer in ("torchao", "vllm", "deep_gemm"):  # They need a GPU.
        monkeypatch.setitem(sys.modules, peer, None)
    modules.run.warm_up.run = lambda jobs: None
    yield modules.run
    for name in [name for name in sys.modules if name.partition(".")[0] in {path.stem for path in BENCH.iterdir()}]:
        del sys.modules[name]


def test_every_section_is_saved_and_can_be_reported_again(bench, tmp_path):
    assert bench.main(["all", "--out", str(tmp_path), "--commit", "abc123"]) == 0
    for section in bench.GROUPS["all"]:
        document = json.loads((tmp_path / f"{section}.json").read_text())
        assert (document["environment"]["commit"], document["failure"]) == ("abc123", None)
        assert document["rows"]
        assert not any("wrong" in row or "refused" in row for row in document["rows"])
    summary = (tmp_path / "summary.md").read_text()
    rowwise = next(line for line in summary.partition("## suite")[2].splitlines() if "fp8mm / rowwise " in line)
    assert [cell.split()[0] for cell in rowwise.split("|")[2:-1]] == ["2.000"] * 4
    assert "fp8mm linear / bfloat16 Linear" in summary and "fp8mm Linear / bfloat16 Linear" in summary
    assert bench.write_report(tmp_path) + "\n" == summary


def test_one_command_compares_with_the_fastest_peers_where_they_are_installed(bench, tmp_path, capsys):
    peers, shapes = importlib.import_module("harness.peers"), bench.shapes
    shapes.LAYERS = {"small": [(256, 256), (128, 384)]}
    shapes.SUITES["suite"] = shapes.BLOCK_SCALED

    def cutlass_scaled_mm(out, a, b, scale_a, scale_b, _bias=None):
        assert scale_a.T.is_contiguous() and scale_b.T.is_contiguous()
        out.copy_(scaled_mm(a, b, scale_a, scale_b, out_dtype=out.dtype))

    def fp8_gemm_nt(a, weight, out, **_):
        assert a[1].stride(0) == 1 and a[1].stride(1) % 4 == 0
        out.copy_(scaled_mm(a[0], weight[0].T, a[1], weight[1].T, out_dtype=out.dtype))

    def quantize_into(codes, x, scale, _limit, block=None):
        for out, part in zip((codes, scale), fp8mm.quantize(x, block=block), strict=True):
            out.copy_(part)

    def experts(self, x, ids, shares):
        weights = (
            fp8mm.Quantized(*pair, block=(128, 128) if self.by_blocks else None)
            for pair in zip(self.weights, self.scales, strict=True)
        )
        return fp8mm.moe(x, *weights, ids, shares)

    peers.vllm_folder, peers.has_deep_gemm = lambda: tmp_path, lambda: True
    peers._deep_gemm = lambda: types.SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt)
    peers._vllm = lambda: types.SimpleNamespace(
        cutlass_scaled_mm=cutlass_scaled_mm,
        dynamic_per_token_scaled_fp8_quant=quantize_into,
        per_token_group_fp8_quant=lambda x, codes, scale, *_: quantize_into(codes, x, scale, None, (1, 128)),
    )
    expert_peers = importlib.import_module("harness.expert_peers")
    expert_peers.VllmExperts._plain, expert_peers._in_engine = experts, lambda layer, *arguments: layer(*arguments)
    assert bench.main(["peers", "error", "--out", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    table = [line for line in output.partition("## Against the fastest peers")[2].splitlines() if "|" in line]
    assert [line.split("|")[-2].split()[0] for line in table[2:]] == ["2.000"] * 8
    # One of vLLM's ways is enough, and the others are reported.
    assert "Refused: vLLM rows CUTLASS" in output and "Wrong" not in output and "vLLM to bfloat16" in output


def test_a_wrong_result_is_not_timed_and_a_refusal_is_reported(bench, tmp_path, monkeypatch, capsys):
    def one_element_off(*arguments, matmul=fp8mm.matmul, **options):
        result = matmul(*arguments, **options)
        result[-1, -1] += 4
        return result

    monkeypatch.setattr(fp8mm, "matmul", one_element_off)
    assert bench.main(["host", "--shapes", "9x21x64", "--out", str(tmp_path)]) == 1
    (row,) = json.loads((tmp_path / "shapes.json").read_text())["rows"]
    assert set(row["us"]) == {"bfloat16"}
    assert {"fp8mm", "fp8mm fast"} <= set(row["wrong"])
    assert "Refused: rowwise in 1 cases, first 9x21x64: RuntimeError: N must be" in capsys.readouterr().out


def test_a_decoder_layer_with_one_wrong_projection_is_not_timed(bench, tmp_path, monkeypatch):
    layers = sys.modules["sections.compiled_models"]

    def convert_wrongly(layer, scope, convert=layers.convert):
        convert(layer, scope=scope)
        (
            layer.mlp.experts.down_proj_scale if hasattr(layer.mlp, "experts") else layer.mlp.down_proj.weight_scale
        ).neg_()

    monkeypatch.setattr(layers, "convert", convert_wrongly)
    assert bench.main(["decoder-layers", "--out", str(tmp_path)]) == 1
    rows = json.loads((tmp_path / "decoder-layers.json").read_text())["rows"]
    assert [(list(row["wrong"]), list(row["us"])) for row in rows] == [(["fp8mm"], ["bfloat16"])] * 4


def test_a_search_that_returns_the_second_best_is_not_timed(bench, tmp_path, monkeypatch):
    def with_wrong_places(a, b, k, matmul_topk=fp8mm.matmul_topk):
        values, places = matmul_topk(a, b, k + 1)
        return values[:, :-1], places[:, 1:]

    monkeypatch.setattr(fp8mm, "matmul_topk", with_wrong_places)
    assert bench.main(["top-k", "--out", str(tmp_path)]) == 1
    rows = json.loads((tmp_path / "top-k.json").read_text())["rows"]
    assert all(list(row["wrong"]) == ["fp8mm"] for row in rows if row["kind"] != "ascending")


def test_the_warm_up_can_run_alone(bench, tmp_path):
    started = []
    bench.warm_up.run = started.extend
    assert bench.main(["mlp", "odd-n", "--only-warm-up", "--out", str(tmp_path)]) == 0
    assert (started, list(tmp_path.iterdir())) == (["mlp 0"], [])


def test_a_failing_section_loses_no_other(bench, tmp_path, monkeypatch):
    monkeypatch.delattr(fp8mm, "grouped_matmul")
    assert bench.main(["grouped", "odd-n", "--out", str(tmp_path)]) == 1
    assert "grouped_matmul" in json.loads((tmp_path / "grouped.json").read_text())["failure"]
    assert json.loads((tmp_path / "odd-n.json").read_text())["rows"]
