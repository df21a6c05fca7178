"""Drop-ins for the scaled products of `torch.nn.functional`, which name the kind of each scale in a recipe."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8mm._base.blocks import SCALE_BLOCK
from fp8mm.torch._ops import drop_ins
from fp8mm.torch._ops.dispatch import not_a_tensor
from fp8mm.torch._ops.operators import grid_shape

__all__ = ["scaled_grouped_mm", "scaled_mm"]


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: Any,
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """Computes `torch.nn.functional.scaled_mm` for any sizes and strides."""
    _check_contraction(contraction_dim, mat_a, mat_b)
    scale_a = _read_scale("a", mat_a, scale_a, scale_recipe_a, swizzle_a)
    scale_b = _read_scale("b", mat_b, scale_b, scale_recipe_b, swizzle_b)
    return drop_ins.scaled_mm(mat_a, mat_b, scale_a, scale_b, bias, None, output_dtype, use_fast_accum)


def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: Any,
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """Computes `torch.nn.functional.scaled_grouped_mm`, for batches and for groups along M, N or K."""
    _check_contraction(contraction_dim, mat_a, mat_b)
    k_groups = drop_ins.groups_along_k(mat_a, mat_b, offs)
    scale_a = _read_scale("a", mat_a, scale_a, scale_recipe_a, swizzle_a, k_groups)
    scale_b = _read_scale("b", mat_b, scale_b, scale_recipe_b, swizzle_b, k_groups)
    return drop_ins.scaled_grouped_mm(mat_a, mat_b, scale_a, scale_b, offs, bias, None, output_dtype, use_fast_accum)


def _check_contraction(contraction_dim: Sequence[int], mat_a: Tensor, mat_b: Tensor) -> None:
    for name, matrix in ("mat_a", mat_a), ("mat_b", mat_b):
        if not isinstance(matrix, Tensor):
            raise TypeError(not_a_tensor(name, matrix))
        if matrix.dim() < 2:
            raise ValueError(f"{name} has shape {tuple(matrix.shape)}; it must be a matrix, or a stack of them.")
    usual = mat_a.dim() - 1, mat_b.dim() - 2
    if contraction_dim and tuple(contraction_dim) not in (usual, (-1, -2), (usual[0], -2), (-1, usual[1])):
        raise ValueError(f"contraction_dim is {contraction_dim}; it must be () or {usual}. Transpose the operands.")


def _single(name: str, value: Any) -> Any:
    """PyTorch takes lists for formats that have several levels of scales, which Hopper lacks."""
    if not isinstance(value, (list, tuple)):
        return value
    if len(value) > 1:
        raise ValueError(f"{name} has {len(value)} entries; it must have one, since fp8mm takes one level of scales.")
    return value[0] if value else None


def _read_scale(side: str, matrix: Tensor, scales: Any, recipes: Any, swizzles: Any, k_groups: int = 0) -> Tensor:
    """Checks one operand's scale against its recipe, and returns it in the layout that `fp8mm.matmul` takes."""
    scale, recipe = _single(f"scale_{side}", scales), _single(f"scale_recipe_{side}", recipes)
    swizzle = _single(f"swizzle_{side}", swizzles)
    if not isinstance(scale, Tensor):
        raise TypeError(not_a_tensor(f"scale_{side}", scale))
    if swizzle is not None and getattr(swizzle, "name", None) != "NO_SWIZZLE":
        raise ValueError(f"swizzle_{side} is {swizzle}; it must be None or NO_SWIZZLE. Pass the scales unswizzled.")
    kind = getattr(recipe, "name", None)  # PyTorch 2.11 cannot compile a comparison of its own enumerations.
    *groups, rows, depth = matrix.shape if side == "a" else matrix.mT.shape
    row_blocks, depth_blocks = grid_shape((rows, depth), (SCALE_BLOCK, SCALE_BLOCK))
    if kind == "TensorWise":
        shapes = [(1,) * scale.dim()]
    elif kind == "RowWise" and k_groups:
        shapes = [(k_groups * rows,), (k_groups, rows)]
    elif kind == "RowWise":
        shapes = [(*groups, rows, 1) if side == "a" else (*groups, 1, rows), (*groups, rows)]
    elif kind == "BlockWise1x128":
        shapes = [(*groups, rows, depth_blocks)]
    elif kind == "BlockWise128x128":
        shapes = [(*groups, count, row_blocks) for count in ((depth_blocks + 3) // 4 * 4, depth_blocks)]
    else:
        raise ValueError(
            f"scale_recipe_{side} is {recipe}; it must be TensorWise, RowWise, BlockWise1x128 or BlockWise128x128."
        )
    if tuple(scale.shape) not in shapes:
        raise ValueError(
            f"scale_{side} has shape {tuple(scale.shape)} and mat_{side} has shape {tuple(matrix.shape)}; under "
            f"{recipe} it must have shape {shapes[0]}."
        )
    if kind == "BlockWise128x128":
        scale = scale[..., :depth_blocks, :]
        # fp8mm takes these blocks only on the right, so on the left each row gets a copy of its blocks' scales.
        return scale if side == "b" else scale.repeat_interleave(SCALE_BLOCK, -1)[..., :rows].mT
    return scale.mT if kind == "BlockWise1x128" and side == "b" else scale
