"""The functions that are built out of differentiable steps."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from fp8mm._gradients import run_moe_apart
from fp8mm._ops.quantized import Quantized
from fp8mm.jax._differentiation import ARRAYS
from fp8mm.jax._experts import run_fused
from fp8mm.jax._functions import Operand
from fp8mm.jax._sharding import mesh_of, with_result_shardings

_Weight: TypeAlias = Operand | tuple[ArrayLike, ArrayLike]
_AxisPair: TypeAlias = tuple[Sequence[int], Sequence[int]]


def moe(
    x: ArrayLike,
    gate_up: _Weight,
    down: _Weight,
    expert_ids: ArrayLike,
    expert_weights: ArrayLike,
    *,
    activation: str | None = "silu",
    residual: ArrayLike | None = None,
    out_dtype: object = None,
    accumulation: str = "accurate",
    fp8_backward: bool = False,
) -> jax.Array:
    """`fp8mm.moe`. The ids may be traced: new routing needs no new compilation.

    A weight may also be floats, which have a gradient. The layer then runs as two grouped products.
    """
    operands = x, gate_up, down, expert_ids, expert_weights, residual
    if not any(hasattr(weight, "dtype") and _holds_wide_floats(weight) for weight in (gate_up, down)):
        return run_fused(operands, activation, out_dtype, accumulation, fp8_backward)
    x, gate_up, down, ids, shares, residual = jax.tree.map(jnp.asarray, operands)
    options: dict[str, Any] = {"activation": activation, "accumulation": accumulation, "fp8_backward": fp8_backward}

    def run(residual: Any, *arrays: Any) -> Any:
        dtype = arrays[0].dtype if out_dtype is None else out_dtype
        return run_moe_apart(ARRAYS, *arrays, residual=residual, out_dtype=dtype, **options)

    result: jax.Array = with_result_shardings(run, jax.typeof(x).sharding)(residual, x, gate_up, down, ids, shares)
    return result


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: tuple[_AxisPair, _AxisPair],
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.dot_general` of floats, whose product and both gradients run in FP8. Flax's layers take it."""
    usual = None, "default", jax.lax.Precision.DEFAULT, jax.lax.DotAlgorithmPreset.DEFAULT
    if any(each not in usual for each in (precision if isinstance(precision, tuple | list) else [precision])):
        raise ValueError(f"precision is {precision!r}, which FP8 does not have. Leave it out for this product.")
    for name, operand in ("lhs", lhs), ("rhs", rhs):
        if isinstance(operand, Quantized) or not _holds_wide_floats(operand):
            raise TypeError(f"{name} must be floats of 16 bits or more. For FP8 data use fp8mm.jax.matmul.")
    left, right = jnp.asarray(lhs), jnp.asarray(rhs)
    dtype = jnp.result_type(left, right) if preferred_element_type is None else preferred_element_type
    # JAX checks the axes, and works out the result's shape and sharding.
    result = jax.eval_shape(
        partial(jax.lax.dot_general, dimension_numbers=dimension_numbers, out_sharding=out_sharding), left, right
    )
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers

    def run(left: Any, right: Any) -> Any:
        a, b = _as_matrices(left, left_batch, left_summed), _as_matrices(right, right_batch, right_summed)
        return ARRAYS.matmul(a, b.mT, out_dtype=jax.dtypes.canonicalize_dtype(dtype)).reshape(result.shape)

    spec = getattr(result.sharding, "spec", PartitionSpec())  # type: ignore[no-untyped-call]
    product: jax.Array = with_result_shardings(run, NamedSharding(mesh_of((left, right)), spec))(left, right)
    return product


def _holds_wide_floats(operand: Any) -> bool:
    dtype = jnp.result_type(operand)
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1)


def _as_matrices(array: Any, batch: Sequence[int], summed: Sequence[int]) -> Any:
    """Returns [*batch, the free axes as one, the summed axes as one]."""
    free = [axis for axis in range(array.ndim) if axis not in (*batch, *summed)]
    merged = [math.prod(array.shape[axis] for axis in axes) for axes in (free, summed)]
    return array.transpose((*batch, *free, *summed)).reshape(*(array.shape[axis] for axis in batch), *merged)
