"""The operators `torch.ops.fp8mm.*`: their schemas, and the shapes and strides of their results.

Saved graphs call them by position, so a new argument goes last and has the plain function's default.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fp8mm
from fp8mm._base.blocks import SCALE_BLOCK
from fp8mm._gradients import DEFAULT_RMS_EPS
from fp8mm._ops.operations import quantize_both_ways
from fp8mm.torch._ops.dispatch import FP8_TYPES, Operator

PITCH_BYTES = 16
WEIGHT_BLOCKS = ((SCALE_BLOCK, SCALE_BLOCK), (1, SCALE_BLOCK))

_EPILOGUE = "str? activation=None, bool gated=False, Tensor? residual=None, Tensor? out_scale=None"
_NORM = f"Tensor? rms_weight=None, float rms_eps={DEFAULT_RMS_EPS}"


def padded_pitch(length: int) -> int:
    """Returns the distance between FP8 rows of this length at which a product reads them in place."""
    return torch.sym_max((length + PITCH_BYTES - 1) // PITCH_BYTES, 1) * PITCH_BYTES  # type: ignore[no-any-return,no-untyped-call]


def grid_shape(shape: Sequence[int], block: Sequence[int] | None) -> tuple[int, ...]:
    """Returns the shape of the scales of a stack of matrices: one for each block, or else one for each row."""
    if block is None:
        return *shape[:-1], 1
    return *shape[:-2], *((extent + size - 1) // size for extent, size in zip(shape[-2:], block, strict=True))


def _multiply(a: Tensor, b: Tensor, scale_a: Any, scale_b: Any, offsets: Tensor | None, **options: Any) -> Tensor:
    if offsets is None:
        return fp8mm.matmul(a, b, scale_a, scale_b, **options)
    return fp8mm.grouped_matmul(a, b, scale_a, scale_b, offsets, **options)


def _empty_product(
    a: Tensor, b: Tensor, out_dtype: torch.dtype, offsets: Tensor | None = None, gated: bool = False, **_others: Any
) -> Tensor:
    """Without offsets, the shape is that of `numpy.matmul`. Only groups along K give a stack."""
    if offsets is None:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # type: ignore[no-untyped-call]
    else:
        batch = offsets.shape if a.dim() == b.dim() == 2 else ()
    columns = () if b.dim() == 1 else (b.shape[-1] // 2 if gated else b.shape[-1],)
    return a.new_empty((*batch, *a.shape[-2:-1], *columns), dtype=out_dtype)


def empty_linear(x: Tensor, weight: Tensor, **others: Any) -> Tensor:
    return _empty_product(x, weight.T, **others)


def _empty_quantized(
    x: Tensor, axis: int | None = -1, format: str = "e4m3", block: Sequence[int] | None = None, **_others: Any
) -> tuple[Tensor, Tensor]:
    """The axis that shares a scale is contiguous and padded, as `fp8mm.quantize` lays it out."""
    if format not in FP8_TYPES:
        raise ValueError(f"format is {format!r}; it must be one of 'e4m3', 'e5m2'.")
    if block is not None and (tuple(block) not in WEIGHT_BLOCKS or x.dim() < 2):
        raise ValueError(f"block is {block!r}; it must be (1, 128) or (128, 128), and x must have two axes or more.")
    shape, strides = list(x.shape), [1] * x.dim()
    if x.dim():
        fastest = range(x.dim())[-1 if axis is None else axis]
        stride = padded_pitch(shape[fastest])
        for other in reversed(range(x.dim())):
            if other != fastest:
                strides[other] = stride
                stride = stride * torch.sym_max(shape[other], 1)  # type: ignore[no-untyped-call]
        shape[fastest] = 1
    data = x.new_empty_strided(x.shape, strides, dtype=FP8_TYPES[format])
    scale_shape = grid_shape(x.shape, block) if block else () if axis is None else shape
    return data, x.new_empty(scale_shape, dtype=torch.float32)


def _empty_dequantized(data: Tensor, out_dtype: torch.dtype, **_others: Any) -> Tensor:
    return data.new_empty(data.shape, dtype=out_dtype)


MATMUL = Operator(
    "matmul(Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? offsets, Tensor? bias, "
    f"ScalarType out_dtype, str accumulation, {_EPILOGUE}, int[]? a_block=None, int[]? b_block=None, "
    "bool fp8_backward=False) -> Tensor",
    _multiply,
    _empty_product,
)
LINEAR = Operator(
    "linear(Tensor x, Tensor weight, Tensor? weight_scale, Tensor? bias, Tensor? input_scale, float? amax_limit, "
    f"ScalarType out_dtype, str accumulation, {_EPILOGUE}, {_NORM}, int[]? weight_block=None, "
    "bool fp8_backward=False) -> Tensor",
    fp8mm.linear,
    empty_linear,
)
QUANTIZE = Operator(
    f"quantize(Tensor x, int? axis=-1, str format='e4m3', float? amax_limit=None, {_NORM}, "
    "int[]? block=None) -> (Tensor, Tensor)",
    lambda x, **options: tuple(fp8mm.quantize(x, **options)),  # The dispatcher would index a Quantized by rows.
    _empty_quantized,
)
QUANTIZE_BOTH_WAYS = Operator(
    "_quantize_both_ways(Tensor x) -> (Tensor, Tensor, Tensor, Tensor)",
    quantize_both_ways,
    lambda x: (*_empty_quantized(x), *_empty_quantized(x, axis=0)),
)
DEQUANTIZE = Operator(
    "dequantize(Tensor data, Tensor scale, ScalarType out_dtype, int[]? data_block=None) -> Tensor",
    fp8mm.dequantize,
    _empty_dequantized,
)
