"""`fp8mm.moe` as the operator `torch.ops.fp8mm.moe`, and the function that calls it."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

import fp8mm
from fp8mm import _gradients
from fp8mm._ops.quantized import Quantized
from fp8mm.torch._ops.dispatch import Operator
from fp8mm.torch._ops.functions import result_types
from fp8mm.torch._ops.gradients import ARRAYS, differentiate

_Weight: TypeAlias = Tensor | Quantized[Tensor] | tuple[Tensor, Tensor | float]


def _layer(
    x: Tensor,
    gate_up: Any,
    gate_up_scale: Any,
    down: Any,
    down_scale: Any,
    expert_ids: Tensor,
    expert_weights: Tensor,
    **options: Any,
) -> Tensor:
    """A weight that has no scale beside it is a Quantized."""
    gate_up = gate_up if gate_up_scale is None else (gate_up, gate_up_scale)
    down = down if down_scale is None else (down, down_scale)
    return fp8mm.moe(x, gate_up, down, expert_ids, expert_weights, **options)


def _empty_result(x: Tensor, out_dtype: torch.dtype, **_others: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


MOE = Operator(
    "moe(Tensor x, Tensor gate_up, Tensor gate_up_scale, Tensor down, Tensor down_scale, Tensor expert_ids, "
    "Tensor expert_weights, ScalarType out_dtype, str? activation='silu', Tensor? residual=None, "
    "str accumulation='accurate', int[]? gate_up_block=None, int[]? down_block=None, "
    "bool fp8_backward=False) -> Tensor",
    _layer,
    _empty_result,
)
differentiate(MOE, _gradients.MOE)


def _data_and_scale(name: str, weight: _Weight) -> tuple[Any, Any]:
    """A Quantized stays whole, since it knows its block."""
    if isinstance(weight, Quantized):
        return weight, None
    if not isinstance(weight, tuple | list) or len(weight) != 2:
        raise TypeError(
            f"{name} is a {type(weight).__name__}; it must be floats, a Quantized, or a pair of FP8 data and its scale."
        )
    return weight[0], weight[1]


def moe(
    x: Tensor,
    gate_up: _Weight,
    down: _Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    out_dtype: torch.dtype | str | None = None,
    **options: Any,
) -> Tensor:
    """Computes `fp8mm.moe`, with a gradient for each floating operand. The weights may be floats too, for training.

    By default the result has x's type, or autocast's where that is on. `fp8_backward` is as in `linear`.
    """
    if any(isinstance(each, Tensor) and each.itemsize > 1 for each in (gate_up, down)):
        MOE.check(options, x)
        options["out_dtype"] = result_types(x, out_dtype)[0]
        apart: Tensor = _gradients.run_moe_apart(ARRAYS, x, gate_up, down, expert_ids, expert_weights, **options)
        return apart
    operands = x, *_data_and_scale("gate_up", gate_up), *_data_and_scale("down", down), expert_ids, expert_weights
    run = MOE.choose(options, *operands)
    dtype, written = result_types(x, out_dtype)
    result: Tensor = run(*operands, out_dtype=written, **options)
    return result if written is dtype else result.to(dtype)
