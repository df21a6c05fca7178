"""Swaps a model's layers for FP8 ones."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from torch import Tensor, nn

from fp8mm._ops.options import check_linear_options
from fp8mm.torch._convert.fusion import fuse
from fp8mm.torch._convert.readers import attribute_reads
from fp8mm.torch._convert.recognize import computes_linear, experts_form, linear_weight, may_be_linear
from fp8mm.torch._convert.report import Conversion, bytes_of, float_matrices
from fp8mm.torch._formats.checkpoints import dequantize_on_load
from fp8mm.torch._layers.experts import Experts, may_be_experts
from fp8mm.torch._layers.frozen import parse_block
from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._layers.training import TrainingLinear
from fp8mm.torch._libraries.adapters import reasons_from_adapters
from fp8mm.torch._libraries.data_parallel import exempt_from_broadcast

_Predicate: TypeAlias = Callable[[str, nn.Module], bool]
_HEAD = "lm_head"
_PLAIN_LAYERS = nn.Linear, TrainingLinear
_TRY_ALL = 'pass scope="all" to convert it'
# These attributes of a layer mean the same after its conversion.
_KEPT_BY_LINEAR = {"bias", "in_features", "out_features"}
_KEPT_BY_EXPERTS = {"num_experts"}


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
        patterns for whole parts of the dotted name: "down_proj", "layers.0", "mlp.*_proj".
    scope: "all" also converts experts, transformers' `Conv1D`, and subclasses of `nn.Linear` that compute the same.
        It then fuses gated MLPs, and layers that share an input.
    block: (128, 128) or (1, 128), which gives a scale to each such block of a weight, and not to each row.
    untie: also convert layers whose weight another module shares. They get an FP8 copy of their own.
    amax_limit, accumulation: as in `fp8mm.linear`.
    fp8_backward: as in `Linear`.
    """
    _check_model_and_skip(model, skip, "fp8mm.torch.Linear.from_linear")
    if scope not in ("linear", "all"):
        raise ValueError(f"scope is {scope!r}; it must be 'linear' or 'all'.")
    check_linear_options(amax_limit, accumulation)
    block = parse_block(block)
    # Only names are kept, since a reference to a layer would keep its weight alive until the end.
    aliases = _names_by_layer(model)
    is_skipped = _matcher(skip, aliases)
    sharers = {} if untie else _weight_sharers(model)
    readers = _readers(model, aliases)
    bytes_before, converted, skipped, out_of_scope = bytes_of(model), [], {}, {}
    for names in aliases:
        if scope == "linear" and not isinstance(model.get_submodule(names[0]), nn.Linear):
            out_of_scope[names[0]] = _reason_by_kind(model.get_submodule(names[0]), "all") or _TRY_ALL
            continue
        reasons = (_reason_to_leave(model, name, scope, is_skipped, sharers) for name in names)
        reason = next(filter(None, reasons), None)
        if reason is None and (reason := readers.get(names[0])):
            # Release 0.1 converted such a layer, so the state dicts that it saved hold FP8 here.
            model.get_submodule(names[0]).register_load_state_dict_pre_hook(dequantize_on_load)  # type: ignore[no-untyped-call]
        if reason:
            skipped.update(dict.fromkeys(names, reason))
        else:
            _replace(model, names, block, accumulation, amax_limit=amax_limit, fp8_backward=fp8_backward)
            converted.extend(names)
    if scope == "all":
        fuse(model)
    exempt_from_broadcast(model)
    return Conversion(converted, skipped, bytes_before, bytes_of(model), float_matrices(model, skipped | out_of_scope))


def convert_for_training(model: nn.Module, skip: str | Iterable[str] | _Predicate = (_HEAD,)) -> Conversion:
    """Makes each `nn.Linear` of `model` a `TrainingLinear`, in place. `skip` is as in `convert`.

    Only a layer's class changes, so its parameters, their names and ties, its hooks and any optimizer stay valid.
    """
    _check_model_and_skip(model, skip, "fp8mm.torch.TrainingLinear")
    aliases = _names_by_layer(model)
    is_skipped = _matcher(skip, aliases)
    by_adapters, converted, skipped = reasons_from_adapters(model), [], {}
    for names in aliases:
        layer = model.get_submodule(names[0])
        if any(is_skipped(name, layer) for name in names):
            skipped.update(dict.fromkeys(names, "skip names it"))
        elif reason := by_adapters.get(id(layer)) or _reason_not_to_train(layer):
            skipped.update(dict.fromkeys(names, reason))
        else:
            layer.__class__ = TrainingLinear
            converted.extend(names)
    return Conversion(converted, skipped)


def _reason_not_to_train(layer: nn.Module) -> str | None:
    if type(layer) not in _PLAIN_LAYERS:
        return f"it is a {type(layer).__name__}, not a plain nn.Linear"
    return "its forward has been replaced" if "forward" in vars(layer) else None


