"""The calls on arrays that version 0.1.0 took, through fp8mm, fp8mm.reference and fp8mm.jax.

Functions may gain arguments, so these tests make the calls and check the values. They compare no signatures.
"""

import importlib

import numpy as np
import pytest
from support.call_forms import both_ways
from support.products import BFLOAT16, E4M3, E5M2, assert_equal, encoded, exact_problem, product, quantized, wide
from support.stand_in import StandIn, with_stand_in

import fp8mm

MATMUL = exact_problem(4, 16, 32)
BIAS = MATMUL.pop("bias")
A, B, SCALE_A, SCALE_B = MATMUL.values()
GROUPED = MATMUL | {"b": B[None], "offsets": np.array([4], np.int32)}
# Values that no scale below makes exact, so that each way of scaling gives its own result.
X = (wide(A) * [[1.1], [2.3], [0.7], [5]]).astype(np.float32)
LINEAR = {"x": X, "weight": B.T, "weight_scale": SCALE_B.T}
# Each function's leading arguments, and the name of the one among them that `format` describes.
PRODUCTS = {
    "fp8mm.matmul": (MATMUL, "b"),
    "fp8mm.grouped_matmul": (GROUPED, "b"),
    "fp8mm.linear": (LINEAR | {"x": A.astype(np.float32) * SCALE_A}, "weight"),
    "fp8mm.reference.matmul": (MATMUL, "b"),
    "fp8mm.jax.matmul": (MATMUL, "b"),
    "fp8mm.jax.grouped_matmul": (GROUPED, "b"),
    "fp8mm.jax.linear": (LINEAR | {"x": A.astype(np.float32) * SCALE_A}, "weight"),
}


def find(path):
    if ".jax." in path:
        pytest.importorskip("jax")
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def where_taken(path, **keywords):
    """fp8mm.jax has no out, device or stream, and the reference has no device or stream."""
    return {} if ".jax." in path or ".reference." in path else keywords


@pytest.mark.parametrize("path", PRODUCTS)
def test_products(path):
    function, (leading, weight) = find(path), PRODUCTS[path]
    is_linear = weight == "weight"
    fixed = {"input_scale": 1.0} if is_linear else {}
    defaults = {"bias": None, "activation": None, "out_dtype": None, "accumulation": "accurate", "format": None}
    for keywords in {}, defaults | where_taken(path, out=None, device=None, stream=None):
        for result in both_ways(function, leading, **fixed, **keywords):
            assert_equal(result, product(**MATMUL), BFLOAT16 if ".jax." in path and not is_linear else np.float32)

    expected = np.maximum(product(**MATMUL, bias=BIAS), 0)
    as_bytes = leading | {weight: leading[weight].astype(np.float32).astype(E5M2).view(np.uint8)}
    options = {"bias": BIAS[None], "activation": "relu", "format": "e5m2" if is_linear else ("e4m3", "e5m2"), **fixed}
    options |= where_taken(path, device="cpu")
    for accumulation in "accurate", "fast", "invariant":
        result = function(**as_bytes, **options, out_dtype="float16", accumulation=accumulation)
        assert_equal(result, expected, np.float16)
    if ".jax." not in path:
        out = np.empty((4, 16), BFLOAT16)
        assert function(**as_bytes, **options, out=out) is out
        assert_equal(out, expected, BFLOAT16)


