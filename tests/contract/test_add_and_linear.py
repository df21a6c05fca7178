"""The vLLM plug-in's layer, whose quantizer adds the residual before it normalizes."""

import numpy as np
import pytest
from support.products import BFLOAT16

import fp8mm
from fp8mm._ops.operations import add_and_linear

# The longest rows do not fit in a block's registers, and many rows give each thread several vectors.
SHAPES = [(64,), (1, 4096), (5, 72), (2, 3, 384), (601, 256), (601, 1032), (7, 4104), (3, 20008), (0, 64)]


def arrays(rng, shape, dtype=BFLOAT16, block=None):
    x, addend = rng.standard_normal((2, *shape)).astype(dtype)
    weight = fp8mm.quantize(rng.standard_normal((48, shape[-1]), np.float32), block=block, device="cpu")
    return x, addend, weight, rng.standard_normal(shape[-1]).astype(dtype)


def assert_same_as_two_steps(run, x, addend, weight, **options):
    result, total = run(add_and_linear, x, addend, weight, **options)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) + addend.astype(np.float32)).astype(x.dtype)
    assert total.dtype == result.dtype == x.dtype
    np.testing.assert_array_equal(total.astype(np.float32), expected.astype(np.float32))
    product = run(fp8mm.linear, expected, weight, **options)
    np.testing.assert_array_equal(result.astype(np.float32), product.astype(np.float32))


@pytest.mark.parametrize("block", [None, (128, 128)])
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("shape", SHAPES)
def test_it_gives_the_bits_of_an_addition_and_a_layer(run, rng, shape, dtype, block):
    x, addend, weight, gain = arrays(rng, shape, dtype, block)
    assert_same_as_two_steps(run, x, addend, weight, rms_weight=gain)


@pytest.mark.parametrize("gain_dtype", [BFLOAT16, np.float32])
def test_it_takes_the_options_of_a_served_layer(run, rng, gain_dtype):
    x, addend, weight, gain = arrays(rng, (9, 256))
    options = {"bias": gain[:48], "input_scale": 0.05, "rms_eps": 0.5, "activation": "silu", "gated": True}
    assert_same_as_two_steps(run, x, addend, weight, rms_weight=gain.astype(gain_dtype), **options)


def test_x_may_have_any_layout_and_the_addend_any_address(run, rng):
    x, addend, weight, gain = arrays(rng, (9, 256))
    shifted = np.concatenate([gain[:1], addend.ravel()])[1:].reshape(x.shape)
    for layout in np.asfortranarray(x), np.tile(x, 2)[:, :256], np.broadcast_to(x[0], x.shape), shifted:
        for other in addend, shifted:
            assert_same_as_two_steps(run, layout, other, weight, rms_weight=gain)


def test_a_sum_that_overflows_spoils_only_its_row(run, rng):
    x, addend, weight, gain = arrays(rng, (3, 64), np.float16)
    x[1, 5] = addend[1, 5] = 60000
    result, total = run(add_and_linear, x, addend, weight, rms_weight=gain)
    assert total[1, 5] == np.inf
    assert np.isnan(result).all(1).tolist() == np.isnan(result).any(1).tolist() == [False, True, False]


def test_an_addend_that_the_kernel_would_misread_is_refused(run, rng):
    x, addend, weight, gain = arrays(rng, (4, 64))
    for wrong, error, message in [
        (addend.astype(np.float16), TypeError, "x's dtype"),
        (addend[:1], ValueError, r"must have the shape of x, \(4, 64\)"),
        (np.asfortranarray(addend), ValueError, "contiguous"),
    ]:
        with pytest.raises(error, match=message):
            run(add_and_linear, x, wrong, weight, rms_weight=gain)
    with pytest.raises(ValueError, match="needs rms_weight"):
        run(add_and_linear, x, addend, weight, rms_weight=None)
    with pytest.raises(ValueError, match="a weight with rows"):
        run(add_and_linear, x, addend, weight[:0], rms_weight=gain)
    *operands, gain = arrays(rng, (4, 60))
    with pytest.raises(ValueError, match="16 bytes"):
        run(add_and_linear, *operands, rms_weight=gain)
