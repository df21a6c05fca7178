"""Remembers which weights a CUDA graph has captured, since it cannot follow every change to their layers."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# This is torch.cuda.is_current_stream_capturing without its Python frame. A build without CUDA lacks it.
is_capturing: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)
_MARK = "_fp8mm_was_captured"


def mark_captured(operands: Iterable[object]) -> None:
    """The mark is on the memory, so fused layers share it, and a weight that moves loses it."""
    for each in tree_leaves([*operands]):
        if type(each) is Tensor and each.itemsize == 1:
            setattr(each.untyped_storage(), _MARK, True)


def was_captured(weight: Tensor) -> bool:
    return type(weight) is Tensor and hasattr(weight.untyped_storage(), _MARK)
