"""The CPU and the GPU are both held to the definition's bytes, and so to each other's."""

import numpy as np
import pytest
from support.layouts import LAYOUTS
from support.products import BFLOAT16, E4M3, FLOAT8, assert_equal, integers, powers_of_two, quantized, wide

from fp8mm import dequantize, quantize


def assert_quantizes(run, x, axis=-1, format="e4m3", amax_limit=None):
    data, scale = run(quantize, x, axis=axis, format=format, amax_limit=amax_limit)
    with np.errstate(invalid="ignore"):
        expected_data, expected_scale = quantized(x, axis, FLOAT8[format], amax_limit or np.inf)
    assert (data.shape, data.dtype) == (x.shape, FLOAT8[format])
    np.testing.assert_array_equal(data.view(np.uint8), expected_data.view(np.uint8))
    assert_equal(scale, expected_scale)
    return data, scale


@pytest.mark.parametrize("format", FLOAT8)
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_every_16_bit_value(run, rng, dtype, format):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    assert_quantizes(run, values.reshape(-1, 1), format=format)
    assert_quantizes(run, values.reshape(-1, 256), format=format)
    assert_quantizes(run, rng.permutation(values).reshape(-1, 64), format=format)
    for amax_limit in None, 448.0, 57344.0, 3.3:
        assert_quantizes(run, values, axis=None, format=format, amax_limit=amax_limit)


@pytest.mark.parametrize(
    "shape", [(1,), (9,), (3, 5), (2, 1), (0, 3), (3, 0), (2, 3, 17), (130, 70), (2, 4096), (2, 40001)], ids=str
)
def test_every_axis_of_any_shape(run, rng, shape):
    x = rng.standard_normal(shape, np.float32)
    for axis in None, -1, *range(x.ndim):
        assert_quantizes(run, x, axis)
        assert_quantizes(run, x.astype(BFLOAT16), axis)


def test_a_scalar_has_one_scale(run):
    assert_quantizes(run, np.array(-3, np.float32), axis=None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(run, rng, layout):
    x = layout(rng.standard_normal((3, 10, 40)).astype(np.float16))
    for axis in None, 0, 1, 2:
        assert_quantizes(run, x, axis)


def test_zero_and_tiny_rows_get_a_usable_scale(run):
    x = np.array([[0, -0.0, 0], [1e-37, -2e-37, 0], [1e-45, 0, 0], [np.nan, np.inf, -np.inf]], np.float32)
    data, scale = assert_quantizes(run, x)
    assert (np.isfinite(scale) & (scale > 0)).all()
    assert (wide(data[0]) == 0).all() and np.isfinite(wide(data[:3])).all()


def test_values_past_the_limit_saturate(run):
    data, _ = assert_quantizes(run, np.array([[1, 2.1, 3e38, -3e38]], np.float32), amax_limit=2)
    assert wide(data).tolist() == [[224, 448, 448, -448]]


@pytest.mark.parametrize("format", FLOAT8)
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
def test_dequantize_every_code(run, format, dtype):
    codes = np.arange(256, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        expected = codes.view(FLOAT8[format]).astype(np.float32) * np.float32(0.3)
    assert_equal(run(dequantize, codes.view(FLOAT8[format]), 0.3, out_dtype=dtype), expected, dtype)
    assert_equal(run(dequantize, codes, 0.3, format=format), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [19, 8216])
def test_dequantize_broadcasts_its_scale(run, rng, layout, width):
    data = integers(rng, (2, 5, width))
    for shape in (1,), (2, 5, 1), (1, 5, width), (2, 1, 1), (2, 5, width):
        scale = powers_of_two(rng, shape, BFLOAT16)
        assert_equal(run(dequantize, layout(data), layout(scale)), wide(data) * wide(scale))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)], ids=str)
def test_dequantize_degenerate_shapes(run, shape):
    assert_equal(run(dequantize, np.full(shape, 3, E4M3), 2), np.full(shape, 6))


@pytest.mark.parametrize("shape", [(1000, 16), (129, 200), (3, 300, 77), (20000, 136), (2, 3, 40, 264)], ids=str)
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
def test_columns_of_many_tiles_each_get_their_own_scale(run, rng, shape, dtype):
    x = (rng.standard_normal(shape) * rng.uniform(0.01, 100, shape[-1])).astype(dtype)
    x[..., -1, 0], x[..., 0, -1] = np.inf, 1000
    for part in x, x[..., 1:, 1:]:
        assert_quantizes(run, part, -2)
