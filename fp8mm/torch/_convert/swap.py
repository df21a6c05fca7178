"""Swaps a model's layers for FP8 ones."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from inspect import ismethod
from typing import Any, TypeAlias

from torch import Tensor, nn

from fp8mm._ops.options import check_linear_options
from fp8mm.torch._convert.fusion import fuse
from fp8mm.torch._convert.recognize import ExpertsForm, computes_linear, experts_form, linear_weight, may_be_linear
from fp8mm.torch._convert.report import Conversion, bytes_of, float_matrices
from fp8mm.torch._convert.routers import routers
from fp8mm.torch._layers.experts import Experts, may_be_experts
from fp8mm.torch._layers.frozen import FrozenModule, parse_block
from fp8mm.torch._layers.left_in_float import accept_codes, accepts_codes
from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._layers.training import TrainingExperts, TrainingLinear
from fp8mm.torch._libraries.adapters import adopt_all, reasons_from_adapters

_Predicate: TypeAlias = Callable[[str, nn.Module], bool]
_HEAD = "lm_head"
PLAIN_LAYERS = nn.Linear, TrainingLinear
_TRY_ALL = 'pass scope="all" to convert it'


def convert(
    model: nn.Module,
    skip: str | Iterable[str] | _Predicate = (_HEAD,),
    *,
    scope: str = "linear",
    block: Sequence[int] | None = None,
    untie: bool = False,
    amax_limit: float | None = None,
    accumulation: str = "accurate",
    fp8_backward: bool = False,
) -> Conversion:
    """Replaces the `nn.Linear` layers of `model` with `Linear`, in place, freeing each before quantizing the next.

    skip: the layers to leave, in place of the default. Either a function of a layer's name and the layer, or glob
        patterns for whole parts of the dotted name: "down_proj", "layers.0", "mlp.*_proj". Each must match.
    scope: "all" also converts experts, transformers' `Conv1D`, and subclasses of `nn.Linear` that compute the same.
        It then fuses gated MLPs, and layers that share an input.
    block: (128, 128) or (1, 128), which gives a scale to each such block of a weight, and not to each row.
    untie: also convert layers whose weight another module shares. They get an FP8 copy of their own.
    amax_limit, accumulation: as in `fp8mm.linear`.
    fp8_backward: as in `Linear`, and for experts too.
    """
    check_model_and_skip(model, skip, "fp8mm.torch.Linear.from_linear")
    if scope not in ("linear", "all"):
        raise ValueError(f"scope is {scope!r}; it must be 'linear' or 'all'.")
    check_linear_options(amax_limit, accumulation)
    block = parse_block(block)
    bytes_before, (chosen, skipped, out_of_scope) = bytes_of(model), choose(model, skip, scope, untie)
    options: dict[str, Any] = {"amax_limit": amax_limit, "fp8_backward": fp8_backward}
    for names in chosen:
        install(model, names, replacement(model.get_submodule(names[0]), block, accumulation, **options))
    finish(model, scope)
    converted = [name for names in chosen for name in names]
    return Conversion(converted, skipped, bytes_before, bytes_of(model), float_matrices(model, skipped | out_of_scope))


def choose(
    model: nn.Module, skip: str | Iterable[str] | _Predicate, scope: str, untie: bool = False
) -> tuple[list[list[str]], dict[str, str], dict[str, str]]:
    """Returns all the names of each layer to convert, and the reasons for the others, inside the scope and outside it.

    Only names are kept, since a reference to a layer would keep its weight alive until the end.
    """
    is_skipped = _matcher(skip, model)
    sharers = {} if untie else _weight_sharers(model)
    by_id = reasons_to_stay(model)
    chosen, skipped, out_of_scope = [], {}, {}
    for names in _names_by_layer(model):
        layer = model.get_submodule(names[0])
        reasons = (_reason_to_leave(model, name, scope, is_skipped, sharers) for name in names)
        if scope == "linear" and not isinstance(layer, nn.Linear):
            out_of_scope[names[0]] = _reason_by_kind(layer, "all") or _TRY_ALL
        elif reason := next(filter(None, reasons), None) or by_id.get(id(layer)):
            skipped.update(dict.fromkeys(names, reason))
        else:
            chosen.append(names)
    return chosen, skipped, out_of_scope


def reasons_to_stay(model: nn.Module) -> dict[int, str]:
    """Returns, by their ids, the layers whose place in the model keeps them in float."""
    return dict.fromkeys(routers(model), "it routes tokens, and rounding would send some elsewhere") | (
        reasons_from_adapters(model)
    )


def replacement(layer: nn.Module, block: tuple[int, int] | None, accumulation: str, **for_linear: Any) -> FrozenModule:
    """Returns the FP8 module for a layer that `choose` named. If the layer is on the meta device, so is the result."""
    if not may_be_linear(layer):
        fp8_backward = for_linear.get("fp8_backward", False)
        return _quantize_experts(layer, block=block, accumulation=accumulation, fp8_backward=fp8_backward)
    result = Linear._from_weight(layer, linear_weight(layer), block=block, accumulation=accumulation, **for_linear)
    result._was_transposed = not isinstance(layer, nn.Linear)
    # A model may keep settings on its layers. A method among them would keep the float layer alive.
    notes = {name: value for name, value in vars(layer).items() if not ismethod(value) and not hasattr(result, name)}
    vars(result).update(notes)
    return result


def install(model: nn.Module, names: list[str], layer: nn.Module) -> None:
    for name in names:
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, layer)


def finish(model: nn.Module, scope: str) -> None:
    """Call this once the FP8 layers are in place."""
    if scope == "all":
        fuse(model)
        adopt_all(model)
    if any(isinstance(module, FrozenModule) for module in model.modules()):
        for names in _names_by_layer(model):
            accept_codes(model.get_submodule(names[0]))


def check_model_and_skip(model: object, skip: object, for_one_layer: str) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be an nn.Module that holds the layers to replace. For a "
            f"single layer use {for_one_layer}."
        )
    if isinstance(skip, nn.Module | type):  # These are callable, but they are not predicates.
        raise TypeError(f"skip is {skip!r}; it must be names, glob patterns, or a function of a name and a layer.")


def layers_and_skips(model: nn.Module, skip: str | Iterable[str] | _Predicate) -> list[tuple[list[str], bool]]:
    """Returns the names of each float or FP8 layer, and whether `skip` names it."""
    is_skipped = _matcher(skip, model)
    return [
        (names, any(is_skipped(name, _as_linear(model.get_submodule(name))) for name in names))
        for names in _names_by_layer(model, with_fp8=True)
    ]


def _as_linear(layer: nn.Module) -> nn.Module:
    """Shows experts as one expert's last layer, so that one rule on the weight's size serves for both kinds."""
    if may_be_linear(layer) or isinstance(layer, Linear):
        return layer
    stack: Any = layer.down_proj
    rows, columns = (stack.mT if getattr(layer, "is_transposed", False) else stack).shape[1:]
    return nn.Linear(columns, rows, bias=False, device="meta", dtype=stack.dtype)


def _names_by_layer(model: nn.Module, with_fp8: bool = False) -> list[list[str]]:
    """Returns all the names of each layer that might be converted, since one may be registered under several."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if name and (
            may_be_linear(module) or may_be_experts(module) or (with_fp8 and isinstance(module, FrozenModule))
        ):
            names[id(module)].append(name)
    return list(names.values())


