"""LoRA on the FP8 weights that peft's `target_parameters` names, which is how it adapts experts.

Each function stands in for a method of peft, which it takes first.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8mm.torch._layers.experts import Experts
from fp8mm.torch._layers.frozen import FrozenModule
from fp8mm.torch._libraries import adapters


def inject_adapter(
    method: Callable[..., None], tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **options: Any
) -> None:
    """peft looks for its targets among the parameters, so FP8 weights are listed there while it runs."""
    # peft itself turns the names of single experts' layers into target_parameters.
    kind = FrozenModule if getattr(tuner.peft_config[adapter_name], "target_parameters", None) else Experts
    layers = [module for module in model.modules() if isinstance(module, kind)]
    weights: list[Any] = [(layer, name, getattr(layer, name)) for layer in layers for name in layer.weight_names]
    for wrapper in model.modules():
        _note_layout(wrapper)
    try:
        for layer, name, weight in weights:
            layer._parameters[name] = weight
        method(tuner, model, adapter_name, *arguments, **options)
    finally:
        for layer, name, weight in weights:
            if layer._parameters.get(name) is weight:
                del layer._parameters[name]


def forward(method: Callable[..., Tensor], wrapper: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
    """peft would add the update to the weight, where rounding loses most of it. Here its factors multiply the input."""
    layer = wrapper.get_base_layer()
    is_idle = wrapper.disable_adapters or wrapper.merged or options.get("adapter_names") is not None
    if is_idle or not isinstance(layer, FrozenModule):
        return method(wrapper, x, *arguments, **options)
    options.pop("adapter_names", None)
    updates = [_factors(wrapper, name) for name in wrapper.active_adapters if name in wrapper.lora_A]
    if isinstance(layer, Experts):
        if updates:
            options["updates"] = options.get("updates", {}) | {wrapper.parameter_name: updates}
        return wrapper.base_layer(x, *arguments, **options)
    if wrapper.parameter_name != "weight":
        return method(wrapper, x, *arguments, **options)
    result = wrapper.base_layer(x, *arguments, **options)
    for up, down in updates:
        result = result + (x.to(down.dtype) @ down[0].T @ up[0].T).to(result.dtype)
    return result


def _factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """Returns [E, N, r] and [E, r, K]. An adapter's file holds them as [N, r * E] and [E * r, K]."""
    up, down, count = wrapper.lora_B[adapter].weight, wrapper.lora_A[adapter].weight, wrapper.num_experts
    return (up * wrapper.scaling[adapter]).unflatten(1, (-1, count)).permute(2, 0, 1), down.unflatten(0, (count, -1))


def merge(method: Callable[..., None], wrapper: Any, *arguments: Any, **options: Any) -> None:
    _note_layout(wrapper)
    (adapters.merge if _is_on_fp8_stack(wrapper) else method)(wrapper, *arguments, **options)


def unmerge(method: Callable[..., None], wrapper: Any) -> None:
    _note_layout(wrapper)
    (adapters.unmerge if _is_on_fp8_stack(wrapper) else method)(wrapper)


def _is_on_fp8_stack(wrapper: Any) -> bool:
    layer = adapters.wrapped_by(wrapper)
    return isinstance(layer, Experts) and getattr(wrapper, "parameter_name", None) in layer.weight_names


def _note_layout(wrapper: Any) -> None:
    """Experts may have been converted under their adapter. This flag tells peft that a stack is now [E, N, K]."""
    if _is_on_fp8_stack(wrapper):
        wrapper._did_swap_in_out_features = True
