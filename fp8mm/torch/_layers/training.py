"""A linear layer that keeps its float parameters, and runs its product and both gradients in FP8."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8mm._ops.quantized import Quantized, pack
from fp8mm.torch._ops.functions import default_dtype, linear, matmul, quantize
from fp8mm.torch._ops.operators import QUANTIZE_BOTH_WAYS

# torch.fx.symbolic_trace then records each call of this function, and does not look inside.
torch.fx.wrap("_forward")


class TrainingLinear(nn.Linear):
    """An `nn.Linear` whose three products run in e4m3. Each operand is scaled along the axis that its product sums."""

    def forward(self, input: Tensor) -> Tensor:
        return _forward(input, self.weight, self.bias)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return linear(x, weight, None, bias)
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"The input has shape {tuple(x.shape)}; its last axis must have length {weight.shape[1]}.")
    # Autograd forbids changing in place a view that was made inside a Function, so the views are made here.
    y: Tensor = _ThreeProducts.apply(x[None].flatten(0, -2), weight, bias, default_dtype(x))  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], weight.shape[0])


class _ThreeProducts(torch.autograd.Function):
    """Saves one byte for each element of x. The weight is saved as it is, since an FP8 copy would add to its memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        x_by_rows, x_by_columns = _quantize(x, True, ctx.needs_input_grad[1])
        ctx.save_for_backward(weight if ctx.needs_input_grad[0] else None, *(x_by_columns or ()))
        ctx.dtypes = x.dtype, weight.dtype
        return matmul(x_by_rows, weight.T, bias=bias, out_dtype=out_dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("FP8 training has no second derivatives. Leave out create_graph, or skip this layer.")
        weight, *x_by_columns = ctx.saved_tensors
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        by_rows, by_columns = _quantize(gradient, for_x, for_weight)
        return (
            matmul(by_rows, weight, out_dtype=ctx.dtypes[0]) if for_x else None,
            matmul(by_columns.T, _pair(*x_by_columns), out_dtype=ctx.dtypes[1]) if for_weight else None,
            gradient.sum(0, dtype=torch.float32) if for_bias else None,
            None,
        )


def _quantize(x: Tensor, by_rows: bool, by_columns: bool) -> tuple[Any, Any]:
    """Returns a Quantized for each way that is wanted, and None for the other."""
    x = x.resolve_neg()  # The backward pass of a complex conjugate gives a negated view.
    if by_rows and by_columns:
        parts = QUANTIZE_BOTH_WAYS.choose({}, x)(x)
        return _pair(*parts[:2]), _pair(*parts[2:])
    return quantize(x) if by_rows else None, quantize(x, axis=0) if by_columns else None


def _pair(data: Tensor, scale: Tensor) -> Quantized[Tensor]:
    return pack(data, scale, "e4m3", None)
