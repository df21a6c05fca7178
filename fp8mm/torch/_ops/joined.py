"""`torch.ops.fp8mm.linear_joined`: one product with several weights, as if they were concatenated.

It looks at their addresses each time that it runs, since a compiler's guards do not see a tensor's memory change.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fp8mm
from fp8mm._ops.quantized import pack
from fp8mm.torch._ops.dispatch import Operator
from fp8mm.torch._ops.operators import LINEAR


def view_of_all(parts: Sequence[Tensor]) -> Tensor | None:
    """Returns the matrices' rows as one view, if they lie end to end in one storage."""
    first = parts[0]
    if len(parts) == 1:
        return first
    strides, start, rows = first.stride(), first.data_ptr(), 0
    pitch, storage = strides[0] * first.itemsize, first.untyped_storage()
    for part in parts:
        if part.data_ptr() != start + rows * pitch or part.stride() != strides or part.dtype is not first.dtype:
            return None
        rows += part.shape[0]
    return first.as_strided((rows, first.shape[1]), strides) if parts[-1].untyped_storage() is storage else None


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    whole = view_of_all(parts)
    return torch.cat([*parts]) if whole is None else whole


def _multiply(x: Tensor, weights: list[Tensor], scales: list[Tensor], tile: Any = None, **options: Any) -> Tensor:
    weight = pack(concatenated(weights), concatenated(scales), "e4m3", tile and tuple(tile))
    return fp8mm.linear(x, weight, **options)


def _empty_result(x: Tensor, weights: list[Tensor], out_dtype: torch.dtype, gated: bool = False, **_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(each.shape[0] for each in weights) // (1 + gated)), dtype=out_dtype)


def _forward_as_linear(arguments: dict[str, Any], *others: Any) -> Any:
    """Only a graph that was traced without gradients, and is then differentiated, comes this way."""
    arguments = dict(arguments)
    arguments["weight"], arguments["weight_scale"] = (torch.cat(arguments.pop(name)) for name in ("weights", "scales"))
    arguments["weight_block"], arguments["input_scale"] = arguments.pop("tile", None), None
    return LINEAR.forward(arguments, *others)


LINEAR_JOINED = Operator(
    "linear_joined(Tensor x, Tensor[] weights, Tensor[] scales, Tensor? bias, float? amax_limit, ScalarType out_dtype, "
    "str accumulation, str? activation=None, bool gated=False, int[]? tile=None) -> Tensor",
    _multiply,
    _empty_result,
)
LINEAR_JOINED.tensor_names = "x", "bias"
LINEAR_JOINED.forward, LINEAR_JOINED.backward = _forward_as_linear, lambda *values: LINEAR.backward(*values)
