"""What users stored with version 0.1.0 still opens, and gives the same values. released/README.md lists the files."""

import copy
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.child_process import child_environment
from support.products import assert_equal

import fp8mm

RELEASED = Path(__file__).with_name("released")


def unpickled(name):
    return pickle.loads((RELEASED / f"{name}.pickle").read_bytes())


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def fp8mm_torch(torch):
    import fp8mm.torch

    return fp8mm.torch


@pytest.fixture
def tensors(torch):
    safetensors = pytest.importorskip("safetensors.torch")
    return lambda name: safetensors.load_file(RELEASED / f"{name}.safetensors")


@pytest.fixture
def check_model(torch, tensors):
    def check(model):
        expected = tensors("expected")
        # The order of the CPU's float32 sums depends on the processor.
        torch.testing.assert_close(model(expected["x"]), expected["y"], rtol=1e-5, atol=1e-6)
        state = model.state_dict()
        for name, stored in tensors("state_dict").items():
            torch.testing.assert_close(state[name], stored, rtol=0, atol=0)

    return check


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict(torch, fp8mm_torch, tensors, check_model, device):
    nn = torch.nn
    with torch.device(device):
        model = nn.Sequential(nn.Linear(64, 50), nn.GELU(), nn.Linear(50, 32), nn.Linear(32, 16, bias=False))
    fp8mm_torch.convert(model)
    model.load_state_dict(tensors("state_dict"), assign=device == "meta")
    check_model(model)


def test_a_whole_model(torch, fp8mm_torch, check_model):
    """Unpickling skips __init__, so these layers lack any attribute that was added since."""
    model = torch.load(RELEASED / "whole_model.pt", weights_only=False)
    assert type(model[0]) is fp8mm_torch.Linear
    assert "in_features=64, out_features=50" in repr(model)
    check_model(model)
    model.to("cpu", torch.float32).load_state_dict(model.state_dict())
    check_model(copy.deepcopy(model))


def test_a_result_of_quantize(torch, tmp_path):
    x = torch.tensor([[896.0, 2, -4], [3, -448, 4]])
    # A program that saves one today must also still read it with torch.load's defaults.
    torch.save(fp8mm.quantize(x), tmp_path / "quantized.pt")
    for folder in RELEASED, tmp_path:
        data, scale = torch.load(folder / "quantized.pt")
        assert (data.dtype, scale.tolist()) == (torch.float8_e4m3fn, [[2], [1]])
        assert fp8mm.dequantize(data, scale).tolist() == x.tolist()


def test_each_stored_form_of_a_quantized(torch):
    folder = RELEASED / "0.2"
    pickled = pickle.loads((folder / "quantized.pickle").read_bytes())
    rows, blocks = (torch.load(folder / f"quantized_{name}.pt") for name in ("rows", "blocks"))
    floats = pytest.importorskip("safetensors.torch").load_file(folder / "expected.safetensors")["w"]
    stored = fp8mm.Quantized(*rows), pickled["torch"], blocks, pickled["numpy"]
    for w, block in zip(stored, (None, None, (1, 128), (128, 128)), strict=True):
        assert (w.format, w.block) == ("e4m3", block)
        assert_equal(np.asarray(w.dequantize()), fp8mm.quantize(floats, block=block).dequantize().numpy())


def test_a_plan():
    fields = {"backend": "cuda", "device": "cuda:1", "kernel": "gemm", "promotes": True, "split_k": 2, "grid": 132}
    fields |= {"cluster": 4, "stages": 6, "store": "tma", "scratch_bytes": 4096}
    fields |= {"repacking": ("b, whose K axis is not contiguous",)}
    plan = unpickled("plan")
    assert {name: getattr(plan, name) for name in fields} == fields
    assert plan == fp8mm.Plan(**fields)
    assert "gemm on cuda:1" in str(plan)


def test_a_driver_error():
    error = unpickled("driver_error")
    assert (type(error), str(error), error.call, error.code) == (fp8mm.DriverError, "no room", "cuMemAlloc", 2)


def test_a_conversion(fp8mm_torch):
    conversion = unpickled("conversion")
    assert conversion == fp8mm_torch.Conversion(["up"], {"lm_head": "skip names it"})
    assert "left lm_head: skip names it" in str(conversion)


def test_a_benchmark_s_results(tmp_path):
    shutil.copy(RELEASED / "grouped.json", tmp_path)
    # As a script, report.py finds its neighbours only without PYTHONSAFEPATH.
    environment = child_environment() | {"PYTHONSAFEPATH": ""}
    subprocess.run([sys.executable, RELEASED.parents[2] / "bench" / "report.py", tmp_path], env=environment, check=True)
    assert "1.223" in (tmp_path / "summary.md").read_text()
    assert "| 8 of 4x4096x14336 | 140.6 | 165.2 |" in " ".join((tmp_path / "tables.md").read_text().split())
