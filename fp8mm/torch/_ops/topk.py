"""`fp8mm.matmul_topk` as the operator `torch.ops.fp8mm.matmul_topk`, and the function that calls it."""

from typing import Any

import torch
from torch import Tensor

import fp8mm
from fp8mm._ops.quantized import Quantized
from fp8mm.torch._ops.dispatch import Operator


def _empty_results(a: Tensor, b: Tensor, k: int, **_others: Any) -> tuple[Tensor, Tensor]:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # type: ignore[no-untyped-call]
    shape = *batch, *a.shape[-2:-1], k
    return a.new_empty(shape, dtype=torch.float32), a.new_empty(shape, dtype=torch.int64)


MATMUL_TOPK = Operator(
    "matmul_topk(Tensor a, Tensor b, SymInt k, Tensor? scale_a, Tensor? scale_b, Tensor? bias=None, "
    "str accumulation='accurate', int[]? a_block=None, int[]? b_block=None) -> (Tensor, Tensor)",
    fp8mm.matmul_topk,
    _empty_results,
)


def matmul_topk(
    a: Tensor | Quantized[Tensor],
    b: Tensor | Quantized[Tensor],
    k: int,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Computes `fp8mm.matmul_topk`. It has no gradient."""
    values, indices = MATMUL_TOPK.choose(options, a, b, scale_a, scale_b)(a, b, k, scale_a, scale_b, **options)
    return values, indices
