"""Gives every rank of DistributedDataParallel the first one's FP8 weights, once.

Left alone, it would broadcast them before every step, as it does other buffers, and gloo cannot send FP8 at all.
"""

from typing import Any

import torch
from torch import distributed, nn

from fp8mm.torch._layers.frozen import FrozenModule


def on_registration(parent: nn.Module, name: str, child: nn.Module) -> None:
    """DistributedDataParallel knows its group and what to ignore by now, and has yet to look at the buffers."""
    if name != "module" or not isinstance(parent, nn.parallel.DistributedDataParallel):
        return
    for prefix, module in child.named_modules():
        if isinstance(module, FrozenModule):
            keys = {f"{prefix}.{key}".lstrip(".") for key in module._buffers}
            if not keys & parent.parameters_to_ignore:  # A model names those that differ from rank to rank.
                broadcast(module, parent.process_group, 0)
            parent.parameters_to_ignore |= keys


def broadcast(module: FrozenModule, group: Any, source: int) -> None:
    """A checkpoint decides the shapes of the scales and the limit, so the other ranks are told those first."""
    device = [module._view(name).device for name in module.weight_names][-1]
    tensors: dict[str, Any] = {**module._buffers, **module._parameters}
    kinds = {key: each if each is None else (each.shape, each.dtype) for key, each in tensors.items()}
    message: list[Any] = [kinds, {key: vars(module)[key] for key in ("amax_limit", "_awaited") if key in vars(module)}]
    distributed.broadcast_object_list(message, group=group, group_src=source, device=device)
    vars(module).update({"_awaited": ()} | message[1])
    for key, kind in message[0].items():
        if kind != kinds[key] and key in module._buffers:
            tensors[key] = module._buffers[key] = kind and torch.empty(kind[0], dtype=kind[1], device=device)
        if tensors[key] is not None:
            packed = tensors[key].detach().contiguous()
            distributed.broadcast(packed.view(-1).view(torch.uint8), group=group, group_src=source)
            tensors[key].detach().copy_(packed)
    module._align_weights()
