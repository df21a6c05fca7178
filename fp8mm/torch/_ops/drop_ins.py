"""Drop-ins for `torch._scaled_mm` and `torch._scaled_grouped_mm`."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

from fp8mm.torch._ops.dispatch import not_a_tensor
from fp8mm.torch._ops.functions import multiply

_Parameters = ParamSpec("_Parameters")


def _refusing_recipes(function: Callable[_Parameters, Tensor]) -> Callable[_Parameters, Tensor]:
    """PyTorch has a public function of the same name, whose arguments would fail here with no hint of why."""
    name = function.__name__

    @functools.wraps(function)
    def checked(*values: _Parameters.args, **keywords: _Parameters.kwargs) -> Tensor:
        if "scale_recipe_b" in keywords or (len(values) > 5 and not isinstance(values[3], (Tensor, float, int))):
            raise TypeError(
                f"fp8mm.torch.{name} has the signature of torch._{name}, whose fourth argument is the tensor scale_b. "
                f"For that of torch.nn.functional.{name}, with recipes, call fp8mm.torch.functional.{name}."
            )
        return function(*values, **keywords)

    return checked


@_refusing_recipes
def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Computes `torch._scaled_mm` for any sizes and strides.

    Without out_dtype the result has out's type. Without either it is bfloat16, except that tensorwise scales give
    input's FP8 type, as they do in PyTorch.
    """
    _check_tensors(input=input, mat2=mat2, scale_a=scale_a, scale_b=scale_b)
    if out_dtype is None and out is not None:
        out_dtype = out.dtype
    elif out_dtype is None:
        is_tensorwise = scale_a.numel() == 1 and scale_b.numel() == 1
        out_dtype = input.dtype if is_tensorwise else torch.bfloat16
    result = _multiply(input, mat2, scale_a, scale_b, None, bias, scale_result, out_dtype, use_fast_accum)
    if out is None:
        return result
    if out.dtype != result.dtype or out.device != result.device:
        raise TypeError(f"out is {out.dtype} on {out.device}; it must be {result.dtype} on {result.device}.")
    if out.numel() == 0:
        out.resize_(result.shape)
    elif out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be empty or have shape {tuple(result.shape)}.")
    return out.copy_(result)


@_refusing_recipes
def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Computes `torch._scaled_grouped_mm`, for batches and for groups of any sizes along M, N or K."""
    _check_tensors(input=input, mat2=mat2, scale_a=scale_a, scale_b=scale_b)
    if offs is None and (input.dim(), mat2.dim()) != (3, 3):
        raise ValueError(
            f"input has shape {tuple(input.shape)}, mat2 has shape {tuple(mat2.shape)} and offs is None; without offs "
            "they must be [G, M, K] and [G, K, N]."
        )
    if offs is not None and (groups := groups_along_k(input, mat2, offs)):
        scale_a, scale_b = _by_group(scale_a, groups, input.shape[0]), _by_group(scale_b, groups, mat2.shape[1])
    return _multiply(input, mat2, scale_a, scale_b, offs, bias, scale_result, out_dtype, use_fast_accum)


def groups_along_k(a: Tensor, b: Tensor, offs: Tensor | None) -> int:
    """Returns how many groups cut K, which is 0 in every other form."""
    if offs is None:
        return 0
    _check_tensors(offs=offs)
    return offs.numel() if a.dim() == b.dim() == 2 else 0


def _by_group(scale: Tensor, groups: int, length: int) -> Tensor:
    """PyTorch lays the scales of groups along K end to end."""
    return scale.reshape(groups, length) if scale.shape == (groups * length,) else scale


def _check_tensors(**arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, Tensor):
            raise TypeError(not_a_tensor(name, argument))


def _multiply(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
) -> Tensor:
    if scale_result is not None:
        raise ValueError(
            "scale_result is given; it must be None. Fold it into scale_a or scale_b, and into bias, or use "
            "fp8mm.torch.matmul's out_scale."
        )
    accumulation = "fast" if use_fast_accum else "accurate"
    return multiply(a, b, scale_a, scale_b, offsets, bias=bias, out_dtype=out_dtype, accumulation=accumulation)
