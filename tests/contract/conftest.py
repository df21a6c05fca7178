"""Every contract test runs three ways: on the CPU, on arrays in GPU memory, and on host arrays sent to the GPU."""

import functools

import numpy as np
import pytest
from support.dlpack import Producer, allocation_of
from support.products import map_arrays

import fp8mm


def run_on_host_arrays(device, operation, *arguments, **options):
    return operation(*arguments, device=device, **options)


def run_on_gpu_arrays(operation, *arguments, **options):
    """Mirrors each array's whole allocation on the GPU, so that strides, offsets and guard bands carry over."""
    mirrors = {}

    def mirrored(array):
        if isinstance(array, fp8mm.Quantized):
            return map_arrays(mirrored, array)
        if isinstance(array, tuple):
            return tuple(map(mirrored, array))
        if not isinstance(array, np.ndarray):
            return array
        memory = allocation_of(array)
        if memory.ctypes.data not in mirrors:
            mirrors[memory.ctypes.data] = fp8mm.to_device(memory)
        return Producer(array, mirrors[memory.ctypes.data], array.ctypes.data - memory.ctypes.data)

    out = options.get("out")
    first = arguments[0] if arguments else options.get("a", options.get("x"))
    is_fp8 = isinstance(first, fp8mm.Quantized) or getattr(first, "itemsize", 0) == 1
    if out is None and is_fp8 and operation in (fp8mm.matmul, fp8mm.grouped_matmul, fp8mm.linear):
        options.setdefault("out_dtype", "float32")  # This is the default for NumPy arrays.
    result = operation(*map(mirrored, arguments), **{name: mirrored(value) for name, value in options.items()})
    if out is not None:
        memory = allocation_of(out)
        memory[:] = mirrors[memory.ctypes.data].numpy()
        return out
    if isinstance(result, fp8mm.Quantized):
        return map_arrays(fp8mm.DeviceArray.numpy, result)
    if isinstance(result, tuple):
        return tuple(array.numpy() for array in result)
    return result.numpy() if isinstance(result, fp8mm.DeviceArray) else result


@pytest.fixture(
    params=[
        pytest.param(functools.partial(run_on_host_arrays, "cpu"), id="cpu"),
        pytest.param(run_on_gpu_arrays, id="gpu", marks=pytest.mark.gpu),
        pytest.param(functools.partial(run_on_host_arrays, "cuda"), id="upload", marks=pytest.mark.gpu),
    ]
)
def run(request):
    """Calls `operation(*arguments, **options)` with NumPy arrays in and out."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def jax_device(request):
    """Makes this platform JAX's default."""
    jax = pytest.importorskip("jax")
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param
