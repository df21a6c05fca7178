"""LoRA on the FP8 weights that peft's `target_parameters` names, which is how it adapts experts.

peft has no public way to name a target that is not a parameter, or to apply an update other than by adding it to the
weight. So these two functions stand in for methods of peft, which they take first.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8mm.torch._layers.experts import Experts
from fp8mm.torch._layers.frozen import FrozenModule


def inject_adapter(
    method: Callable[..., None], tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **options: Any
) -> None:
    """peft looks for its targets among the parameters, so FP8 weights are listed there while it runs."""
    # peft itself turns the names of single experts' layers into target_parameters.
    kind = FrozenModule if getattr(tuner.peft_config[adapter_name], "target_parameters", None) else Experts
    layers = [module for module in model.modules() if isinstance(module, kind)]
    try:
        for layer in layers:
            layer._list_as_parameters({name: getattr(layer, name) for name in layer.weight_names})
        method(tuner, model, adapter_name, *arguments, **options)
    finally:
        for layer in layers:
            for name in layer._buffers:  # A layer that peft has turned into floats has none.
                layer._parameters.pop(name, None)


def forward(method: Callable[..., Tensor], wrapper: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
    """peft would add the update to the weight, where rounding loses most of it. Here its factors multiply the input."""
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    is_idle = wrapper.disable_adapters or wrapper.merged or options.get("adapter_names") is not None
    if is_idle or not isinstance(layer, FrozenModule) or name not in layer.weight_names:
        return method(wrapper, x, *arguments, **options)
    options.pop("adapter_names", None)
    updates = [_factors(wrapper, adapter) for adapter in wrapper.active_adapters if adapter in wrapper.lora_A]
    if isinstance(layer, Experts):
        if updates:
            updates = [(down.mT, up.mT) for up, down in updates] if layer.is_transposed else updates
            options["updates"] = options.get("updates", {}) | {name: updates}
        return wrapper.base_layer(x, *arguments, **options)
    result = wrapper.base_layer(x, *arguments, **options)
    for up, down in updates:
        result = result + (x.to(down.dtype) @ down[0].T @ up[0].T).to(result.dtype)
    return result


def _factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """Returns [E, N, r] and [E, r, K]. An adapter's file holds them as [N, r * E] and [E * r, K]."""
    up, down, count = wrapper.lora_B[adapter].weight, wrapper.lora_A[adapter].weight, wrapper.num_experts
    return (up * wrapper.scaling[adapter]).unflatten(1, (-1, count)).permute(2, 0, 1), down.unflatten(0, (count, -1))
