"""Finds the linear layers that choose experts. They are too small to gain from FP8, and a choice is all or nothing."""

from collections.abc import Iterator

from torch import nn


def routers(model: nn.Module) -> Iterator[int]:
    """Yields the id of each layer that is called a router, or that stands beside experts and has an output for each."""
    for block in model.modules():
        for name, child in block.named_children():
            if "router" in f"{name} {type(child).__name__}".lower() and not _holds_experts(child):
                yield from map(id, child.modules())
            # A module that is called experts may only hold their list.
            holders = [child, *child.children()] if "expert" in name.lower() else [child]
            if count := next(filter(None, map(_count_of_experts, holders)), 0):
                for other_name, other in block.named_children():
                    is_named = "expert" in name.lower() or any(word in other_name.lower() for word in ("gat", "rout"))
                    if other is not child and (is_named or not _is_list(child)):
                        yield from _choosers(other, count)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def _count_of_experts(module: nn.Module) -> int:
    """Experts are a list of modules, or matrices in a stack."""
    if _is_list(module):
        return len(module._modules)
    stacks = [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]
    counts = {len(each) for each in stacks if each.dim() == 3 and min(each.shape) > 1}
    return counts.pop() if len(counts) == 1 and not hasattr(module, "kernel_size") else 0


def _holds_experts(module: nn.Module) -> bool:
    return any(map(_count_of_experts, module.modules()))


def _choosers(module: nn.Module, count: int) -> list[int]:
    """In a sequence that ends with an output for each expert, every layer takes part in the choice."""
    layers = [each for each in (module, *module.children()) if hasattr(each, "out_features")]
    is_sequence = isinstance(module, nn.Sequential) and layers and layers[-1].out_features == count
    return [id(each) for each in layers if is_sequence or each.out_features == count]
