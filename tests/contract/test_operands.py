"""Floats and Quantized pairs as operands, in the shapes of numpy.matmul."""

import itertools

import numpy as np
import pytest
from support.dlpack import allocation_of
from support.layouts import GUARD_BYTE, LAYOUTS, guarded, interior
from support.products import BFLOAT16, E5M2, assert_equal, integers, lossless, powers_of_two, product, quantized, wide

from fp8mm import Quantized, dequantize, explain, grouped_matmul, linear, matmul, quantize, reference

# These are the shapes of a and b, less K. An empty one is a vector.
SHAPES = [
    ((5,), (9,)),
    ((), ()),
    ((5,), ()),
    ((2, 3, 5), ()),
    ((), (9,)),
    ((), (3, 9)),
    ((), (2, 3, 9)),
    ((1,), (1, 9)),
    ((1, 1), (1, 9)),
    ((5,), (3, 9)),
    ((1, 5), (3, 9)),
    ((3, 5), (1, 9)),
    ((3, 5), (1, 1, 1, 9)),
    ((2, 3, 5), (3, 9)),
    ((2, 3, 5), (2, 3, 9)),
    ((2, 3, 5), (2, 1, 9)),
    ((4, 1, 5), (3, 9)),
    ((2, 1, 3, 1, 2, 1, 1), (1, 2, 3, 2, 1, 1, 2)),
    ((2, 140), (3, 1, 72)),
    ((0, 5), (1, 9)),
    ((1, 5), (0, 9)),
    ((2, 1, 0), (3, 9)),
    ((2, 1, 5), (3, 0)),
]


def transposed(array):
    return array.swapaxes(-2, -1) if array.ndim > 1 else array


def packed(x, axis=-1):
    return Quantized(*quantized(x, axis if x.ndim > 1 else 0))


@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
@pytest.mark.parametrize("k", [0, 40])
def test_every_form_of_operand_in_numpy_s_shapes(run, rng, left, right, k):
    a, b = lossless(rng, (*left, k)), transposed(lossless(rng, (*right, k)))
    expected = np.asarray(wide(a) @ wide(b))
    for first, second in itertools.product([a, packed(a)], [b, packed(b, -2)]):
        assert_equal(run(matmul, first, second), expected)
        assert run(explain, first, second).promotes
    (codes_a, scale_a), (codes_b, scale_b) = packed(a), packed(b, -2)
    assert_equal(run(matmul, codes_a, codes_b, scale_a, scale_b), expected)
    assert_equal(run(matmul, codes_a, codes_b, scale_a[..., 0], scale_b[..., 0, :] if right else scale_b), expected)
    assert_equal(run(matmul, a, codes_b, scale_b=scale_b), expected)


@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_the_epilogue_follows_the_broadcast_and_stays_inside_out(run, rng, left, right):
    a, b = integers(rng, (*left, 24)), transposed(integers(rng, (*right, 24)))
    bias = integers(rng, right or 1, np.float32)
    sums = product(a if left else a[None], b if right else b[:, None], 2, -0.5, bias[..., None, :])
    shape = np.shape(wide(a) @ wide(b))
    residual = integers(rng, shape, np.float32)
    out = interior(guarded(shape, np.float32)) if shape else guarded((3,), np.float32)[1, ...]
    run(matmul, a, b, 2, np.full((1, 1), -0.5, BFLOAT16), bias=bias, activation="relu", residual=residual, out=out)
    assert_equal(out, np.asarray(np.maximum(sums, 0).reshape(shape) + residual))
    out[...] = guarded(shape, np.float32)
    assert (allocation_of(out) == GUARD_BYTE).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_floats_in_every_layout(run, rng, layout):
    for batch in (), (2, 3):
        a, b = lossless(rng, (*batch, 5, 40), BFLOAT16), transposed(lossless(rng, (*batch, 20, 40), np.float16))
        assert_equal(run(matmul, layout(a), layout(b), out_dtype="float32"), product(a, b, 1, 1))


@pytest.mark.parametrize("m", [1, 7, 150])
def test_floats_are_quantized_by_rows_and_by_columns(run, rng, m):
    a, b = rng.standard_normal((m, 256), np.float32), rng.standard_normal((256, 40), np.float32)
    (codes_a, scale_a), (codes_b, scale_b) = quantized(a), quantized(b, 0)
    expected = reference.matmul(codes_a, codes_b, scale_a, scale_b)
    assert_equal(run(matmul, a, b, accumulation="invariant"), expected)
    assert_equal(run(linear, a, b.T, accumulation="invariant"), expected)
    assert_equal(reference.matmul(a, b), expected)
    assert_equal(reference.linear(packed(a), packed(b.T)), expected)
    assert_equal(reference.grouped_matmul(a, b[None], offsets=np.array([m])), expected)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
