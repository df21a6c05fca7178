"""fp8mm's functions in a form that PyTorch can trace and differentiate. None takes out, device or stream."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from fp8mm._ops.quantized import Quantized, pack
from fp8mm.torch._ops.dispatch import FP8_TYPES, data_of, needs_operator
from fp8mm.torch._ops.operators import DEQUANTIZE, LINEAR, MATMUL, QUANTIZE

_Operand: TypeAlias = Tensor | Quantized[Tensor]
_Scale: TypeAlias = Tensor | float | None

_WRITTEN_TYPES = {torch.float64: torch.float32}  # fp8mm reads float64, but does not write it.
_TYPES_BY_NAME = FP8_TYPES | {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def matmul(a: _Operand, b: _Operand, scale_a: _Scale = None, scale_b: _Scale = None, **options: Any) -> Tensor:
    """Computes `fp8mm.matmul`, with a gradient for each floating operand. It takes `fp8_backward`, as `linear` does."""
    return multiply(a, b, scale_a, scale_b, None, **options)


def grouped_matmul(
    a: _Operand,
    b: _Operand,
    scale_a: _Scale = None,
    scale_b: _Scale = None,
    offsets: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Computes `fp8mm.grouped_matmul`, with gradients as in `matmul`."""
    if offsets is None:
        raise TypeError("offsets is None; it must be a tensor. Without groups, use fp8mm.torch.matmul.")
    return multiply(a, b, scale_a, scale_b, offsets, **options)


def multiply(
    a: _Operand,
    b: _Operand,
    scale_a: _Scale,
    scale_b: _Scale,
    offsets: Tensor | None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    accumulation: str = "accurate",
    **options: Any,
) -> Tensor:
    run = MATMUL.choose(options, a, b, scale_a, scale_b, offsets, bias)
    dtype, written = result_types(a, out_dtype)
    result: Tensor = run(
        a, b, scale_a, scale_b, offsets, bias=bias, out_dtype=written, accumulation=accumulation, **options
    )
    return result if written is dtype else result.to(dtype)


def linear(
    x: _Operand,
    weight: _Operand,
    weight_scale: _Scale = None,
    bias: Tensor | None = None,
    *,
    input_scale: _Scale = None,
    amax_limit: float | None = None,
    accumulation: str = "accurate",
    out_dtype: torch.dtype | str | None = None,
    fp8_backward: bool = False,
    **options: Any,
) -> Tensor:
    """Computes `fp8mm.linear`, with gradients for x, a floating weight, bias, residual and rms_weight.

    By default the result has x's type, or autocast's where that is on. With `fp8_backward`, the product that gives x's
    gradient runs in FP8 even if the weight needs no gradient.
    """
    if fp8_backward and torch.is_grad_enabled():
        options["fp8_backward"] = True
    if isinstance(x, Quantized) and needs_operator((x, weight, bias, *options.values())):
        if any(each is not None for each in (weight_scale, input_scale, amax_limit)) or len(weight.shape) != 2:
            raise TypeError(
                "Beside a Quantized x, pass a matrix as weight, and no weight_scale, input_scale or amax_limit."
            )
        # Only matmul's operator has a place for the scale and the block of a first operand.
        return matmul(x, weight.T, bias=bias, out_dtype=out_dtype, accumulation=accumulation, **options)
    run = LINEAR.choose(options, x, weight, weight_scale, bias, input_scale)
    dtype, written = result_types(x, out_dtype)
    result: Tensor = run(
        x,
        weight,
        weight_scale,
        bias,
        input_scale=input_scale,
        amax_limit=amax_limit,
        out_dtype=written,
        accumulation=accumulation,
        **options,
    )
    return result if written is dtype else result.to(dtype)


def quantize(x: Tensor, **options: Any) -> Quantized[Tensor]:
    """Computes `fp8mm.quantize`. It has no gradient."""
    data, scale = QUANTIZE.choose(options, x)(x, **options)
    block = options.get("block")
    return pack(data, scale, options.get("format", "e4m3"), block and (block[0], block[1]))


def dequantize(data: _Operand, scale: _Scale = None, *, out_dtype: torch.dtype | str = torch.float32) -> Tensor:
    """Computes `fp8mm.dequantize`. It has no gradient."""
    dtype = _parse_dtype(out_dtype)
    written = _WRITTEN_TYPES.get(dtype, dtype)
    result: Tensor = DEQUANTIZE.choose({}, data, scale)(data, scale, out_dtype=written)
    return result if written is dtype else result.to(dtype)


def result_types(operand: _Operand, out_dtype: torch.dtype | str | None) -> tuple[torch.dtype, torch.dtype]:
    """Returns the type that a product of this first operand has, and the one in which the kernel writes it."""
    dtype = default_dtype(data_of(operand)) if out_dtype is None else _parse_dtype(out_dtype)
    return dtype, _WRITTEN_TYPES.get(dtype, dtype)


def default_dtype(x: Tensor) -> torch.dtype:
    if x.itemsize == 1:
        return torch.bfloat16
    device_type = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype


def _parse_dtype(out_dtype: torch.dtype | str) -> torch.dtype:
    if isinstance(out_dtype, torch.dtype):
        return out_dtype
    if isinstance(out_dtype, str) and out_dtype in _TYPES_BY_NAME:
        return _TYPES_BY_NAME[out_dtype]
    raise TypeError(f"out_dtype is {out_dtype!r}; it must be a torch.dtype, or one of {', '.join(_TYPES_BY_NAME)}.")
