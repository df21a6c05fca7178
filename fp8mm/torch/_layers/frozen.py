"""What the FP8 modules have in common: buffers that keep their types and their padding."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fp8mm.torch._ops.operators import PITCH_BYTES, WEIGHT_BLOCKS, padded_pitch


class FrozenModule(nn.Module):
    """A module whose buffers are e4m3 weights and their scales."""

    on_creation: ClassVar[list[Callable[[], None]]] = []

    def __new__(cls, *_arguments: Any, **_options: Any) -> Self:
        """Unlike `__init__`, this also runs for a module that is unpickled."""
        for callback in FrozenModule.on_creation:
            callback()
        return super().__new__(cls)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast of a module comes through here. The buffers move, and keep their types."""
        buffers = list(self._buffers.values())

        def apply(tensor: Tensor) -> Tensor:
            return _keeping_dtype(fn, tensor) if any(tensor is buffer for buffer in buffers) else fn(tensor)

        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        self._align_weights()
        return self

    def _align_weights(self) -> None:
        """PyTorch's copies drop the padding of rows, without which each call would repack the weight."""
        for name, weight in self._buffers.items():
            if type(weight) is Tensor and weight.dtype == torch.float8_e4m3fn and not _is_aligned(weight):
                self._buffers[name] = zero_weight(weight.shape, weight.device).copy_(weight)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._buffers:
            if not keep_vars and prefix + name in destination:  # safetensors saves only contiguous tensors.
                destination[prefix + name] = _with_own_storage(destination[prefix + name].contiguous())


def parse_block(block: Sequence[int] | None) -> tuple[int, int] | None:
    if block is None:
        return None
    is_pair = isinstance(block, (tuple, list))
    if not is_pair or tuple(block) not in WEIGHT_BLOCKS:
        error = ValueError if is_pair else TypeError
        raise error(f"block is {block!r}; it must be (128, 128), (1, 128), or None for a scale on each row.")
    return int(block[0]), int(block[1])


def zero_weight(shape: Sequence[int], device: torch.device | str | None) -> Tensor:
    padded = torch.zeros(*shape[:-1], padded_pitch(shape[-1]), dtype=torch.float8_e4m3fn, device=device)
    return padded[..., : shape[-1]]


def _with_own_storage(tensor: Tensor) -> Tensor:
    """Savers take slices of one storage for tied weights, and drop or refuse them. The result is still not a copy."""
    if type(tensor) is not Tensor or tensor.is_meta or tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    start = int(tensor.storage_offset()) * tensor.itemsize
    storage = tensor.untyped_storage()[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def _is_aligned(weight: Tensor) -> bool:
    return weight.stride(-1) == 1 and not any(each % PITCH_BYTES for each in (*weight.stride()[:-1], weight.data_ptr()))


def _keeping_dtype(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Module.to and Module.half leave integers alone, so the tensor passes for one. Module.type casts even those."""
    codes = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
    moved = function(codes)
    if moved is codes or moved.dtype != codes.dtype:
        return tensor.to(moved.device)
    return moved.view(tensor.dtype)
