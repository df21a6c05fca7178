"""Keeps a layer that stayed in float from taking a state dict's FP8 codes for its values."""

from typing import Any

from torch import nn

from fp8mm.torch._layers.linear import Linear
from fp8mm.torch._ops.operators import WEIGHT_BLOCKS, grid_shape


def accepts_codes(layer: nn.Module) -> bool:
    return any(getattr(each, "hook", None) is dequantize_on_load for each in layer._load_state_dict_pre_hooks.values())


def accept_codes(layer: nn.Module) -> None:
    if not accepts_codes(layer):
        layer.register_load_state_dict_pre_hook(dequantize_on_load)  # type: ignore[no-untyped-call]


def dequantize_on_load(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
    """`state_dict` is load_state_dict's own copy, and the last of `others` collects the errors that it raises."""
    entries = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    for name, parameter in layer.named_parameters(recurse=False):
        codes = entries.get(name)
        if codes is None or not (codes.is_floating_point() and codes.itemsize == 1 < parameter.itemsize):
            continue
        scale = entries.get("weight_scale", entries.get("weight_scale_inv"))
        del state_dict[prefix + name]
        if not isinstance(layer, nn.Linear) or scale is None:
            others[-1].append(
                f"{prefix}{name} holds FP8 codes, but its layer is in float. Convert that layer too"
                f"{', or load weight_scale with them' if isinstance(layer, nn.Linear) else ''}."
            )
            continue
        grid = scale.shape[::2] if scale.dim() == 4 else scale.shape
        block = next((each for each in WEIGHT_BLOCKS if grid_shape(parameter.shape, each) == grid), None)
        fp8 = Linear(layer.in_features, layer.out_features, False, "meta", parameter.dtype, block=block)
        own = {key: value for key, value in entries.items() if key.startswith(("weight", "input_scale"))}
        fp8.load_state_dict({key: value for key, value in own.items() if key.startswith("weight")}, assign=True)
        for key in own:
            state_dict.pop(prefix + key, None)
        state_dict[prefix + name] = fp8.weight.clone()