def test_the_result_has_the_type_of_a_floating_a(run, rng, dtype):
    a, weight = lossless(rng, (3, 32), dtype), lossless(rng, (8, 32))
    assert_equal(run(matmul, a, packed(weight).T), product(a, weight.T, 1, 1), dtype)


@pytest.mark.parametrize("ends", [[1], [0, 1, 1], [3, 3, 140]], ids=str)
def test_groups_take_floats_and_pairs(run, rng, ends):
    a, experts = lossless(rng, (ends[-1], 32)), lossless(rng, (len(ends), 24, 32))
    spans = itertools.pairwise([0, *ends])
    expected = np.vstack([a[start:end] @ expert.T for expert, (start, end) in zip(experts, spans, strict=True)])
    for first, second in itertools.product([a, packed(a)], [transposed(experts), packed(experts).mT]):
        assert_equal(run(grouped_matmul, first, second, offsets=np.array(ends, np.int32)), expected)


def test_linear_takes_pairs_with_any_scale_that_is_constant_along_k(run, rng):
    x, codes, bias = lossless(rng, (2, 3, 32)), integers(rng, (32, 32)), integers(rng, 32, np.float32)
    for scale in 0.5, np.array(2, np.float32), powers_of_two(rng, (32, 1), BFLOAT16):
        expected = product(x, codes.T, 1, np.transpose(scale), bias)
        for first in x, packed(x):
            assert_equal(run(linear, first, Quantized(codes, scale), bias=bias), expected)


def test_a_pair_of_bytes_knows_its_format(run, rng):
    a, b = integers(rng, (3, 32)), integers(rng, (32, 8), E5M2)
    pair = Quantized(b.view(np.uint8), 0.5, "e5m2")
    assert_equal(run(dequantize, pair), wide(b) / 2)
    assert_equal(run(matmul, Quantized(a.view(np.uint8), 2, "e4m3"), pair), product(a, b, 1, 1))
    assert_equal(run(matmul, a.view(np.uint8), pair, 2, format="e4m3"), product(a, b, 1, 1))
    x = lossless(rng, (3, 32))
    assert_equal(run(matmul, x, b.view(np.uint8), scale_b=1, format="e5m2"), product(x, b, 1, 1))


def test_quantize_returns_a_pair_that_dequantize_takes(run, rng):
    x = lossless(rng, (4, 32))
    pair = run(quantize, x, format="e5m2")
    assert isinstance(pair, Quantized) and (pair.format, pair.shape) == ("e5m2", (4, 32))
    assert_equal(run(dequantize, pair), x)
    assert_equal(run(dequantize, pair.T, out_dtype="float16"), x.T, np.float16)


@pytest.mark.parametrize("shape", [(1, 64), (150, 40), (2, 33, 200)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_matrix_times_its_transpose_has_the_bits_of_two_separate_ones(run, rng, shape, dtype):
    x = rng.standard_normal(shape).astype(dtype)
    for a in x, x.swapaxes(-2, -1):
        b, options = a.swapaxes(-2, -1), {"accumulation": "invariant", "gated": a.shape[-2] % 2 == 0}
        assert_equal(run(matmul, a, b, **options), run(matmul, a, b.copy(), **options), dtype)


def test_linear_treats_x_by_its_options_even_if_it_is_the_weight(run, rng):
    x = rng.standard_normal((20, 64), np.float32)
    for options in {"amax_limit": 1}, {"input_scale": 0.001}, {"rms_weight": x[0]}:
        assert_equal(run(linear, x, x, **options), run(linear, x, x.copy(), **options))


@pytest.mark.parametrize(("small", "large", "dtype"), [(1e-37, 1e20, np.float32), (1e-38, 1e30, BFLOAT16)])
@pytest.mark.parametrize("rows", [1, 40])
def test_tiny_rows_times_huge_columns(run, rng, rows, small, large, dtype):
    for left, right in (small, large), (large, small):
        a, b = ((size * rng.standard_normal((each, 256))).astype(dtype) for size, each in ((left, rows), (right, 300)))
        for weight in b, run(quantize, b, block=(128, 128)):
            error = wide(run(matmul, a, weight.T)) - wide(a) @ wide(b).T
            assert np.linalg.norm(error) < 0.05 * np.linalg.norm(wide(a) @ wide(b).T)
