"""Drop-ins for PyTorch's scaled products, and the function behind `Linear`."""

import torch
from torch import Tensor

from fp8mm.torch import _operators

_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`torch._scaled_mm` for rowwise and tensorwise scales, with any sizes and strides.

    Without out_dtype the result has out's type; else input's FP8 type under tensorwise scales, as in PyTorch; else
    bfloat16.
    """
    _check_tensors(input=input, mat2=mat2, scale_a=scale_a, scale_b=scale_b)
    if out_dtype is None and out is not None:
        out_dtype = out.dtype
    elif out_dtype is None:
        is_tensorwise = scale_a.numel() == 1 and scale_b.numel() == 1
        out_dtype = input.dtype if is_tensorwise else torch.bfloat16
    result = _multiply(input, mat2, scale_a, scale_b, None, bias, scale_result, out_dtype, use_fast_accum)
    if out is None:
        return result
    if out.dtype != result.dtype or out.device != result.device:
        raise TypeError(f"out is {out.dtype} on {out.device}; it must be {result.dtype} on {result.device}.")
    if out.numel() == 0:
        out.resize_(result.shape)
    elif out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be empty or have shape {tuple(result.shape)}.")
    return out.copy_(result)


def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch._scaled_grouped_mm` for [M, K] by [G, K, N] with offs, and for [G, M, K] by [G, K, N] without."""
    _check_tensors(input=input, mat2=mat2, scale_a=scale_a, scale_b=scale_b)
    if mat2.dim() != 3 or input.dim() != (3 if offs is None else 2):
        raise ValueError(
            f"input has shape {tuple(input.shape)}, mat2 has shape {tuple(mat2.shape)} and offs is "
            f"{'None' if offs is None else 'given'}; mat2 must be [G, K, N], and input [M, K] with offs or [G, M, K] "
            "without. Groups along K or N are not supported."
        )
    dtype = torch.bfloat16 if out_dtype is None else out_dtype
    return _multiply(input, mat2, scale_a, scale_b, offs, bias, scale_result, dtype, use_fast_accum)


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    input_scale: Tensor | None = None,
    amax_limit: float | None = None,
    accumulation: str = "accurate",
) -> Tensor:
    """`fp8mm.linear`, with gradients for x and bias. The result has x's type, or autocast's where that is on."""
    _check_tensors(x=x, weight_scale=weight_scale)
    if input_scale is not None:
        _check_tensors(input_scale=input_scale)
    device_type = "cuda" if x.is_cuda else "cpu"
    out_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
    is_seen = _operators.needs_operator(x, weight, weight_scale, bias, input_scale)
    run = torch.ops.fp8mm.linear.default if is_seen else _operators.linear
    if out_dtype == torch.float64:  # which fp8mm reads but does not write
        return run(x, weight, weight_scale, bias, input_scale, amax_limit, torch.float32, accumulation).double()
    return run(x, weight, weight_scale, bias, input_scale, amax_limit, out_dtype, accumulation)


def _check_tensors(**arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, Tensor):
            raise TypeError(f"{name} is a {type(argument).__name__}; it must be a tensor. Wrap it in torch.as_tensor.")


def _multiply(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: torch.dtype,
    use_fast_accum: bool,
) -> Tensor:
    if scale_result is not None:
        raise ValueError("scale_result is given; it must be None. Fold it into scale_a or scale_b, and into bias.")
    is_seen = _operators.needs_operator(a, b, scale_a, scale_b, bias)
    run = torch.ops.fp8mm.matmul.default if is_seen else _operators.matmul
    accumulation = "fast" if use_fast_accum else "accurate"
    if out_dtype not in _FP8_TYPES:
        return run(a, b, scale_a, scale_b, offsets, bias, out_dtype, accumulation)
    largest = torch.finfo(out_dtype).max
    wide = run(a, b, scale_a, scale_b, offsets, bias, torch.float32, accumulation)
    return wide.clamp(-largest, largest).to(out_dtype)
