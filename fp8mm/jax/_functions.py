"""fp8mm's functions in a form that JAX can transform. None takes out, device or stream."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias, Unpack

import jax
from jax.typing import ArrayLike

from fp8mm._ops.quantized import Quantized, pack
from fp8mm.jax._groups import GroupedProduct
from fp8mm.jax._primitive import bind
from fp8mm.jax._products import Product
from fp8mm.jax._quantization import Quantization
from fp8mm.jax._tracing import read_gemm, read_quantize, trace_dequantize

if TYPE_CHECKING:
    from fp8mm._ops.operations import _BiasedOptions, _LinearOptions

Operand: TypeAlias = ArrayLike | Quantized[Any]

_STATIC_TYPES = {"activation": str, "gated": bool, "accumulation": str, "amax_limit": float, "rms_eps": float, "k": int}


def _multiply(function: str, fp8_backward: bool, arguments: Mapping[str, Any]) -> list[jax.Array]:
    arrays, block_columns, result = read_gemm(function, **arguments)
    options = {name: read(arguments[name]) for name, read in _STATIC_TYPES.items() if arguments.get(name) is not None}
    kind = GroupedProduct if function == "grouped_matmul" else Product
    call = kind(function, block_columns, result.dtype, fp8_backward=bool(fp8_backward), **options)
    return [each.reshape(result.shape) for each in call.start(arrays)]


def matmul(
    a: Operand,
    b: Operand,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    *,
    fp8_backward: bool = False,
    **options: "Unpack[_BiasedOptions]",
) -> jax.Array:
    """`fp8mm.matmul`. Keep weights as [N, K] and pass `w.T`, which costs nothing under jax.jit.

    With `fp8_backward`, a's gradient is an FP8 product even where b needs no gradient.
    """
    return _multiply("matmul", fp8_backward, {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, **options})[0]


def matmul_topk(
    a: Operand,
    b: Operand,
    k: SupportsIndex,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    accumulation: str = "accurate",
    format: str | tuple[str, str] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`fp8mm.matmul_topk`: each row's `k` largest results, and their columns as int32. `k` must be static."""
    arrays = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "bias": bias}
    values, indices = _multiply(
        "matmul_topk", False, {**arrays, "k": k, "accumulation": accumulation, "format": format}
    )
    return values, indices


def grouped_matmul(
    a: Operand,
    b: Operand,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    *,
    fp8_backward: bool = False,
    **options: "Unpack[_BiasedOptions]",
) -> jax.Array:
    """`fp8mm.grouped_matmul`. The offsets may be traced: new routing needs no new compilation."""
    arrays = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "offsets": offsets}
    return _multiply("grouped_matmul", fp8_backward, {**arrays, **options})[0]


def linear(
    x: Operand,
    weight: Operand,
    weight_scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    fp8_backward: bool = False,
    **options: "Unpack[_LinearOptions]",
) -> jax.Array:
    """`fp8mm.linear`: quantizes `x` and multiplies it by the transpose of `weight` [N, K]."""
    arrays = {"x": x, "weight": weight, "weight_scale": weight_scale, "bias": bias}
    return _multiply("linear", fp8_backward, {**arrays, **options})[0]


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
    arrays, axis, sides, format = read_quantize(x, axis, block, format, amax_limit, rms_weight, rms_eps)
    call = Quantization(axis, sides, format, None if amax_limit is None else float(amax_limit), float(rms_eps))
    data, scale = bind(call, arrays)
    return pack(data, scale, format, sides)


def dequantize(
    data: Operand, scale: ArrayLike | None = None, *, out_dtype: object = "float32", format: str | None = None
) -> jax.Array:
    """`fp8mm.dequantize`: returns `data * scale`."""
    return trace_dequantize(data, scale, out_dtype, format)
