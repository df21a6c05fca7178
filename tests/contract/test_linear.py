import numpy as np
import pytest
from support.layouts import LAYOUTS
from support.products import (
    BFLOAT16,
    E5M2,
    assert_equal,
    assert_within_bound,
    encoded,
    integers,
    powers_of_two,
    product,
    quantized,
)

from fp8mm import linear, matmul


def exact_layer(rng, rows, n, k, dtype=np.float32):
    """Each row of x peaks at 3.5, so it is scaled by 128 and loses nothing."""
    x = integers(rng, (*rows, k), dtype)
    x[..., :1] = 3.5
    weights = {"weight": integers(rng, (n, k)), "weight_scale": powers_of_two(rng, (n, 1))}
    return {"x": x, **weights, "bias": integers(rng, n, dtype)}


def layer_output(x, weight, weight_scale, bias):
    return product(x, weight.T, 1, np.reshape(weight_scale, -1), bias)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("shape", [((), 9, 5), ((1,), 64, 256), ((2, 9), 33, 130), ((300,), 72, 144)], ids=str)
def test_the_result_is_exact_and_has_the_type_of_x(run, rng, shape, dtype):
    layer = exact_layer(rng, *shape, dtype)
    assert_equal(run(linear, **layer), layer_output(**layer), dtype)


@pytest.mark.parametrize("shape", [((0,), 3, 5), ((2,), 0, 5), ((2,), 3, 0)], ids=str)
def test_empty_layers(run, rng, shape):
    layer = exact_layer(rng, *shape)
    assert_equal(run(linear, **layer), layer_output(**layer))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(run, rng, layout):
    layer = exact_layer(rng, (2, 5), 20, 40, BFLOAT16)
    assert_equal(run(linear, **{name: layout(value) for name, value in layer.items()}), layer_output(**layer), BFLOAT16)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_bits_of_a_single_row_do_not_depend_on_its_layout(run, rng, layout):
    x = rng.standard_normal((1, 4096), np.float32)
    weight, weight_scale = quantized(rng.standard_normal((300, 4096)))
    assert_equal(run(linear, layout(x), weight, weight_scale), run(linear, x, weight, weight_scale))


def test_weight_scales_as_checkpoints_save_them(run, rng):
    layer = exact_layer(rng, (3,), 16, 32)
    column = layer["weight_scale"].astype(BFLOAT16)
    for scale in column, column[:, 0], column.T, column[0], -2.0:
        assert_equal(run(linear, **layer | {"weight_scale": scale}), layer_output(**layer | {"weight_scale": scale}))


def test_format_describes_the_weight_and_the_activation_comes_last(run, rng):
    layer = exact_layer(rng, (3,), 16, 32)
    codes = layer["weight"].astype(np.float32).astype(E5M2).view(np.uint8)
    result = run(linear, **layer | {"weight": codes}, format="e5m2", activation="relu", out_dtype="float16")
    assert_equal(result, np.maximum(layer_output(**layer), 0), np.float16)


@pytest.mark.parametrize("m", [3, 200])
@pytest.mark.parametrize("amax_limit", [None, 1.5])
def test_it_is_quantize_then_matmul(run, rng, m, amax_limit):
    x = rng.standard_normal((m, 300), np.float32)
    weight, weight_scale = quantized(rng.standard_normal((40, 300)))
    a, scale_a = quantized(x, amax_limit=amax_limit or np.inf)
    assert_within_bound(
        run(linear, x, weight, weight_scale, amax_limit=amax_limit), a, weight.T, scale_a, weight_scale.T
    )
    result = run(linear, x, weight, weight_scale, amax_limit=amax_limit, accumulation="invariant")
    assert_equal(result, matmul(a, weight.T, scale_a, weight_scale.T, accumulation="invariant", device="cpu"))


@pytest.mark.parametrize("input_scale", [0.003, np.full(1, 0.003, np.float32), np.full((), 0.003, BFLOAT16)], ids=repr)
def test_a_static_scale_saturates_and_passes_nan_on(run, rng, input_scale):
    x = rng.standard_normal((6, 64), np.float32)
    x[4, 0], x[5, 1] = np.inf, np.nan
    weight, weight_scale = quantized(rng.standard_normal((16, 64)))
    scale = np.asarray(input_scale).astype(np.float32)
    a = encoded(x, np.float32(1) / scale)
    result = run(linear, x, weight, weight_scale, input_scale=input_scale)
    assert_within_bound(result[:4], a[:4], weight.T, scale, weight_scale.T)
    assert np.isnan(result[4:]).all()