def _check_model_and_skip(model: object, skip: object, for_one_layer: str) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be an nn.Module that holds the layers to replace. For a "
            f"single layer use {for_one_layer}."
        )
    if isinstance(skip, nn.Module | type):  # These are callable, but they are not predicates.
        raise TypeError(f"skip is {skip!r}; it must be names, glob patterns, or a function of a name and a layer.")


def _names_by_layer(model: nn.Module) -> list[list[str]]:
    """Returns all the names of each layer that might be converted, since one may be registered under several."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if name and (may_be_linear(module) or may_be_experts(module)):
            names[id(module)].append(name)
    return list(names.values())


def _matcher(skip: str | Iterable[str] | _Predicate, aliases: list[list[str]]) -> _Predicate:
    if callable(skip):
        return skip
    names = [name for each in aliases for name in each]
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    matched = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip holds {pattern!r}; it must hold names or glob patterns. Pass () to skip nothing.")
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches and pattern != _HEAD:
            warnings.warn(f"skip holds {pattern!r}, which matches no linear layer of the model.", stacklevel=3)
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


def _readers(model: nn.Module, aliases: list[list[str]]) -> dict[str, str]:
    """Returns a reason for each layer of which the model's code reads something that conversion would change."""
    reads, by_adapters, reasons = attribute_reads(model), reasons_from_adapters(model), {}
    for name, *_ in aliases:
        layer = model.get_submodule(name)
        kept = {*dir(nn.Module), *vars(nn.Module()), *(_KEPT_BY_LINEAR if may_be_linear(layer) else _KEPT_BY_EXPERTS)}
        harmless = ("device", "is_cuda", "shape", "size") if isinstance(layer, nn.Linear) else ("device", "is_cuda")
        for (attribute, *rest), reader in sorted(reads.get(id(layer), ())):
            if attribute not in kept and hasattr(layer, attribute) and not (rest and rest[0] in harmless):
                reasons[name] = f"{reader} reads its {attribute}"
        if id(layer) in by_adapters:
            reasons[name] = by_adapters[id(layer)]
    return reasons


def _reason_to_leave(
    model: nn.Module, name: str, scope: str, is_skipped: _Predicate, sharers: dict[str, str]
) -> str | None:
    layer, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if is_skipped(name, layer):
        return "skip names it"
    if isinstance(parent, nn.MultiheadAttention) or (
        isinstance(parent, nn.TransformerEncoderLayer) and parent.self_attn.batch_first
    ):
        return f"{type(parent).__name__} reads its weight without calling it"
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    if any(hooks) or "forward" in vars(layer):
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
        return None if experts_form(layer) else f"it is a {kind}, which computes something else than Experts"
    members = (*layer._parameters, *layer._buffers, *layer._modules)
    if extras := [member for member in members if member not in ("weight", "bias")]:
        return f"it holds {', '.join(extras)}, which would be lost"
    if type(layer) in _PLAIN_LAYERS:
        return None
    if not computes_linear(layer):
        return f"it is a {kind}, which computes something else"
    return None if scope == "all" else f"it is a {kind}; {_TRY_ALL}"


def _replace(
    model: nn.Module, names: list[str], block: tuple[int, int] | None, accumulation: str, **for_linear: Any
) -> None:
    layer = model.get_submodule(names[0])
    options: dict[str, Any] = {"block": block, "accumulation": accumulation}
    if may_be_linear(layer):
        replacement: nn.Module = Linear._from_weight(layer, linear_weight(layer), **for_linear, **options)
        vars(replacement)["_was_transposed"] = not isinstance(layer, nn.Linear)  # save_pretrained undoes it.
    else:
        replacement = _quantize_experts(layer, **options)
    for name in names:
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, replacement)


def _quantize_experts(module: nn.Module, **options: Any) -> Experts:
    form = experts_form(module)
    assert form is not None
    weights: dict[str, Tensor] = {name: module.get_parameter(name) for name in (form.first_name, "down_proj")}
    weights = {name: weight.mT if form.is_transposed else weight for name, weight in weights.items()}
    count, width, inner = weights["down_proj"].shape
    has_bias, gated = module._parameters.get("down_proj_bias") is not None, form.first_name == "gate_up_proj"
    experts = Experts(count, width, inner, has_bias, "meta", activation=form.activation, gated=gated, **options)
    for name, weight in weights.items():
        experts._quantize_from(name, weight)
        if has_bias:
            bias = module.get_parameter(f"{name}_bias").detach()
            experts.register_parameter(f"{name}_bias", nn.Parameter(bias, requires_grad=False))
    vars(experts)["_was_transposed"] = form.is_transposed
    return experts.train(module.training)