@pytest.mark.parametrize("path", ["fp8mm.linear", "fp8mm.jax.linear"])
def test_linear_s_scalings(path):
    for options, (data, scale) in [
        ({}, quantized(X)),
        ({"input_scale": None, "amax_limit": None}, quantized(X)),
        ({"amax_limit": 2.0}, quantized(X, amax_limit=2.0)),
        ({"input_scale": 0.25}, (encoded(X, 4), 0.25)),
    ]:
        for result in both_ways(find(path), LINEAR | {"bias": BIAS}, **options):
            np.testing.assert_allclose(result, product(data, B, scale, SCALE_B, BIAS), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("path", ["fp8mm.quantize", "fp8mm.jax.quantize"])
def test_quantize(path):
    defaults = {"axis": -1, "format": "e4m3", "amax_limit": None, **where_taken(path, device=None, stream=None)}
    for options, expected in [
        ({}, quantized(X)),
        (defaults, quantized(X)),
        ({"axis": None, **where_taken(path, device="cpu")}, quantized(X, None)),
        ({"axis": 0, "format": "e5m2", "amax_limit": 2.0}, quantized(X, 0, E5M2, 2.0)),
    ]:
        for result in both_ways(find(path), {"x": X}, **options):
            data, scale = result
            assert_equal(data, expected[0], expected[0].dtype)
            assert_equal(scale, expected[1])


def test_dequantize():
    expected = wide(A) * SCALE_A
    for result in both_ways(fp8mm.dequantize, {"data": A, "scale": SCALE_A}):
        assert_equal(result, expected)
    result = fp8mm.dequantize(A.view(np.uint8), SCALE_A, out_dtype="float16", format="e4m3", device="cpu", stream=None)
    assert_equal(result, expected, np.float16)


def test_the_reference_promotes_by_default():
    """Carried in 14 bits, the first product swallows all of the others."""
    a = np.zeros((1, 256), E4M3)
    a[0, 0], a[0, 128:] = 256, 1
    assert fp8mm.reference.matmul(a, a.T, 1, 1).item() == 256**2 + 128
    assert fp8mm.reference.matmul(a, a.T, 1, 1, accumulation="fast").item() == 256**2


def test_explain_on_the_cpu():
    options = {"bias": None, "activation": "silu", "out_dtype": "float16", "out": None, "format": None, "stream": None}
    for leading in MATMUL, GROUPED:
        for plan in both_ways(fp8mm.explain, leading, device="cpu", accumulation="accurate", **options):
            assert plan == fp8mm.Plan(backend="cpu", device="cpu", kernel=plan.kernel, promotes=True)
            assert (plan.split_k, plan.repacking, plan.scratch_bytes) == (1, (), 0)
            assert plan.grid is plan.cluster is plan.stages is plan.store is None


def test_driver_error():
    for error in both_ways(fp8mm.DriverError, {"message": "no room", "call": "cuMemAlloc", "code": 2}):
        assert isinstance(error, RuntimeError)
        assert (str(error), error.call, error.code) == ("no room", "cuMemAlloc", 2)


@with_stand_in(gpus=(90, 90))
def test_device_arrays():
    assert fp8mm.is_available() is True
    assert fp8mm.to_device(X).device == "cuda:0"
    for array in both_ways(fp8mm.to_device, {"x": X, "device": "cuda:1"}):
        assert type(array) is fp8mm.DeviceArray
        assert (array.shape, array.ndim, array.size, array.dtype, array.device) == ((4, 32), 2, 128, X.dtype, "cuda:1")
        assert array.strides == X.strides and array.T.shape == array.mT.shape == (32, 4)
        for copy in array.numpy(), np.asarray(array), array.__array__(dtype=None, copy=None):
            assert_equal(copy, X)
        assert array.__dlpack_device__() == (2, 1)
        assert "dltensor_versioned" in repr(
            array.__dlpack__(stream=1, max_version=(1, 0), dl_device=(2, 1), copy=False)
        )


@with_stand_in(gpus=(90, 90))
def test_devices_and_streams_reach_the_launch():
    stand_in = StandIn()
    stand_in.make_current(1)
    stream = stand_in.create_stream()
    for function, leading in [
        (fp8mm.matmul, MATMUL),
        (fp8mm.grouped_matmul, GROUPED),
        (fp8mm.linear, LINEAR),
        (fp8mm.quantize, {"x": X}),
        (fp8mm.dequantize, {"data": A, "scale": SCALE_A}),
    ]:
        function(**leading, device="cuda:1", stream=stream)
        assert {(launch.gpu, launch.stream) for launch in stand_in.take_launches()} == {(1, stream)}, function


@with_stand_in()
def test_accumulation_is_accurate_by_default():
    """Only a GPU tells the modes apart, and only at sizes where promotion costs time."""
    squares = (fp8mm.to_device(np.zeros((side, side), E4M3)) for side in (2048, 3072, 4096, 1024))
    a = next(a for a in squares if not fp8mm.explain(a, a.T, 1, 1, accumulation="fast").promotes)
    assert fp8mm.explain(a, a.T, 1, 1).promotes

    def kernels(function, *arguments, **options):
        function(*arguments, **options)
        return [launch.kernel for launch in StandIn().take_launches()]

    x = fp8mm.to_device(np.zeros(a.shape, BFLOAT16))
    for call in (fp8mm.matmul, a, a.T, 1, 1), (fp8mm.linear, x, a, 1):
        assert kernels(*call) == kernels(*call, accumulation="accurate") != kernels(*call, accumulation="fast")
