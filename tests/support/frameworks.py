"""Moves NumPy arrays, FP8 and bfloat16 among them, into each framework and back."""

import ml_dtypes
import numpy as np
import pytest
from support.products import assert_equal, exact_problem, integers, product, quantized

import fp8mm

HOST_KINDS = ["numpy", "torch:cpu", "jax:cpu"]
GPU_KINDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("torch:cuda", "jax:cuda", "cupy", "native")]


class Kind:
    """What the tests need to know of one kind of array."""

    default_dtype, index_dtype = ml_dtypes.bfloat16, np.int64
    options = {}  # noqa: RUF012

    def move_all(self, arrays):
        return {name: self.move(array) for name, array in arrays.items()}


class Torch(Kind):
    def __init__(self, torch, device):
        self.torch, self.device = torch, device

    def move(self, array):
        if not array.flags.c_contiguous:
            return self.move(np.ascontiguousarray(array.swapaxes(-1, -2))).mT
        bits = self.torch.from_numpy(array.view(f"i{array.itemsize}").copy())
        return bits.view(getattr(self.torch, array.dtype.name)).to(self.device)

    def fetch(self, tensor):
        assert type(tensor) is self.torch.Tensor and tensor.device.type == self.device
        name = str(tensor.dtype).removeprefix("torch.")
        bits = tensor.view(getattr(self.torch, f"int{8 * tensor.element_size()}"))
        return bits.cpu().numpy().view(getattr(ml_dtypes, name, name))


class Jax(Kind):
    index_dtype = np.int32

    def __init__(self, jax, platform):
        self.jax, self.device = jax, jax.devices(platform)[0]

    def move(self, array):
        return self.jax.device_put(array, self.device)

    def fetch(self, array):
        assert isinstance(array, self.jax.Array) and array.devices() == {self.device}
        return np.asarray(array)


class CuPy(Kind):
    default_dtype = np.float32
    options = {"format": "e4m3"}  # noqa: RUF012

    def __init__(self, cupy):
        self.cupy = cupy

    def move(self, array):
        return self.cupy.asarray(array.view(np.uint8) if array.itemsize == 1 else array)

    def fetch(self, array):
        assert isinstance(array, self.cupy.ndarray)
        assert array.itemsize > 1 or array.dtype == np.uint8
        return array.get().view(ml_dtypes.float8_e4m3fn) if array.itemsize == 1 else array.get()


class Native(Kind):
    def move(self, array):
        return fp8mm.to_device(array)

    def fetch(self, array):
        assert isinstance(array, fp8mm.DeviceArray)
        return array.numpy()


class NumPy(Kind):
    default_dtype = np.float32

    def move(self, array):
        return array

    def fetch(self, array):
        assert type(array) is np.ndarray
        return array


def kind_named(name):
    library, _, device = name.partition(":")
    if library in ("numpy", "native"):
        return NumPy() if library == "numpy" else Native()
    module = pytest.importorskip(library)
    if library == "cupy":
        return CuPy(module)
    has_gpu = module.cuda.is_available() if library == "torch" else module.default_backend() == "gpu"
    if device == "cuda" and not has_gpu:
        pytest.skip(f"needs a CUDA build of {'PyTorch' if library == 'torch' else 'JAX'}")
    return (Torch if library == "torch" else Jax)(module, device)


def tensor_type_without_exchange_api(torch, monkeypatch):
    class Older(torch.Tensor):
        """A type that fp8mm has not met, and so looks at afresh."""

        __torch_function__ = torch._C._disabled_torch_function_impl

    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    return Older


def check_products(kind):
    for shape in (5, 24, 48), (130, 33, 17), (0, 4, 8), (2, 4, 0):
        problem = exact_problem(*shape)
        result = fp8mm.matmul(**kind.move_all(problem), **kind.options)
        assert_equal(kind.fetch(result), product(**problem), kind.default_dtype)

    for shape in (5, 24, 48), (0, 4, 8):
        problem = exact_problem(*shape)
        values, indices = map(kind.fetch, fp8mm.matmul_topk(**kind.move_all(problem), k=3, **kind.options))
        order = np.argsort(-product(**problem), kind="stable")[:, :3]
        assert_equal(indices, order, kind.index_dtype)
        assert_equal(values, np.take_along_axis(product(**problem), order, -1))

    rng = np.random.default_rng(0)
    a, b = integers(rng, (2, 3, 16)), integers(rng, (2, 16, 8))
    options = kind.options | {"out_dtype": "float32"}
    batched = product(a, b, 2, 1)
    assert_equal(kind.fetch(fp8mm.matmul(kind.move(a), kind.move(b), 2, 1, **options)), batched)
    rows, offsets = kind.move(a.reshape(6, 16)), kind.move(np.array([3, 6], np.int32))
    assert_equal(kind.fetch(fp8mm.grouped_matmul(rows, kind.move(b), 2, 1, offsets, **options)), batched.reshape(6, 8))
    result = fp8mm.linear(kind.move(a.astype(np.float16)), kind.move(b[0].T), 1, input_scale=0.5, **kind.options)
    assert_equal(kind.fetch(result), product(a, b[0], 1, 1), np.float16)


def check_quantization(kind):
    x = np.random.default_rng(0).standard_normal((3, 7, 20), np.float32)
    for values, axis in (x, -1), (x, 1), (x, None), (x[:0], -1):
        data, scale = fp8mm.quantize(kind.move(values), axis=axis)
        expected_data, expected_scale = quantized(values, axis)
        assert_equal(kind.fetch(data), expected_data, expected_data.dtype)
        assert_equal(kind.fetch(scale), expected_scale)
        restored = fp8mm.dequantize(data, scale, **kind.options)
        assert_equal(kind.fetch(restored), expected_data.astype(np.float32) * expected_scale)