def _matcher(skip: str | Iterable[str] | _Predicate, model: nn.Module) -> _Predicate:
    if callable(skip):
        return skip
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    matched = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip holds {pattern!r}; it must hold names or glob patterns. Pass () to skip nothing.")
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches and pattern != _HEAD:
            raise ValueError(
                f"skip holds {pattern!r}, which matches no module of the model. A pattern is a glob for whole parts of "
                'a module\'s dotted name, such as "down_proj" or "layers.0".'
            )
        matched |= matches
    return lambda name, _layer: name in matched


def _memory_of(tensor: Tensor) -> Hashable:
    has_address = type(tensor) in (Tensor, nn.Parameter) and tensor.data_ptr()
    return (tensor.device, tensor.data_ptr()) if has_address else id(tensor)


def _weight_sharers(model: nn.Module) -> dict[str, str]:
    """Maps the name of each tied parameter to that of another module's parameter in the same memory."""
    owners = defaultdict(list)
    for module_name, module in model.named_modules():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            owners[_memory_of(parameter)].append(name)
    return {name: names[index - 1] for names in owners.values() if len(names) > 1 for index, name in enumerate(names)}


def _reason_to_leave(
    model: nn.Module, name: str, scope: str, is_skipped: _Predicate, sharers: dict[str, str]
) -> str | None:
    layer, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if is_skipped(name, layer):
        return "skip names it"
    if isinstance(parent, nn.MultiheadAttention):
        return f"{type(parent).__name__} reads its weight without calling it"
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    loading = len(layer._load_state_dict_pre_hooks) > accepts_codes(layer) or layer._load_state_dict_post_hooks
    if any(hooks) or loading or layer._state_dict_hooks or layer._state_dict_pre_hooks or "forward" in vars(layer):
        return "it has hooks, which would be lost"
    if reason := _reason_by_kind(layer, scope):
        return reason
    for attribute in ["weight"] if may_be_linear(layer) else layer._parameters:
        weight = getattr(layer, attribute)
        if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.itemsize < 2:
            return f"its {attribute} is sharded or quantized already"
        if sharer := sharers.get(f"{name}.{attribute}"):
            return f"its {attribute} is tied to {sharer}"
    return None


