"""Refuses code that takes a layer's weight for something else: for bare codes, or for its transpose."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from fp8mm.torch._ops.capture import is_capturing
from fp8mm.torch._ops.dispatch import is_watched

_PRODUCTS = {"matmul", "__matmul__", "mm", "addmm", "bmm", "baddbmm"}


def refuse_other_layout(name: str, args: Any) -> None:
    """Code that was written for the float module would use a square weight transposed, and no shape would tell."""
    is_factor = name in _PRODUCTS and args and getattr(args[-1], "is_ambiguous", False) and args[-1].stride(-1) == 1
    is_target = name == "copy_" and getattr(args[0], "is_ambiguous", False) and type(args[-1]) is torch.nn.Parameter
    if is_factor or is_target:
        raise ValueError(
            "This FP8 weight is [N, K], but its float module's was [K, N]. Transpose one of the operands, or name the "
            "layer in convert's skip. If [N, K] is meant, use a clone."
        )


def refuse_second_scaling(name: str, operands: list[Any], *kinds: Any) -> None:
    """Operands of these kinds stand for a weight, and have its scale as an attribute."""
    scales = [each.scale for each in operands if isinstance(each, kinds) and each.scale is not None]
    others = [each for each in operands if type(each) is Tensor and each.layout is torch.strided]
    compares = name.strip("_") in ("mul", "rmul", "imul") and not is_watched()
    for scale, other in product(scales, others):
        if scale.untyped_storage() is other.untyped_storage() or (compares and _has_values_of(scale, other)):
            raise ValueError(  # Python would swallow an operator's TypeError.
                "An FP8 layer's weight reads as real values, so its scale would apply twice. Use the weight alone. "
                "For the codes and their scale, use layer.quantized."
            )


def _has_values_of(scale: Tensor, other: Tensor) -> bool:
    """A cast, moved or repeated scale keeps its extremes. Those of one or more might be a mask's or a constant's."""
    for each in scale, other:
        is_readable = type(each) is Tensor and not each.is_meta and not (each.is_cuda and is_capturing())
        if not (is_readable and each.numel() and each.is_floating_point() and each.itemsize > 1):
            return False
    own, given = (torch.stack(each.detach().aminmax()).cpu() for each in (scale, other))
    return 0 < float(given[1]) < 1 and torch.equal(own.to(given.dtype), given)
