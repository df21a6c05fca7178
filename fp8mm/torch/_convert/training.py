"""Makes a model's layers train in FP8, whether they hold floats or were frozen in FP8."""

from collections.abc import Callable, Iterable, Sequence
from types import MethodType

from torch import nn

from fp8mm.torch._convert import swap
from fp8mm.torch._convert.recognize import experts_form
from fp8mm.torch._convert.report import Conversion
from fp8mm.torch._layers.experts import Experts, may_be_experts
from fp8mm.torch._layers.frozen import FrozenModule
from fp8mm.torch._layers.left_in_float import accept_codes
from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._layers.training import TrainingExperts, TrainingLinear, thaw, train_experts
from fp8mm.torch._libraries.adapters import has_adapter


def convert_for_training(
    model: nn.Module, skip: str | Iterable[str] | Callable[[str, nn.Module], bool] = ("lm_head",)
) -> Conversion:
    """Makes each `nn.Linear` of `model` a `TrainingLinear`, and its experts `TrainingExperts`, in place.

    Only a float layer's class changes, so its parameters, their names and ties, its hooks and any optimizer stay valid.
    An FP8 layer gets new float parameters, unless the model has an adapter. `skip` is as in `convert`.
    """
    swap.check_model_and_skip(model, skip, "fp8mm.torch.TrainingLinear")
    is_adapted = has_adapter(model)  # peft saves only the adapter, so whatever else trained would be lost.
    if not is_adapted and any(isinstance(module, FrozenModule) for module in model.modules()):
        _refuse_offloading(model)
    by_place, firsts, converted, skipped = swap.reasons_to_stay(model), _first_holders(model), [], {}
    for names, is_skipped in swap.layers_and_skips(model, skip):
        layer = model.get_submodule(names[0])
        reason = "skip names it" if is_skipped else by_place.get(id(layer))
        holders = _holders_of_forward(layer)
        obstacle = "its forward has been replaced" if holders is None else None
        if isinstance(layer, FrozenModule):
            obstacle = "the model has an adapter" if is_adapted else obstacle or _reason_not_to_thaw(layer, reason)
            if obstacle:
                reason = f"{obstacle}, so it stays frozen in FP8"
            else:
                thaw(layer)
                if (first := firsts.get(layer)) is not None and not isinstance(first, FrozenModule):
                    layer.weight = first.weight
                accept_codes(layer.requires_grad_())
        if reason := reason or obstacle or _change_class(layer):
            skipped.update(dict.fromkeys(names, reason))
        else:
            converted.extend(names)
        for name in holders or ():
            vars(layer)[name] = MethodType(type(layer).forward, layer)
    return Conversion(converted, skipped)


def _holders_of_forward(layer: nn.Module) -> Sequence[str] | None:
    """Names any attribute in which accelerate keeps the forward of the layer's class. None means another forward."""
    names = [name for name in ("_old_forward", "forward") if name in vars(layer)][:1]
    return names if all(vars(layer)[name] == MethodType(type(layer).forward, layer) for name in names) else None


def _reason_not_to_thaw(layer: nn.Module, reason_to_skip: str | None) -> str | None:
    if type(layer) is Experts:  # These have no float class to go back to.
        return reason_to_skip
    return None if type(layer) is Linear else f"it is a {type(layer).__name__}"


def _refuse_offloading(model: nn.Module) -> None:
    """accelerate reads an offloaded weight anew for every call, so it would take codes for floats, and lose steps."""
    for name, module in model.named_modules():
        hook = vars(module).get("_hf_hook")
        if any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook])):
            raise ValueError(
                f"accelerate offloads {name or 'the model'}, and offloaded weights cannot train. Load the model with a "
                "device_map that keeps all of it on the devices that compute."
            )


def _first_holders(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Maps each FP8 linear layer to the first one that holds its codes, which is itself unless it is tied."""
    firsts: dict[int, nn.Module] = {}
    layers = (module for module in model.modules() if isinstance(module, Linear))
    return {layer: firsts.setdefault(id(layer._buffers["weight"]), layer) for layer in layers}


def _change_class(layer: nn.Module) -> str | None:
    """Returns the reason if it cannot."""
    kind = type(layer).__name__
    if isinstance(layer, TrainingExperts):
        return None
    if may_be_experts(layer):
        if (form := experts_form(layer)) is None:
            return f"it is a {kind}, which computes something else than Experts"
        train_experts(layer, form.first_name, form.is_transposed, form.activation)
    elif type(layer) in swap.PLAIN_LAYERS:
        layer.__class__ = TrainingLinear
    else:
        return f"it is a {kind}, not a plain nn.Linear"
    return None
