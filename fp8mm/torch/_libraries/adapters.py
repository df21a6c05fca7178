"""What peft cannot do by itself: train a copy of an FP8 layer, merge a small update, and undo that exactly."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fp8mm.torch._layers.experts import Experts
from fp8mm.torch._layers.frozen import FrozenModule
from fp8mm.torch._layers.training import thaw

_BASE = "base_layer"
_HOLDS_COPIES = "_fp8mm_holds_copies"


def reasons_from_adapters(model: nn.Module) -> dict[int, str]:
    """Returns, by their ids, why modules inside peft's wrappers have to stay in float."""
    reasons: dict[int, str] = {}
    for wrapper in filter(_is_adapter, model.modules()):
        base = wrapped_by(wrapper)
        reasons |= {id(each): "it belongs to an adapter" for each in wrapper.modules() if each is not base}
        if _targets_weight(wrapper) and not isinstance(base, nn.Linear):
            reasons[id(base)] = "an adapter's target_parameters reads its weight as [K, N]"
    return reasons


def has_adapter(model: nn.Module) -> bool:
    """Prompt tuning wraps no layer, so only its PeftModel shows it."""
    return any(_is_adapter(each) or hasattr(type(each), "active_peft_config") for each in model.modules())


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Returns the layer inside one of peft's wrappers, which may be nested."""
    base = module._modules.get(_BASE) if _is_adapter(module) else None
    return wrapped_by(base) if base is not None and _is_adapter(base) else base


def _is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _targets_weight(wrapper: nn.Module) -> bool:
    return vars(wrapper).get("parameter_name") == "weight"


def adopt(wrapper: Any, base: nn.Module) -> None:
    """Prepares one of peft's wrappers if it adapts an FP8 weight. `base` is the layer, or another wrapper of it."""
    layer = wrapped_by(base) if _is_adapter(base) else base
    if not isinstance(layer, FrozenModule) or _name_of(wrapper) not in layer.weight_names:
        return
    if _targets_weight(wrapper) and layer._was_transposed:
        raise ValueError(
            "target_parameters names the weight of a Conv1D, which conversion has transposed. Name the layer in "
            "target_modules instead, or add the adapter before converting."
        )
    wrapper.merge, wrapper.unmerge = partial(merge, wrapper), partial(unmerge, wrapper)
    wrapper.fan_in_fan_out = False  # A Conv1D's weight is transposed by conversion.
    if isinstance(layer, Experts):  # peft noted the layout of the float experts, and has no public way to change it.
        wrapper._did_swap_in_out_features = not layer.is_transposed


def adopt_all(model: nn.Module) -> None:
    """A wrapper around another one is not told when the layer inside both is converted."""
    for wrapper in filter(_is_adapter, model.modules()):
        if (base := wrapped_by(wrapper)) is not None:
            adopt(wrapper, base)


def on_registration(parent: Any, name: str, child: nn.Module) -> None:
    if name == "modules_to_save" and _is_adapter(parent):
        if any(isinstance(each, FrozenModule) for each in parent.modules()):
            vars(child)[_HOLDS_COPIES] = True
    elif _HOLDS_COPIES in vars(parent):  # peft trains a copy of each of its modules_to_save.
        for layer in child.modules():
            if isinstance(layer, FrozenModule):
                thaw(layer)
    elif name == _BASE and _is_adapter(parent):
        adopt(parent, child)


def merge(wrapper: Any, *arguments: Any, **options: Any) -> None:
    weight, count = _weight_of(wrapper), len(wrapper.merged_adapters)
    merged = _run_in_float(wrapper, "merge", *arguments, **options)
    if len(wrapper.merged_adapters) > count:
        # Subtracting the update again would add rounding errors with every round trip.
        original = [each.to("cpu", copy=True) for each in (weight.codes, weight.scale)]
        wrapper.unmerged_weight = _take_original(wrapper) if count else original
        weight.update(merged)
        wrapper.merged_checksums = _checksums(weight)


def unmerge(wrapper: Any) -> None:
    weight, unmerged = _weight_of(wrapper), _run_in_float(wrapper, "unmerge")
    if original := _take_original(wrapper):
        weight.codes.copy_(original[0])
        weight.scale.copy_(original[1])
    else:
        weight.update(unmerged)


def _take_original(wrapper: Any) -> list[Tensor] | None:
    """There is none if the adapter was merged before conversion, or if the weight has been written since the merge."""
    original, present = vars(wrapper).pop("unmerged_weight", None), _checksums(_weight_of(wrapper))
    return original if torch.equal(vars(wrapper).pop("merged_checksums", present), present) else None


def _checksums(weight: Any) -> Tensor:
    sums = weight.codes.view(torch.uint8).sum(-1, dtype=torch.int32)
    return torch.cat([sums.flatten().float(), weight.scale.flatten()]).cpu()


def _name_of(wrapper: Any) -> str:
    return getattr(wrapper, "parameter_name", "weight")


def _weight_of(wrapper: Any) -> Any:
    return getattr(wrapper.get_base_layer(), _name_of(wrapper))


def _run_in_float(wrapper: Any, method: str, *arguments: Any, **options: Any) -> Tensor:
    """Runs peft's own method on a float32 copy of the weight, since it may round, slice or replace what it is given."""
    layer, name = wrapper.get_base_layer(), _name_of(wrapper)
    floats = nn.Linear(layer.in_features, layer.out_features, False, "meta") if name == "weight" else nn.Module()
    floats._parameters.update(layer._parameters)
    floats.register_parameter(name, nn.Parameter(_weight_of(wrapper).floats(torch.float32), requires_grad=False))
    base, wrapper._modules[_BASE] = wrapper._modules[_BASE], floats
    try:
        getattr(type(wrapper), method)(wrapper, *arguments, **options)
    finally:
        wrapper._modules[_BASE] = base
    return floats.get_parameter(name).detach()