def _reason_by_kind(layer: nn.Module, scope: str) -> str | None:
    kind = type(layer).__name__
    if not may_be_linear(layer):
        return None if _form_of(layer) else f"it is a {kind}, which computes something else than Experts"
    members = (*layer._parameters, *layer._buffers, *layer._modules)
    if extras := [member for member in members if member not in ("weight", "bias")]:
        return f"it holds {', '.join(extras)}, which would be lost"
    if type(layer) in PLAIN_LAYERS:
        return None
    if not computes_linear(layer):
        return f"it is a {kind}, which computes something else"
    return None if scope == "all" else f"it is a {kind}; {_TRY_ALL}"


def _form_of(module: nn.Module) -> ExpertsForm | None:
    return ExpertsForm(*module._form) if isinstance(module, TrainingExperts) else experts_form(module)


def _quantize_experts(module: nn.Module, **options: Any) -> Experts:
    form = _form_of(module)
    assert form is not None
    weights: dict[str, Tensor] = {name: module.get_parameter(name) for name in (form.first_name, "down_proj")}
    weights = {name: weight.mT if form.is_transposed else weight for name, weight in weights.items()}
    count, width, inner = weights["down_proj"].shape
    has_bias, gated = module._parameters.get("down_proj_bias") is not None, form.first_name == "gate_up_proj"
    dtype = weights["down_proj"].dtype
    experts = Experts(count, width, inner, has_bias, "meta", dtype, activation=form.activation, gated=gated, **options)
    for name, weight in weights.items():
        if not weight.is_meta:
            experts._assign(name, weight)
        if has_bias:
            bias = module.get_parameter(f"{name}_bias").detach()
            experts.register_parameter(f"{name}_bias", nn.Parameter(bias, requires_grad=False))
    experts._was_transposed = form.is_transposed
    experts._float_order = tuple(name for name in module._parameters if name in (*weights, *experts._parameters))
    experts.is_transposed = bool(getattr(module, "is_transposed", False)) != form.is_transposed
    return experts.train(module.training)
