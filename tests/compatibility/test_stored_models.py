"""The models that version 0.2.0 stored still open, and give the same results."""

import copy
import importlib
import pickle
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

import fp8mm.torch  # noqa: E402

FOLDER = Path(__file__).with_name("released") / "0.2"
EXPECTED = safetensors.load_file(FOLDER / "expected.safetensors")


def assert_gives(result, key):
    """The order of the CPU's float32 sums depends on the processor."""
    torch.testing.assert_close(result, EXPECTED[key], rtol=1e-5, atol=1e-6)


def assert_holds(model, stored):
    torch.testing.assert_close(dict(model.state_dict()), stored, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["pickle", "state dict"])
@pytest.mark.parametrize(("name", "block"), [("rows", None), ("blocks", (128, 128))])
def test_a_fused_model(monkeypatch, name, block, form):
    monkeypatch.syspath_prepend(FOLDER)
    state = safetensors.load_file(FOLDER / f"{name}.safetensors")
    if form == "pickle":
        model = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    else:
        model = torch.nn.Sequential(importlib.import_module("stored_model").Block()).eval()
        fp8mm.torch.convert(model, scope="all", block=block)
        model.load_state_dict(state)
    earlier = model.state_dict()
    for each in model, copy.deepcopy(model), model.share_memory():
        assert_gives(each(EXPECTED["x"]), name)
        assert_holds(each, state)
    assert_holds(model, dict(earlier))


def test_a_training_layer():
    model = torch.load(FOLDER / "training.pt", weights_only=False)
    assert_gives(result := model(EXPECTED["x"]), "training")
    result.sum().backward()
    assert type(model[0]) is fp8mm.torch.TrainingLinear and model[0].weight.grad.any()


def test_experts():
    experts = torch.load(FOLDER / "experts.pt", weights_only=False)
    assert_gives(experts(EXPECTED["hidden"], EXPECTED["routes"], EXPECTED["shares"]), "experts")
    assert torch.equal(experts.down_proj, fp8mm.torch.dequantize(experts.quantized("down_proj")))


@pytest.mark.parametrize("form", ["folder", "state dict"])
def test_a_mixture_of_experts(form):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    state = safetensors.load_file(FOLDER / "experts.safetensors")
    if form == "folder":
        model = importlib.import_module("fp8mm.transformers").from_pretrained(FOLDER / "pretrained")
    else:
        config = transformers.AutoConfig.from_pretrained(FOLDER / "pretrained")
        del config.quantization_config
        fp8mm.torch.convert(model := transformers.AutoModelForCausalLM.from_config(config).eval(), scope="all")
        model.load_state_dict(state)
    with torch.no_grad():
        assert_gives(model(EXPECTED["ids"]).logits, "logits")
    assert_holds(model, state)


def test_public_names_are_stored_under_their_public_paths():
    for name in {*fp8mm.torch.__all__} - {"functional"}:
        assert pickle.dumps(getattr(fp8mm.torch, name), 0).startswith(f"cfp8mm.torch\n{name}\n".encode())
