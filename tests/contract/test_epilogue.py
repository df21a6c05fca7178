"""Gating, residuals, FP8 results, and RMSNorm on the way into a product."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from support.dlpack import allocation_of
from support.layouts import GUARD_BYTE, LAYOUTS, guarded
from support.products import (
    BFLOAT16,
    E4M3,
    E5M2,
    assert_equal,
    encoded,
    exact_problem,
    integers,
    powers_of_two,
    product,
    quantized,
    wide,
)

from fp8mm import dequantize, explain, grouped_matmul, linear, matmul, quantize

FLOATS = [BFLOAT16, np.float16, np.float32]
ROWS = [1, 20, 300]


def gate(y):
    first, second = np.split(y, 2, axis=-1)
    return np.maximum(first, 0) * second


def rms_norm(x, weight, eps=1e-6):
    return wide(x) / np.sqrt(np.mean(wide(x) ** 2, -1, keepdims=True) + eps) * wide(weight)


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("half", [1, 8, 44, 136, 256])
def test_the_activated_first_half_multiplies_the_second(run, m, half):
    problem = exact_problem(m, 2 * half, 144)
    problem["scale_a"] /= 8  # The products then stay within float16's range.
    for dtype in FLOATS:
        result = run(matmul, **problem, gated=True, activation="relu", out_dtype=dtype)
        assert_equal(result, gate(product(**problem)), dtype)
    assert_equal(run(matmul, **problem, gated=True), np.multiply(*np.split(product(**problem), 2, axis=-1)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(5, 44, 32), (140, 101, 32), (140, 64, 32)], ids=str)
def test_a_residual_of_any_type_and_layout_is_added_last(run, rng, layout, shape):
    problem = exact_problem(*shape)
    for dtype in FLOATS:
        residual = layout(integers(rng, shape[:2], dtype))
        result = run(matmul, **problem, activation="relu", residual=residual)
        assert_equal(result, np.maximum(product(**problem), 0) + wide(residual))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [(5,), (300,), (3, 50)], ids=str)
def test_out_may_be_its_own_residual(run, rng, layout, rows):
    problem = exact_problem(1, 72, 32) | {"a": integers(rng, (*rows, 32)), "scale_a": 0.5}
    for dtype in BFLOAT16, np.float32:
        out = layout(integers(rng, (*rows, 72), dtype))
        expected = product(**problem) + wide(out)
        assert run(matmul, **problem, residual=out, out=out) is out
        assert_equal(out, expected, dtype)


def test_a_residual_may_be_broadcast(run, rng):
    problem = exact_problem(150, 24, 32)
    for shape in (1, 24), (150, 1):
        residual = np.broadcast_to(integers(rng, shape, np.float16), (150, 24))
        assert_equal(run(matmul, **problem, residual=residual), product(**problem) + wide(residual))


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("n", [26, 96])
@pytest.mark.parametrize(("name", "dtype"), [("e4m3", E4M3), ("e5m2", E5M2)])
def test_an_fp8_result_is_scaled_and_saturated(run, m, n, name, dtype):
    problem = exact_problem(m, n, 64)
    problem["bias"][:2] = np.inf, np.nan
    for out_scale, gated in itertools.product([None, 0.003, np.array([0.7], BFLOAT16)], [False, True]):
        with np.errstate(invalid="ignore"):
            y = (gate(product(**problem)) if gated else np.maximum(product(**problem), 0)).astype(np.float32)
        multiplier = np.float32(1) / np.asarray(1 if out_scale is None else out_scale).astype(np.float32)
        result = run(matmul, **problem, activation="relu", gated=gated, out_dtype=name, out_scale=out_scale)
        assert_equal(result, encoded(y, multiplier, dtype), dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [5, 140])
def test_gated_codes_fill_a_uint8_out_and_nothing_around_it(run, layout, m):
    problem, out = exact_problem(m, 96, 32), layout(guarded((m, 48), np.uint8))
    run(matmul, **problem, activation="relu", gated=True, out=out, out_dtype="e5m2")
    assert_equal(out.view(E5M2), encoded(gate(product(**problem)), 1, E5M2), E5M2)
    out[...] = GUARD_BYTE
    assert (allocation_of(out) == GUARD_BYTE).all()


@pytest.mark.parametrize("half", [20, 64])
def test_groups_and_batches_take_the_whole_epilogue(run, rng, half):
    a, b = integers(rng, (3, 100, 48)), integers(rng, (3, 2 * half, 48)).swapaxes(1, 2)
    scale_b, bias = powers_of_two(rng, (3, 1, 2 * half)), integers(rng, (3, 1, 2 * half), np.float32)
    residual = integers(rng, (3, 100, half), BFLOAT16)
    options = {"bias": bias, "activation": "relu", "gated": True}
    expected = gate(product(a, b, 2, scale_b, bias)) + wide(residual)
    assert_equal(run(matmul, a, b, 2, scale_b, residual=residual, **options), expected)

    expected[2, 70:] = wide(residual[2, 70:])  # Rows past the last offset have no product to add.
    offsets, residual = np.array([100, 200, 270], np.int32), residual.reshape(300, half)
    result = run(grouped_matmul, a.reshape(300, 48), b, 2, scale_b, offsets, residual=residual, **options)
    assert_equal(result, expected.reshape(300, half))


def test_an_empty_sum_still_gets_its_epilogue(run, rng):
    problem, residual = exact_problem(3, 10, 0), integers(rng, (3, 5), np.float32)
    result = run(matmul, **problem, activation="relu", gated=True, residual=residual)
    assert_equal(result, gate(product(**problem)) + residual)
    assert run(explain, **problem, gated=True, residual=residual).promotes


@pytest.mark.parametrize("shape", [(40,), (3, 1000), (2, 200, 64), (2, 40000)], ids=str)
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(BFLOAT16, BFLOAT16), (np.float16, np.float32), FLOATS[::-2]])
def test_quantize_normalizes_each_row(run, rng, shape, dtype, weight_dtype):
    x = (rng.standard_normal(shape) * rng.uniform(0.1, 30, (*shape[:-1], 1))).astype(dtype)
    weight = rng.standard_normal(2 * shape[-1]).astype(weight_dtype)
    for rms_weight, amax_limit in (weight[: shape[-1]], np.inf), (weight[::2], 2.0):
        data, scale = run(quantize, x, rms_weight=rms_weight, rms_eps=0.25, amax_limit=amax_limit)
        expected_data, expected_scale = quantized(rms_norm(x, rms_weight, 0.25), amax_limit=amax_limit)
        np.testing.assert_allclose(scale, expected_scale, rtol=1e-6)
        steps = np.abs(data.view(np.uint8).astype(int) - expected_data.view(np.uint8))
        assert steps.max() <= 1 and steps.mean() < 0.03


def test_a_row_of_zeros_stays_zero_and_a_nan_spoils_only_its_own_row(run):
    x = np.array([[0, 0, 0, 0], [1, np.nan, 2, 3], [3, -3, 3, 3]], np.float32)
    restored = dequantize(*run(quantize, x, rms_weight=np.full(4, 2, np.float32)), device="cpu")
    np.testing.assert_allclose(restored, [[0] * 4, [np.nan] * 4, [2, -2, 2, 2]], rtol=1e-6)


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("options", [{}, {"input_scale": 0.125}, {"amax_limit": 1.75}], ids=str)
def test_linear_is_a_whole_gated_block(run, rng, m, options):
    # Each row's root mean square is its magnitude, so the normalized values are exact in FP8.
    x = (rng.choice([-1, 1], (m, 256)) * 2.0 ** rng.integers(-3, 6, (m, 1))).astype(BFLOAT16)
    rms_weight, weight = rng.choice([0.875, 1.75, 3.5], 256).astype(BFLOAT16), integers(rng, (96, 256))
    residual, limit = integers(rng, (m, 48), np.float32), options.get("amax_limit", np.inf)
    options = options | {"rms_weight": rms_weight, "rms_eps": 0, "residual": residual, "out_dtype": "float32"}
    result = run(linear, x, weight, 0.5, activation="relu", gated=True, **options)
    expected = gate(product(rms_norm(x, rms_weight, 0).clip(-limit, limit), weight.T, 1, 0.5)) + residual
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("block", [None, (1, 128)])
@pytest.mark.parametrize("normalizes", [False, True])
def test_a_row_has_the_same_codes_among_many_among_few_and_when_unaligned(run, rng, block, normalizes):
    x = rng.standard_normal((600, 2056)).astype(BFLOAT16)
    options = {"block": block, "rms_weight": x[-1] if normalizes else None}
    many = run(quantize, x, **options)[:5]
    for rows in x[:5], np.hstack([x[:5, :1], x[:5]])[:, 1:]:
        few = run(quantize, rows, **options)
        assert few.data.tobytes() == many.data.tobytes() and few.scale.tobytes() == many.scale.tobytes()


def test_invariant_rows_are_normalized_alike_in_any_batch(run, rng):
    x, weight = rng.standard_normal((600, 4096)).astype(BFLOAT16), integers(rng, (8, 4096))
    options = {"rms_weight": x[-1], "accumulation": "invariant", "out_dtype": "float32", "activation": "silu"}
    batch = run(linear, x, weight, 1.0, **options)
    for m in 1, 5:
        assert run(linear, x[:m], weight, 1.0, **options).tobytes() == batch[:m].tobytes()


@pytest.mark.parametrize("m", [4, 200])
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_activations_are_accurate_to_a_16_bit_result_far_into_the_tail(run, m, dtype, activation):
    x = np.linspace(-9, 12, 4096, dtype=np.float32)
    problem = exact_problem(m, len(x), 0) | {"bias": x}
    argument = {"silu": wide(x), "gelu_tanh": np.sqrt(8 / np.pi) * (wide(x) + 0.044715 * wide(x) ** 3)}.get(activation)
    share = np.vectorize(math.erfc)(-wide(x) / np.sqrt(2)) / 2 if argument is None else 1 / (1 + np.exp(-argument))
    result, limits = run(matmul, **problem, activation=activation, out_dtype=dtype), ml_dtypes.finfo(dtype)
    expected = np.broadcast_to(wide(x) * share, result.shape)
    np.testing.assert_allclose(wide(result), expected, rtol=float(limits.eps), atol=float(limits.smallest_subnormal))
