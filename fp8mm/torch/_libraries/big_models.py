"""Makes accelerate's `load_checkpoint_and_dispatch` load FP8 layers as `load_state_dict` does.

Under a device_map it assigns tensors one by one, which would drop a limit, refuse a scalar scale and cast the others.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp8mm.torch._layers.frozen import FrozenModule
from fp8mm.torch._layers.left_in_float import accepts_codes, dequantize_on_load


def load_state_dict(read_file: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> dict[str, Any]:
    """Wraps accelerate's reader of one file. Its caller may have been imported already, so that cannot be wrapped."""
    state, frame = read_file(*arguments, **options), inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "load_checkpoint_in_model":
        frame = frame.f_back
    if frame is not None and (call := frame.f_locals)["device_map"] is not None:
        for name, module in call["model"].named_modules(remove_duplicate=False):
            _take_entries(module, f"{name}." if name else "", state, call)
    return state


def _take_entries(module: nn.Module, prefix: str, state: dict[str, Any], call: dict[str, Any]) -> None:
    errors: list[str] = []
    if accepts_codes(module):
        dequantize_on_load(module, state, prefix, errors)
    if errors:
        raise RuntimeError(errors[0])
    if not isinstance(module, FrozenModule):
        return
    names = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    if not (names := [name for name in names if name not in module._parameters]):
        return
    places = [place for place in call["device_map"] if not place or f"{prefix}{names[0]}.".startswith(f"{place}.")]
    if not places:
        raise ValueError(f"device_map has no device for {prefix}{names[0]}.")
    device = call["device_map"][max(places, key=len)]
    if device == "disk" and call["offload_buffers"]:
        raise ValueError(f'{prefix}{names[0]} is FP8, which cannot be put on "disk". Leave out offload_buffers.')
    entries = {name: state.pop(prefix + name).to("cpu" if device == "disk" else device) for name in names}
    if unexpected := module.load_state_dict(entries, strict=False, assign=True).unexpected_keys:
        state |= {prefix + name: entries[name] for name in unexpected}
    if isinstance(call["dtype"], torch.dtype):
        module._float_dtype = call["dtype"]
