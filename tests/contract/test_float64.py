"""float64 is read as float32, and what lies below that range never passes for zeros."""

import numpy as np
import pytest
from support.experts import random_layer
from support.products import E4M3, wide

import fp8mm
from fp8mm import dequantize, linear, matmul, matmul_topk, moe, quantize

ONES, CODES = np.ones((6, 40)), np.ones((6, 40), E4M3)
TINY_ROW = ONES * np.array([1, 1, -1e-50, 0, 1, 1])[:, None]
TINY_SCALE = np.array([1, 1e-50, 1, 1, 1, 1])
LOSSES = {
    "a has values along axis 1 that reach only 1e-50": lambda **place: matmul(TINY_ROW, ONES.T, **place),
    "b has values along axis 0": lambda **place: matmul(ONES, TINY_ROW.T, **place),
    "a has values along axis 0": lambda **place: matmul_topk(TINY_ROW[2], ONES.T, 2, **place),
    "weight has values along axis 1": lambda **place: linear(ONES, TINY_ROW, **place),
    "x has values along axis 0": lambda **place: quantize(TINY_ROW.T, axis=0, **place),
    "x has values along axis 1": lambda **place: quantize(1e-50 * ONES, axis=None, **place),
    "scale_b has a value of 1e-50": lambda **place: matmul(CODES, CODES.T, 1, TINY_SCALE, **place),
    "scale has a value of 1e-50": lambda **place: dequantize(CODES, TINY_SCALE[:, None], **place),
    "scale_a is 1e-50, which is zero in float32": lambda **place: matmul(CODES, CODES.T, 1e-50, 1e30, **place),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("message", LOSSES)
def test_on_the_host_it_is_refused(message, device):
    with pytest.raises(ValueError, match=message):
        LOSSES[message](device=device)


def test_a_mixture_of_experts_refuses_it_before_it_writes(rng):
    layer, out = random_layer(rng, dtype=np.float64), np.full((9, 48), 7, np.float32)
    for change in {"x": 1e-50 * layer["x"]}, {"down": (layer["down"].data, np.full(4, 1e-50))}:
        with pytest.raises(ValueError, match="would become zero"):
            moe(**layer | change, out=out)
    assert (out == 7).all()


def test_zeros_and_tiny_values_beside_others_are_taken():
    x = np.array([[0, 0], [1e-50, 3.5], [2e-38, 0]])
    np.testing.assert_allclose(matmul(x, np.full(2, 1e10)), [0, 3.5e10, 2e-28], 0.05)


@pytest.mark.parametrize("keeps_float64", [False, True])
def test_under_jax_it_becomes_nan(keeps_float64):
    jax = pytest.importorskip("jax")
    import fp8mm.jax

    with jax.enable_x64(keeps_float64):
        tiny_row, tiny_scale = (jax.numpy.asarray(each) if keeps_float64 else each for each in (TINY_ROW, TINY_SCALE))
        for result, row in [
            (fp8mm.jax.matmul(tiny_row, ONES.T), 2),
            (fp8mm.jax.matmul(ONES, tiny_row.T).T, 2),
            (fp8mm.jax.dequantize(fp8mm.jax.quantize(tiny_row)), 2),
            (fp8mm.jax.matmul(CODES, CODES.T, tiny_scale, 1), 1),
            (fp8mm.jax.dequantize(CODES, tiny_scale[:, None]), 1),
        ]:
            assert np.isnan(wide(result)).any(1).nonzero()[0].tolist() == [row]


@pytest.fixture(params=["torch", "cupy", "jax"])
def on_gpu(request):
    """Moves float64 to a framework's GPU."""
    library = pytest.importorskip(request.param)
    if request.param == "jax":
        with library.enable_x64():
            yield library.numpy.asarray
    else:
        yield (lambda array: library.asarray(array).cuda()) if request.param == "torch" else library.asarray


def fetched(array):
    return wide(fp8mm.to_device(array).numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [1, 40, 5000])
def test_on_a_gpu_it_becomes_nan(on_gpu, depth):
    x = np.zeros((20, depth))
    x[0], x[1], x[2, -1], x[19] = 1, 1e-50, -1e-300, 1e-50
    x[19, -1] = 1
    ones, lost = np.ones((3, depth)), [1, 2]
    expected = x @ ones.T
    expected[lost] = np.nan
    np.testing.assert_allclose(fetched(matmul(on_gpu(x), on_gpu(ones).T)), expected, 1e-2)
    np.testing.assert_allclose(fetched(matmul(on_gpu(ones), on_gpu(x.T.copy()))), expected.T, 1e-2)
    assert np.isnan(fetched(quantize(on_gpu(x)).dequantize())).any(1).nonzero()[0].tolist() == lost
    scaled = dequantize(quantize(on_gpu(ONES)).data, on_gpu(TINY_SCALE[:, None]), format="e4m3")
    assert np.isnan(fetched(scaled)).any(1).nonzero()[0].tolist() == [1]


@pytest.mark.gpu
def test_a_matrix_and_its_transpose_share_one_float32_copy(rng):
    cupy = pytest.importorskip("cupy")
    x = cupy.asarray(rng.standard_normal((300, 200)))
    for a in x, x.T:
        assert "b: it shares the codes of a" in fp8mm.explain(a, a.T).repacking
        assert (matmul(a, a.T) == matmul(a, a.T.copy())).all()
