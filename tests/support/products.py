"""Operands for tests, and their products in float64."""

import ml_dtypes
import numpy as np

from fp8mm._ops.quantized import pack

E4M3, E5M2, BFLOAT16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16
FLOAT8 = {"e4m3": E4M3, "e5m2": E5M2}

# The tensor cores keep 14 bits of a running sum and truncate the rest, four times in each 128 of K, and they truncate
# every product on that grid too. All-positive data, the worst seen, loses 2**-10.8 of its sum on average.
ERROR_PER_PROMOTION = 2.0**-9


def integers(rng, shape, dtype=E4M3):
    """So small that every sum is exact, in any order and any accumulation."""
    return rng.integers(-3, 4, shape).astype(np.float32).astype(dtype)


def lossless(rng, shape, dtype=np.float32):
    """Each row peaks at 3.5 times a power of two of its own, so quantizing it loses nothing, and its sums are exact."""
    x = integers(rng, shape, np.float32)
    x[..., :1] = 3.5
    return (x * powers_of_two(rng, (*shape[:-1], 1))).astype(dtype)


def powers_of_two(rng, shape, dtype=np.float32):
    return rng.choice([-2.0, -0.5, 0.25, 0.5, 1.0, 2.0], shape).astype(dtype)


def exact_problem(m, n, k, *, seed=0, formats=(E4M3, E4M3)):
    """The arguments of a matmul whose float32 result is exact. Both operands are K-major."""
    rng = np.random.default_rng(seed)
    return {
        "a": integers(rng, (m, k), formats[0]),
        "b": integers(rng, (n, k), formats[1]).T,
        "scale_a": powers_of_two(rng, (m, 1)),
        "scale_b": powers_of_two(rng, (1, n)),
        "bias": integers(rng, n, np.float32),
    }


def wide(array):
    return np.asarray(array).astype(np.float64)


def product(a, b, scale_a, scale_b, bias=0.0):
    """The scales and the bias must broadcast to the result."""
    return wide(a) @ wide(b) * wide(scale_b) * wide(scale_a) + wide(bias)


def assert_equal(result, expected, dtype=np.float32):
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    np.testing.assert_array_equal(wide(result), wide(expected.astype(np.float32).astype(dtype)))


def assert_within_bound(result, a, b, scale_a, scale_b, bias=0.0, *, promoted=True):
    expected = product(a, b, scale_a, scale_b, bias)
    magnitude = product(*(np.abs(wide(factor)) for factor in (a, b, scale_a, scale_b)))
    lost = ERROR_PER_PROMOTION * (1 if promoted else -(-a.shape[-1] // 128))
    limits = ml_dtypes.finfo(result.dtype)
    bound = lost * magnitude + float(limits.eps) * np.abs(expected) + float(limits.smallest_subnormal)
    assert result.shape == expected.shape
    outside = ~(np.abs(wide(result) - expected) <= bound)
    assert not outside.any(), f"{outside.sum()} elements are outside the bound, first {np.argwhere(outside)[0]}"


def quantized(x, axis=-1, dtype=E4M3, amax_limit=np.inf):
    """The definition of quantize, step by step in float32."""
    x = x.astype(np.float32)
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    magnitudes = np.where(np.isfinite(x), np.abs(x), np.float32(0))
    amax = magnitudes.max(axis, keepdims=axis is not None, initial=0)
    amax = np.maximum(np.minimum(amax, np.float32(amax_limit)), largest * np.float32(2.0**-126))
    return encoded(x, largest / amax, dtype), np.asarray(amax / largest)


def encoded(x, multiplier, dtype=E4M3):
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        codes = np.asarray(np.clip(x * multiplier, -largest, largest)).astype(dtype).view(np.uint8)
    return np.where(np.isfinite(x), codes, np.uint8(0x7F)).view(dtype)


def map_arrays(function, pair):
    """Applies the function to the data and the scale of a Quantized."""
    return pack(function(pair.data), function(pair.scale), pair.format, pair.block)
