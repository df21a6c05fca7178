"""The calls of torch.ops.fp8mm that graphs saved with version 0.1.0 make."""

import numpy as np
import pytest
from support.call_forms import both_ways
from support.frameworks import Torch
from support.products import assert_equal, exact_problem, product, wide

torch = pytest.importorskip("torch")

import fp8mm.torch  # noqa: E402, F401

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
