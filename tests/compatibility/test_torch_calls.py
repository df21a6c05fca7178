"""The calls of fp8mm.torch and torch.ops.fp8mm that version 0.1.0 took."""

import numpy as np
import pytest
from support.call_forms import both_ways
from support.frameworks import Torch
from support.products import BFLOAT16, E4M3, assert_equal, exact_problem, product, wide

torch = pytest.importorskip("torch")

from fp8mm.torch import Conversion, Linear, convert, linear, scaled_grouped_mm, scaled_mm  # noqa: E402

CPU = Torch(torch, "cpu")
PROBLEM = exact_problem(4, 16, 32)
Y = product(**PROBLEM)
UNBIASED = Y - PROBLEM["bias"]
A, B, SCALE_A, SCALE_B, BIAS = CPU.move_all(PROBLEM).values()
OFFSETS = torch.tensor([4], dtype=torch.int32)
# With maxima of 7, or of 3.5 under a limit or a fixed scale of 1 / 128, quantizing X loses nothing else.
X = A.float().index_fill(1, torch.tensor(0), 7)
FIXED_SCALE = torch.tensor([1 / 128])


def check(results, expected, dtype=np.float32):
    for result in results:
        assert_equal(CPU.fetch(result), expected, dtype)


def linear_result(limit=7, bias=BIAS):
    return product(X.clamp(max=limit).numpy(), PROBLEM["b"], 1, PROBLEM["scale_b"], np.asarray(bias))


def test_scaled_mm():
    required = {"input": A, "mat2": B, "scale_a": SCALE_A, "scale_b": SCALE_B}
    optional = {"bias": BIAS, "scale_result": None, "out_dtype": torch.float16, "use_fast_accum": True}
    check(both_ways(scaled_mm, required), UNBIASED, BFLOAT16)
    check(both_ways(scaled_mm, required | optional), Y, np.float16)
    check([scaled_mm(A, B, torch.tensor(0.5), torch.tensor(2.0))], wide(PROBLEM["a"]) @ wide(PROBLEM["b"]), E4M3)
    out = torch.empty(4, 16)
    assert scaled_mm(**required, out=out) is out
    check([out], UNBIASED)


def test_scaled_grouped_mm():
    required = {"input": A, "mat2": B[None], "scale_a": SCALE_A, "scale_b": SCALE_B}
    optional = {"bias": BIAS[None], "scale_result": None, "out_dtype": torch.float16, "use_fast_accum": True}
    check(both_ways(scaled_grouped_mm, required | {"input": A[None], "scale_a": SCALE_A.T}), UNBIASED[None], BFLOAT16)
    check(both_ways(scaled_grouped_mm, required | {"offs": OFFSETS} | optional), Y, np.float16)


def test_linear():
    required = {"x": X, "weight": B.T, "weight_scale": SCALE_B.T}
    check(both_ways(linear, required), linear_result(bias=0))
    for options in {"input_scale": FIXED_SCALE, "amax_limit": None}, {"input_scale": None, "amax_limit": 3.5}:
        check(both_ways(linear, required | {"bias": BIAS}, **options, accumulation="fast"), linear_result(3.5))


def test_the_operators():
    """A saved graph passes these arguments and no others, so any that a schema gains must trail and have defaults."""
    operators = torch.ops.fp8mm
    last = {"out_dtype": torch.float16, "accumulation": "accurate"}
    dense = {"a": A, "b": B, "scale_a": SCALE_A, "scale_b": SCALE_B, "offsets": None, "bias": BIAS} | last
    check(both_ways(operators.matmul.default, dense), Y, np.float16)
    grouped = dense | {"b": B[None], "offsets": OFFSETS, "bias": None}
    check(both_ways(operators.matmul.default, grouped), UNBIASED, np.float16)
    for bias, input_scale, amax_limit in (BIAS, FIXED_SCALE, None), (None, None, 3.5):
        arguments = {"x": X, "weight": B.T, "weight_scale": SCALE_B.T, "bias": bias, "input_scale": input_scale}
        results = both_ways(operators.linear.default, arguments | {"amax_limit": amax_limit} | last)
        check(results, linear_result(3.5, 0 if bias is None else bias), np.float16)
    results = both_ways(operators.dequantize.default, {"data": A, "scale": SCALE_A, "out_dtype": torch.float16})
    check(results, wide(PROBLEM["a"]) * PROBLEM["scale_a"], np.float16)


def settings(layer):
    return layer.in_features, layer.out_features, layer.amax_limit, layer.accumulation


def test_a_new_layer():
    sizes = {"in_features": 32, "out_features": 16}
    for layer in both_ways(Linear, sizes):
        assert settings(layer) == (32, 16, None, "accurate") and layer.input_scale is None
        layer.load_state_dict({"weight": B.T, "weight_scale": SCALE_B.T, "bias": BIAS})
        check(both_ways(layer, {"input": X}), linear_result())
        layer.input_scale = FIXED_SCALE
        check([layer(X)], linear_result(3.5))
    arguments = sizes | {"bias": True, "device": "meta", "dtype": torch.float16}
    for layer in both_ways(Linear, arguments, amax_limit=3.5, accumulation="fast"):
        assert settings(layer) == (32, 16, 3.5, "fast")
        assert layer.weight.is_meta and layer.weight_scale.shape == (16, 1) and layer.bias.dtype == torch.float16
    assert Linear(32, 16, False).bias is None


def test_from_linear():
    original = torch.nn.Linear(32, 4)
    original.load_state_dict({"weight": X, "bias": BIAS[:4]})
    for layer in both_ways(Linear.from_linear, {"layer": original}):
        assert settings(layer) == (32, 4, None, "accurate")
        assert torch.equal(layer.weight, X) and torch.equal(layer.bias, BIAS[:4])
    assert settings(Linear.from_linear(original, amax_limit=3.5, accumulation="fast")) == (32, 4, 3.5, "fast")


def model_with_tied_layer():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in ("up", "tied", "lm_head")})
    model["embed"] = torch.nn.Embedding(8, 8)
    model.tied.weight = model.embed.weight
    return model


def test_convert():
    conversion = convert(model=(model := model_with_tied_layer()))
    assert (conversion.converted, list(conversion.skipped)) == (["up"], ["tied", "lm_head"])
    assert both_ways(Conversion, {"converted": ["up"], "skipped": conversion.skipped}) == (conversion, conversion)
    assert type(model.up) is Linear and settings(model.up) == (8, 8, None, "accurate")

    for skip in "up", ["u*"], lambda name, layer: name == "up":
        assert convert(model_with_tied_layer(), skip).converted == ["lm_head"]
    model = model_with_tied_layer()
    assert convert(model, skip=(), untie=True, amax_limit=3.5, accumulation="fast").skipped == {}
    assert settings(model.tied) == (8, 8, 3.5, "fast")
