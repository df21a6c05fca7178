"""Makes a model's layers train in FP8, whether they hold floats or were frozen in FP8."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from fp8mm.torch._convert import swap
from fp8mm.torch._convert.recognize import experts_form
from fp8mm.torch._convert.report import Conversion
from fp8mm.torch._layers.experts import Experts, may_be_experts
from fp8mm.torch._layers.frozen import FrozenModule
from fp8mm.torch._layers.left_in_float import accept_codes
from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._layers.training import TrainingExperts, TrainingLinear, thaw_experts, train_experts
from fp8mm.torch._libraries.adapters import wrapped_by

_REPLACED = "its forward has been replaced"


def convert_for_training(
    model: nn.Module, skip: str | Iterable[str] | Callable[[str, nn.Module], bool] = ("lm_head",)
) -> Conversion:
    """Makes each `nn.Linear` of `model` a `TrainingLinear`, and its experts `TrainingExperts`, in place.

    Only a float layer's class changes, so its parameters, their names and ties, its hooks and any optimizer stay valid.
    An FP8 layer gets new float parameters, unless an adapter wraps it. `skip` is as in `convert`.
    """
    swap.check_model_and_skip(model, skip, "fp8mm.torch.TrainingLinear")
    by_place, adapted = swap.reasons_to_stay(model), {id(wrapped_by(module)) for module in model.modules()}
    converted, skipped = [], {}
    for names, is_skipped in swap.layers_and_skips(model, skip):
        layer = model.get_submodule(names[0])
        reason = "skip names it" if is_skipped else by_place.get(id(layer))
        if isinstance(layer, FrozenModule):
            # Experts have no float class to go back to.
            why = "an adapter wraps it" if id(layer) in adapted else _reason_not_to_thaw(layer)
            if why := why or (reason if isinstance(layer, Experts) else None):
                reason = f"{why}, so it stays frozen in FP8"
            else:
                swap.install(model, names, layer := _thawed(layer))
                accept_codes(layer)
        if reason := reason or _change_class(layer):
            skipped.update(dict.fromkeys(names, reason))
        else:
            converted.extend(names)
    return Conversion(converted, skipped)


def _reason_not_to_thaw(layer: nn.Module) -> str | None:
    if type(layer) not in (Linear, Experts):
        return f"it is a {type(layer).__name__}"
    return _REPLACED if "forward" in vars(layer) else None


def _thawed(layer: Any) -> nn.Module:
    """Returns the float layer that this one stands for, which is the same object unless it was a Conv1D."""
    if isinstance(layer, Experts):
        thaw_experts(layer)
        return layer
    weight = layer.weight.clone()
    if layer._was_transposed:
        from transformers.pytorch_utils import Conv1D

        layer._leave_group()
        bias, layer = layer.bias, Conv1D(0, 0).train(layer.training)
        (layer.nf, layer.nx), layer.bias, weight = weight.shape, bias, weight.T.contiguous()
    layer.weight = nn.Parameter(weight)
    result: nn.Module = layer.requires_grad_()
    return result


def _change_class(layer: nn.Module) -> str | None:
    """Returns the reason if it cannot."""
    kind = type(layer).__name__
    if isinstance(layer, TrainingExperts):
        return None
    if "forward" in vars(layer):
        return _REPLACED
    if may_be_experts(layer):
        if (form := experts_form(layer)) is None:
            return f"it is a {kind}, which computes something else than Experts"
        train_experts(layer, form.first_name, form.is_transposed, form.activation)
    elif type(layer) in swap.PLAIN_LAYERS:
        layer.__class__ = TrainingLinear
    else:
        return f"it is a {kind}, not a plain nn.Linear"
    return None
