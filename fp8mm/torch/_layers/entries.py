"""Entries of a state dict: FP8 codes, and whatever else a layer cannot hand over as it is.

Savers want contiguous tensors with a storage each, and loaders such as torch.distributed.checkpoint write in place.
"""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class Entry(Tensor):
    """An ordinary tensor that passes on what is done to it, or to a view of it. Its copies are plain tensors.

    It refuses to be mixed up with floats, which a copy in either direction would do silently.
    """

    _after_write: Callable[[], object] | None
    _owner: Tensor | None  # This is the tensor that the allocator knows the memory by.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs or {})
            name, operands = getattr(func, "__name__", ""), tree_leaves((args, kwargs))
            entries = [each for each in operands if type(each) is cls]
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                _refuse_floats(tree_leaves(args[:1]), operands)
            if name == "__deepcopy__":
                return args[0].clone()
            if name in ("__reduce_ex__", "__repr__"):
                args = args[0].as_subclass(Tensor), *args[1:]
            elif name == "record_stream" and args[0]._owner is not None:
                args = args[0]._owner, *args[1:]
            watched = [(each, each._version) for each in entries if each._after_write]
            result = func(*args, **kwargs or {})
            for entry, version in watched:
                if entry._after_write and entry._version != version:
                    entry._after_write()
            if name == "__reduce_ex__":
                return result
            return tree_map_only(Tensor, lambda each: _linked_if_view(each, entries), result)


ForkingPickler.register(Entry, lambda entry: reduce_tensor(entry.as_subclass(Tensor)))  # type: ignore[no-untyped-call]


def entry_for(buffer: Tensor) -> Tensor:
    """Returns the buffer's own memory, unless its rows are padded."""
    if type(buffer) is not Tensor or buffer.is_meta:
        return buffer.contiguous()
    if owns_storage(buffer) and buffer.is_contiguous():
        return _link(buffer, None, None) if buffer.itemsize == 1 else buffer
    if not (buffer.is_cuda and buffer.is_contiguous()):
        return copy_for(buffer, buffer.copy_)
    # A copy of the fused weights might not fit on the GPU. Unlike the host's, a GPU's storage never moves.
    whole, start = buffer.untyped_storage(), int(buffer.storage_offset()) * buffer.itemsize
    storage, size = whole[start : start + buffer.nbytes], buffer.nbytes

    def share() -> tuple[Any, ...]:
        device, handle, _, offset, *others = whole._share_cuda_()  # type: ignore[no-untyped-call]
        return device, handle, size, offset + start, *others

    storage._share_cuda_ = share  # CUDA can send another process only a whole allocation.
    return _link(buffer.new_empty(0).set_(storage, 0, buffer.shape, buffer.stride()), None, buffer)


def copy_for(value: Tensor, write: Callable[[Tensor], object]) -> Tensor:
    """Returns a copy of `value` that is passed to `write` whenever it changes."""
    with torch.inference_mode(False):  # An inference tensor does not count its writes.
        copy = value.clone(memory_format=torch.contiguous_format)
    return _link(copy, lambda: write(copy), None)


def owns_storage(tensor: Tensor) -> bool:
    extent = len(tensor) * tensor.stride(0) * tensor.itemsize if tensor.dim() else tensor.itemsize
    return tensor.untyped_storage().nbytes() <= max(extent, tensor.nbytes)


def _refuse_floats(targets: list[Any], operands: list[Any]) -> None:
    tensors = [each for each in operands if isinstance(each, Tensor) and each.is_floating_point()]
    has_codes = any(type(each) is Entry and each.itemsize == 1 for each in tensors)
    writes_weight = any(type(each) in (Entry, torch.nn.Parameter) for each in targets)
    if has_codes and writes_weight and any(each.itemsize > 1 for each in tensors):
        raise ValueError(
            "A state dict's FP8 weight holds codes, which are not its values. To write floats, use load_state_dict or "
            "layer.weight.copy_. To read floats, use layer.weight."
        )


def _link(tensor: Tensor, after_write: Callable[[], object] | None, owner: Tensor | None) -> Entry:
    entry = tensor.as_subclass(Entry)
    entry._after_write, entry._owner = after_write, owner
    return entry


def _linked_if_view(tensor: Tensor, entries: list[Entry]) -> Tensor:
    for entry in entries:
        if type(tensor) is Tensor and tensor.untyped_storage() is entry.untyped_storage():
            return _link(tensor, entry._after_write, entry._owner)
    return tensor
