"""Reads a call's operands, and multiplies a gradient by one of them."""

from collections.abc import Collection, Sequence
from functools import reduce
from operator import mul
from typing import Any, TypeAlias

from fp8mm._base.blocks import SCALE_BLOCK
from fp8mm._gradients.protocol import Arguments, Array, Arrays
from fp8mm._ops.quantized import Quantized, pack

Layouts: TypeAlias = tuple[tuple[str, tuple[int, ...], Any], ...]  # Each wanted gradient has a name, shape and type.


def is_fp8(data: Array) -> bool:
    return bool(data.dtype.itemsize == 1)


def size_of(shape: Sequence[int]) -> int:
    """Unlike `math.prod`, this can be traced for symbolic sizes."""
    return reduce(mul, shape, 1)


def layouts_of(arguments: Arguments, wanted: Collection[str]) -> Layouts:
    return tuple((name, tuple(arguments[name].shape), arguments[name].dtype) for name in wanted)


def without_gradient(layouts: Layouts) -> list[str]:
    return [name for name, _, dtype in layouts if "scale" in name or dtype.itemsize == 1]


def check_gradients(layouts: Layouts, gradient: Array) -> None:
    if names := " and ".join(without_gradient(layouts)):
        raise RuntimeError(
            f"A gradient is wanted for {names}, but FP8 data and scales have no gradient. Make them constants, or "
            "pass the operand as floats."
        )
    if is_fp8(gradient):
        raise RuntimeError("An FP8 result has no gradient. Detach it, or pass a wider out_dtype.")


def laid_out(arrays: Arrays, gradients: Arguments, layouts: Layouts) -> Arguments:
    return {name: arrays.astype(gradients[name].reshape(shape), dtype) for name, shape, dtype in layouts}


def packed(data: Array, scale: Array, block: Any) -> Quantized[Array]:
    return pack(data, scale, "e5m2" if "e5m2" in str(data.dtype) else "e4m3", block and (block[0], block[1]))


def weight_of(data: Array, scale: Array | None, block: Any) -> Any:
    """Returns [..., N, K] as floats, or as a Quantized whose scale has that rank. A bare scale is read by its shape."""
    if data.ndim == 1:  # A vector is one row.
        data, scale, block = data[None], None if scale is None else scale.reshape(1, size_of(scale.shape)), None
    if not is_fp8(data):
        return data
    assert scale is not None
    scale = scale.reshape((*scale.shape, *[1] * (data.ndim - scale.ndim))[: data.ndim])
    if block is None and (scale.shape[-1] != 1 or scale.shape[-2] not in (1, data.shape[-2])):
        block = 1 if scale.shape[-2] == data.shape[-2] else SCALE_BLOCK, SCALE_BLOCK
    return packed(data, scale, block)


def as_rows(x: Array) -> Array:
    return x.reshape(size_of(x.shape[:-1]), x.shape[-1])


def groups_of(arrays: Arrays, offsets: Array, length: int) -> Array:
    """Returns the group of each index. Those past the last offset count as part of the last group."""
    return arrays.count_up_to(offsets[:-1], length)


def multiply(arrays: Arrays, a: Any, b: Any, offsets: Array | None, **options: Any) -> Array:
    if offsets is None:
        return arrays.matmul(a, b, **options)
    return arrays.grouped_matmul(a, b, offsets=offsets, **options)


def times_frozen(arrays: Arrays, gradient: Array, weight: Any, offsets: Array | None) -> Array:
    """Returns `gradient @ weight` in the gradient's type, for the result of `weight_of`."""
    if offsets is not None:
        return arrays.times_dequantized(gradient, weight, offsets)
    if isinstance(weight, Quantized):
        return gradient @ arrays.dequantize(weight, out_dtype=gradient.dtype)
    return gradient @ arrays.astype(weight, gradient.dtype)


def times_in_fp8(arrays: Arrays, gradient: Array, weight: Any, offsets: Array | None, **options: Any) -> Array:
    """This product sums over the weight's rows, so no scale of the weight may vary from one row to the next."""
    if isinstance(weight, Quantized) and weight.block is None:
        # The scales move to the gradient, which would then be too small for float16.
        scale = arrays.astype(weight.scale.mT, wide_type(arrays, gradient))
        if offsets is not None:
            scale = scale[0] if scale.shape[0] == 1 else scale[:, 0][groups_of(arrays, offsets, gradient.shape[0])]
        return multiply(arrays, gradient * scale, weight.data, offsets, scale_b=1.0, **options)
    if isinstance(weight, Quantized) and weight.block != (SCALE_BLOCK, SCALE_BLOCK):
        weight = arrays.dequantize(weight, out_dtype=arrays.bfloat16)  # It is quantized again, along the other axis.
    return multiply(arrays, gradient, weight, offsets, **options)


def wide_type(arrays: Arrays, x: Array) -> Any:
    """Returns a type that has float32's range and at least x's precision, as far as fp8mm reads it."""
    return arrays.bfloat16 if x.dtype == arrays.bfloat16 else arrays.float32
