"""The operations as XLA custom calls, which work under jax.jit on a Hopper GPU and on the CPU."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

import jax
from jax.typing import ArrayLike

from fp8mm._ops.quantized import Quantized
from fp8mm.jax import _exporting  # noqa: F401
from fp8mm.jax._handlers import HANDLERS
from fp8mm.jax._tracing import trace_dequantize, trace_gemm, trace_moe, trace_quantize

if TYPE_CHECKING:
    from fp8mm._ops.operations import _BiasedOptions, _LinearOptions

__all__ = ["dequantize", "grouped_matmul", "linear", "matmul", "moe", "quantize"]

_Operand: TypeAlias = ArrayLike | Quantized[Any]

for (_target, _platform), _handler in HANDLERS.items():
    jax.ffi.register_ffi_target(_target, _handler, platform=_platform)


def matmul(
    a: _Operand,
    b: _Operand,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    **options: "Unpack[_BiasedOptions]",
) -> jax.Array:
    """`fp8mm.matmul`, with all its keywords but out, device and stream.

    Keep weights as [N, K] and pass `w.T`, which costs nothing under jax.jit.
    """
    return trace_gemm("matmul", a=a, b=b, scale_a=scale_a, scale_b=scale_b, **options)


def grouped_matmul(
    a: _Operand,
    b: _Operand,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    **options: "Unpack[_BiasedOptions]",
) -> jax.Array:
    """`fp8mm.grouped_matmul`. The offsets may be traced: new routing needs no new compilation."""
    return trace_gemm("grouped_matmul", a=a, b=b, scale_a=scale_a, scale_b=scale_b, offsets=offsets, **options)


def linear(
    x: _Operand,
    weight: _Operand,
    weight_scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    **options: "Unpack[_LinearOptions]",
) -> jax.Array:
    """`fp8mm.linear`: quantizes `x` and multiplies it by the transpose of `weight` [N, K]."""
    return trace_gemm("linear", x=x, weight=weight, weight_scale=weight_scale, bias=bias, **options)


def moe(
    x: ArrayLike,
    gate_up: tuple[ArrayLike, ArrayLike],
    down: tuple[ArrayLike, ArrayLike],
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    *,
    activation: str | None = "silu",
    residual: ArrayLike | None = None,
    out_dtype: object = None,
    accumulation: str = "accurate",
) -> jax.Array:
    """`fp8mm.moe`. The ids may be traced: new routing needs no new compilation."""
    return trace_moe(x, gate_up, down, expert_ids, expert_weights, residual, activation, out_dtype, accumulation)


def quantize(
    x: ArrayLike,
    *,
    axis: int | None = -1,
    block: Sequence[int] | None = None,
    format: str = "e4m3",
    amax_limit: float | None = None,
    rms_weight: ArrayLike | None = None,
    rms_eps: float = 1e-6,
) -> Quantized[jax.Array]:
    """`fp8mm.quantize`: returns FP8 `data` and a float32 `scale` such that `data * scale` approximates `x`."""
    return trace_quantize(x, axis, block, format, amax_limit, rms_weight, rms_eps)


def dequantize(
    data: _Operand, scale: ArrayLike | None = None, *, out_dtype: object = "float32", format: str | None = None
) -> jax.Array:
    """`fp8mm.dequantize`: returns `data * scale`."""
    return trace_dequantize(data, scale, out_dtype, format)
