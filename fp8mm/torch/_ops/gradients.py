"""The operators' backward passes. Quantizing an input counts as the identity, since rounding has no useful slope."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import fp8mm.torch  # Its functions are looked up when a gradient is needed, since they are built on this module.
from fp8mm._ops.quantized import pack
from fp8mm.torch._ops.dispatch import Arguments

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda sums: sums,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
DEFAULT_RMS_EPS = 1e-6
_FROZEN = ("weight", "weight_scale", "input_scale", "out_scale")
_EPILOGUE = ("activation", "gated", "residual", "out_scale")


def residual_gradient(arguments: Arguments, wanted: set[str], gradient: Tensor) -> dict[str, Tensor]:
    """Returns the one gradient that needs no product, and refuses any other."""
    if others := sorted(wanted - {"residual"}):
        raise RuntimeError(
            f"A gradient is wanted for {' and '.join(others)}, but the operands of this call have no gradient. Detach "
            "them, or use fp8mm.torch.linear, which gives the gradient of its unquantized input."
        )
    if gradient.itemsize == 1:
        raise RuntimeError("An FP8 result has no gradient. Detach it, or pass a wider out_dtype.")
    return {"residual": gradient}


def keep_for_linear(arguments: Arguments, wanted: set[str]) -> Arguments:
    """Keeps x alive only where the gradient depends on it."""
    for name in _FROZEN:
        if name in wanted:
            raise ValueError(f"{name} requires grad, but weights and scales get no gradient. Pass {name}.detach().")
    is_nonlinear = _is_activated(arguments) or arguments.get("rms_weight") is not None
    unused = ("residual",) if is_nonlinear else ("residual", "x", "bias", "input_scale")
    return {name: value for name, value in arguments.items() if name not in unused}


def linear_gradients(arguments: Arguments, wanted: set[str], gradient: Tensor) -> dict[str, Tensor]:
    gradients = residual_gradient(arguments, {"residual"}, gradient)
    dtype = gradient.dtype
    if _is_activated(arguments) and wanted != {"residual"}:
        # The fused kernel never stored the activation's input, so it is computed again.
        before = {name: value for name, value in arguments.items() if name not in _EPILOGUE}
        sums = torch.ops.fp8mm.linear.default(**before | {"out_dtype": torch.float32})
        epilogue = partial(activate, arguments.get("activation"), arguments.get("gated", False))
        (gradient,) = _pull_back(epilogue, (sums,), gradient)
    if "bias" in wanted:
        # Autograd reduces this [1, N] to the bias's shape, and casts it to the bias's type.
        gradients["bias"] = gradient[None].flatten(0, -2).sum(0, keepdim=True, dtype=torch.float32)
    if "x" in wanted or "rms_weight" in wanted:
        if arguments.get("fp8_backward"):
            gradients["x"] = _times_weight_in_fp8(gradient, arguments, dtype)
        else:
            gradients["x"] = gradient.to(dtype) @ _dense_weight(arguments, dtype)
        if arguments.get("rms_weight") is not None:
            normalize = partial(_normalize, arguments.get("rms_eps", DEFAULT_RMS_EPS))
            inputs = arguments["x"], arguments["rms_weight"]
            gradients["x"], gradients["rms_weight"] = _pull_back(normalize, inputs, gradients["x"])
    return gradients


def _row_scales(arguments: Arguments) -> Tensor | None:
    """Returns the weight's scales as [N] or [1], unless it has none or they are by blocks."""
    scale: Tensor | None = arguments["weight_scale"]
    if scale is None or arguments.get("weight_block") is not None:
        return None
    # This is how the forward pass read the shape of a bare scale.
    rows = arguments["weight"].shape[0]
    return scale.flatten() if scale.dim() != 2 or scale.shape in ((rows, 1), (1, rows), (1, 1)) else None


def _dense_weight(arguments: Arguments, dtype: torch.dtype) -> Tensor:
    weight: Tensor = arguments["weight"]
    if (rows := _row_scales(arguments)) is not None:
        return fp8mm.torch.dequantize(weight, rows.unsqueeze(1), out_dtype=dtype)
    if arguments["weight_scale"] is None:
        return weight.to(dtype)
    return fp8mm.torch.dequantize(*_weight_operands(arguments), out_dtype=dtype)


def _weight_operands(arguments: Arguments) -> tuple[Any, Tensor | None]:
    """Returns the weight and its scale as the functions take them."""
    weight, scale, block = arguments["weight"], arguments["weight_scale"], arguments.get("weight_block")
    return (weight, scale) if block is None else (pack(weight, scale, "e4m3", (block[0], block[1])), None)


def _times_weight_in_fp8(gradient: Tensor, arguments: Arguments, dtype: torch.dtype) -> Tensor:
    """This product sums over the weight's rows, so no scale of the weight may vary from one row to the next."""
    multiply = partial(fp8mm.torch.linear, out_dtype=dtype, accumulation=arguments["accumulation"])
    if (rows := _row_scales(arguments)) is not None:
        # The scales move to the gradient, which would then be too small for float16.
        scaled = gradient * (rows.bfloat16() if gradient.dtype == torch.bfloat16 else rows.float())
        return multiply(scaled, arguments["weight"].T, 1.0)
    if (block := arguments.get("weight_block")) and block[0] == block[1]:
        return multiply(gradient, _weight_operands(arguments)[0].T)
    return multiply(
        gradient, _dense_weight(arguments, torch.bfloat16).T
    )  # It is quantized again, along the other axis.


def _is_activated(arguments: Arguments) -> bool:
    return bool(arguments.get("activation") or arguments.get("gated"))


def activate(activation: str | None, gated: bool, sums: Tensor) -> Tensor:
    if not gated:
        return ACTIVATIONS[activation](sums)
    gate, up = sums.tensor_split(2, -1)
    return ACTIVATIONS[activation](gate) * up


def _normalize(eps: float, x: Tensor, weight: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


def _pull_back(function: Callable[..., Tensor], inputs: tuple[Tensor, ...], gradient: Tensor) -> tuple[Tensor, ...]:
    """Returns the gradients of the inputs of a float32 function, given that of its result."""
    vjp: Callable[..., tuple[Tensor, tuple[Tensor, ...]]] = torch.autograd.functional.vjp
    return vjp(function, inputs, gradient.float(), create_graph=torch.is_grad_enabled())[1]
