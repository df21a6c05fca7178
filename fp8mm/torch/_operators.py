"""The operators `torch.ops.fp8mm.*`, for tracing and autograd, and the plain functions behind them."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor

import fp8mm


def needs_operator(first: Tensor, *others: Tensor | None) -> bool:
    """Whether PyTorch has to see the call. If not, the plain function saves the cost of dispatching it."""
    if torch.compiler.is_compiling() or type(first) is not Tensor or first.is_meta:
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    if torch.is_grad_enabled():
        for tensor in (first, *others):
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def own_device(tensor: Tensor) -> str | None:
    """PyTorch computes where its tensors are, while fp8mm by default sends host arrays to a GPU."""
    return "cpu" if tensor.is_cpu else None


def matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    accumulation: str,
) -> Tensor:
    device = own_device(a)
    if offsets is None:
        return fp8mm.matmul(
            a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype, accumulation=accumulation, device=device
        )
    return fp8mm.grouped_matmul(
        a, b, scale_a, scale_b, offsets, bias=bias, out_dtype=out_dtype, accumulation=accumulation, device=device
    )


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    amax_limit: float | None,
    out_dtype: torch.dtype,
    accumulation: str,
) -> Tensor:
    return fp8mm.linear(
        x,
        weight,
        weight_scale,
        bias,
        input_scale=input_scale,
        amax_limit=amax_limit,
        out_dtype=out_dtype,
        accumulation=accumulation,
        device=own_device(x),
    )


def dequantize(data: Tensor, scale: Tensor, out_dtype: torch.dtype) -> Tensor:
    return fp8mm.dequantize(data, scale, out_dtype=out_dtype, device=own_device(data))


def _matmul_result(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    *_, out_dtype, _accumulation = others
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=out_dtype)


def _linear_result(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return _matmul_result(x, weight.T, *others)


def _dequantize_result(data: Tensor, scale: Tensor, out_dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=out_dtype)


def _refusing_meta(function: Any, result: Any) -> Any:
    """One meta tensor sends a whole call to `result`, which would return uninitialized memory on a real device."""
    names = list(inspect.signature(function).parameters)

    def checked(first: Tensor, *others: Any) -> Any:
        for name, other in zip(names[1:], others, strict=True):
            if isinstance(other, Tensor) and other.is_meta and not first.is_meta:
                raise ValueError(
                    f"{name} is on meta and {names[0]} is on {first.device}; all arrays must be on one device. Load "
                    f"{name}, which holds no data yet."
                )
        return result(first, *others)

    return checked


def _refuse_backward(context: Any, gradient: Tensor) -> NoReturn:
    raise RuntimeError(
        "FP8 operands and their scales have no gradient. Detach them, or use fp8mm.torch.Linear, which gives the "
        "gradient of its unquantized input."
    )


def _save_for_linear_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, weight_scale, bias, input_scale, *_ = inputs
    for name, frozen in ("weight", weight), ("weight_scale", weight_scale), ("input_scale", input_scale):
        if frozen is not None and frozen.requires_grad:
            raise ValueError(f"{name} requires grad, but only x and bias get a gradient. Pass {name}.detach().")
    ctx.save_for_backward(weight, weight_scale)
    ctx.x_dtype = x.dtype
    ctx.bias_layout = None if bias is None else (bias.shape, bias.dtype)


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Treats the quantization of x as the identity, since rounding has no useful derivative."""
    weight, weight_scale = ctx.saved_tensors
    x_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        dense_weight = torch.ops.fp8mm.dequantize(weight, weight_scale.reshape(-1, 1), gradient.dtype)
        x_gradient = (gradient @ dense_weight).to(ctx.x_dtype)
    if ctx.needs_input_grad[3]:
        shape, dtype = ctx.bias_layout
        bias_gradient = gradient[None].flatten(0, -2).sum(0, dtype=dtype).reshape(shape)
    return x_gradient, None, None, bias_gradient, None, None, None, None


def _register(function: Any, result: Any, backward: Any, save: Any = None) -> None:
    # custom_op would wrap each call in checks of its own, which compiled code pays for on every step.
    name = f"fp8mm::{function.__name__}"
    torch.library.define(
        name, torch.library.infer_schema(function, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag]
    )
    torch.library.impl(name, ("cpu", "cuda"), function)
    torch.library.register_fake(name, _refusing_meta(function, result))
    torch.library.register_autograd(name, backward, setup_context=save)


_register(matmul, _matmul_result, _refuse_backward)
_register(linear, _linear_result, _linear_backward, _save_for_linear_backward)
_register(dequantize, _dequantize_result, _refuse_backward)
