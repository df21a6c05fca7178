"""Lets peft's adapters wrap FP8 layers, and merge into them."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fp8mm._ops.quantized import pack
from fp8mm.torch._layers.experts import Experts
from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._ops.functions import dequantize, quantize

_BASE = "base_layer"
_ADAPT_FIRST = "Add the adapter to the unquantized model and then call convert, which leaves such layers in float."
_SEED = 0x9E3779B9  # Under a common seed, the noise could repeat the numbers that initialized the weight.
_E4M3 = torch.finfo(torch.float8_e4m3fn)


def reasons_from_adapters(model: nn.Module) -> dict[int, str]:
    """Returns, by their ids, why modules inside peft's wrappers have to stay in float."""
    reasons: dict[int, str] = {}
    for wrapper in model.modules():
        if _is_adapter(wrapper):
            base = wrapper._modules.get(_BASE)
            reasons |= {id(each): "it belongs to an adapter" for each in wrapper.modules() if each is not base}
            if base is not None and (not _is_plain_lora(wrapper) or vars(wrapper).get("merged_adapters")):
                reasons[id(base)] = f"the adapter's {type(wrapper).__name__} reads its weight"
    return reasons


def _is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _is_plain_lora(wrapper: nn.Module) -> bool:
    return vars(wrapper).get("lora_variant") == {} and "parameter_name" not in vars(wrapper)


def inject_adapter(
    method: Callable[..., None], tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **options: Any
) -> None:
    """peft adapts only an `nn.Linear`, so FP8 layers are such while it runs. Other code would take them for floats."""
    if not any(isinstance(module, Linear | Experts) for module in model.modules()):
        return method(tuner, model, adapter_name, *arguments, **options)
    classes = {module: type(module) for module in model.modules() if isinstance(module, Linear)}
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.get_default_dtype())
    # peft trains a copy of each of its modules_to_save, such as a classifier's head, so copies are made in float.
    members = {"__deepcopy__": lambda layer, _memo: _in_float(layer, dtype)}
    disguises = {cls: type(cls.__name__, (cls, nn.Linear), members) for cls in {*classes.values()}}
    try:
        for module, cls in classes.items():
            module.__class__ = disguises[cls]
        method(tuner, model, adapter_name, *arguments, **options)
    finally:
        for module, cls in classes.items():
            module.__class__ = cls
    _check_adapters(model, getattr(tuner.peft_config[adapter_name], "target_parameters", None) or ())


def _check_adapters(model: nn.Module, target_parameters: Iterable[str]) -> None:
    """peft would take FP8 codes for a layer's weight, and passes over a target that is not a parameter."""
    missed = []
    for name, module in model.named_modules():
        if _is_adapter(module) and isinstance(module._modules.get(_BASE), Linear) and not _is_plain_lora(module):
            raise TypeError(f"{name} is in FP8, which takes no adapter but plain LoRA. {_ADAPT_FIRST}")
        if isinstance(module, Linear | Experts):
            keys = (key for key, _ in module.named_buffers(name))
            missed += [key for key in keys if any(f".{key}".endswith(f".{each}") for each in target_parameters)]
    if missed:
        warnings.warn(f"{len(missed)} FP8 weights, such as {missed[0]}, get no adapter. {_ADAPT_FIRST}", stacklevel=1)


def _in_float(layer: Linear, dtype: torch.dtype) -> nn.Linear:
    floats = nn.Linear(layer.in_features, layer.out_features, False, "meta")
    weight = dequantize(pack(layer.weight, layer.weight_scale, "e4m3", layer.block))
    floats.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    if layer.bias is not None:
        floats.bias = nn.Parameter(layer.bias.detach().to(dtype, copy=True), requires_grad=False)
    return floats.train(layer.training)


def on_registration(parent: Any, name: str, child: nn.Module) -> None:
    """peft merges by adding to `weight.data`, which a plain tensor cannot intercept, so its wrapper's methods do."""
    if name == _BASE and isinstance(child, Linear) and _is_adapter(parent):
        parent.merge, parent.unmerge = partial(_merge, parent), partial(_unmerge, parent)
        parent.fan_in_fan_out = False  # A Conv1D's weight is transposed by conversion.


def _merge(wrapper: Any, *arguments: Any, **options: Any) -> None:
    layer, count = wrapper.base_layer, len(wrapper.merged_adapters)
    merged = _run_in_float(wrapper, "merge", *arguments, **options)
    if len(wrapper.merged_adapters) > count:
        if not count:  # Subtracting the update again would add rounding errors with every round trip.
            wrapper.unmerged_weight = [each.to("cpu", copy=True) for each in (layer.weight, layer.weight_scale)]
        _assign(layer, *_quantize_without_bias(merged, layer.block))


def _unmerge(wrapper: Any) -> None:
    _run_in_float(wrapper, "unmerge")
    if original := vars(wrapper).pop("unmerged_weight", None):
        _assign(wrapper.base_layer, *original)


def _run_in_float(wrapper: Any, method: str, *arguments: Any, **options: Any) -> Tensor:
    """Runs peft's own method on a float copy of the layer, and returns that copy's weight."""
    layer = wrapper.base_layer
    floats = _in_float(layer, torch.float32)
    floats.bias = layer.bias
    wrapper.base_layer = floats
    try:
        getattr(type(wrapper), method)(wrapper, *arguments, **options)
    finally:
        wrapper.base_layer = layer
    return floats.weight.detach()


def _quantize_without_bias(weight: Tensor, block: tuple[int, int] | None) -> tuple[Tensor, Tensor]:
    """An update is usually below half an FP8 step, so rounding to nearest would undo it. This rounds stochastically."""
    data, scale = quantize(weight, block=block)
    values = (weight / dequantize(pack(torch.ones_like(data), scale, "e4m3", block))).nan_to_num(0)
    step = values.abs().clamp(min=_E4M3.smallest_normal).log2().floor().exp2() * _E4M3.eps
    noise = torch.rand(values.shape, device=values.device, generator=torch.Generator(values.device).manual_seed(_SEED))
    return data.copy_(((values / step + noise).floor() * step).clamp(_E4M3.min, _E4M3.max)), scale


def _assign(layer: Linear, weight: Tensor, scale: Tensor) -> None:
    layer.load_state_dict({"weight": weight, "weight_scale": scale}, strict=False)
