"""The decoder layer that bench/decoder_layers.py times, at a small size on the CPU."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    yield SimpleNamespace(**runpy.run_path(str(BENCH / "decoder_layers.py")), check=sys.modules["rig"].check)
    for path in BENCH.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize("step", [(3, 1, 20), (2, 12, 12)])
def test_the_converted_layer_passes_the_check_and_a_wrong_one_does_not(bench, step):
    sizes, cpu = bench.Sizes(heads=4, kv_heads=2, intermediate=256), torch.device("cpu")
    layers = bench.build_layers(sizes, cpu)
    entrants = bench.entrants(layers, sizes, bench.Step(*step), cpu)
    errors = bench.check(entrants)["error"]
    assert errors["bfloat16"] == 0 < errors["fp8mm"] < 0.12
    layers["fp8mm"].down_proj.weight_scale.neg_()
    assert list(bench.check(entrants)["wrong"]) == ["fp8mm"]
