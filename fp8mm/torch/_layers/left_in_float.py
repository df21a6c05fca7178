"""Keeps a layer that stayed in float from taking a state dict's FP8 codes for its values."""

from typing import Any

from torch import nn

from fp8mm.torch._formats.checkpoints import read_floats
from fp8mm.torch._formats.scales import CheckpointError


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
        del state_dict[prefix + name]
        try:
            if not isinstance(layer, nn.Linear):
                raise CheckpointError(f"{name} holds FP8 codes, but its layer is in float. Convert that layer too.")
            state_dict[prefix + name] = read_floats(name, entries, parameter.dtype)
        except CheckpointError as error:
            others[-1].append(f"{prefix}{error}")
        for key in entries:
            if key.startswith(("weight_", "input_scale")):
                state_dict.pop(prefix + key, None)
