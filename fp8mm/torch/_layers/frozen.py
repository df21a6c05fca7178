"""What the FP8 modules have in common: buffers of codes and scales, which read, move, save and load as weights."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self
from weakref import ref

import torch
from torch import Tensor, nn

from fp8mm._ops.quantized import Quantized
from fp8mm.torch._formats.scales import PASSED_OVER, CheckpointError
from fp8mm.torch._layers.entries import Entry, entry_for
from fp8mm.torch._layers.weight import E4M3, Weight, as_quantized
from fp8mm.torch._ops.capture import was_captured
from fp8mm.torch._ops.functions import quantize
from fp8mm.torch._ops.operators import PITCH_BYTES, WEIGHT_BLOCKS, grid_shape, padded_pitch


class FrozenModule(nn.Module):
    """For each of `weight_names`, one buffer has e4m3 codes and `<name>_scale` their scale. The attribute is floats."""

    integrations: ClassVar[list[Callable[[], None]]] = []  # These look for libraries that have been imported since.
    weight_names: tuple[str, ...]
    # A module that an earlier release pickled has no value of its own for these.
    block: tuple[int, int] | None = None
    _float_dtype = torch.float32
    _was_transposed = False  # The float module had its weights as [K, N], and so do its state dicts.
    _float_order: tuple[str, ...] = ()  # The order of its parameters decides the names in an adapter's file.
    _awaited: tuple[str, ...] = ()  # These buffers' partners were loaded without them.

    def __new__(cls, *_arguments: Any, **_options: Any) -> Self:
        """Unlike `__init__`, this also runs for a module that is unpickled."""
        for callback in FrozenModule.integrations:
            callback()
        return super().__new__(cls)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_float_dtype" not in state:
            self._float_dtype = next((each.dtype for each in self.parameters(recurse=False)), torch.float32)

    def _add_weight(self, name: str, shape: Sequence[int], device: torch.device | str | None) -> None:
        self._buffers[name] = zero_weight(shape, device)
        self._buffers[f"{name}_scale"] = torch.ones(grid_shape(shape, self.block), dtype=torch.float32, device=device)

    def _list_as_parameters(self, weights: dict[str, Any]) -> None:
        self._parameters.update(weights)
        self._parameters.update({name: self._parameters.pop(name) for name in self._float_order})

    def _codes_and_scale(self, name: str) -> tuple[Any, Any]:
        """Offloaders and functional_call write to the buffers directly, in the type that the attribute has."""
        codes: Any = self._buffers[name]
        scale = self._buffers[f"{name}_scale"]
        if codes.dtype is E4M3:
            return codes, scale
        if type(codes) is Weight and not torch.compiler.is_compiling() and codes.layer() is self:
            codes = codes.codes
        elif type(codes) is not Weight and _are_codes(codes) and not _is_pattern(codes):
            codes = codes.to(E4M3)
        else:  # These are real values, which may be here for just one call.
            return self._quantize(codes)
        if not torch.compiler.is_compiling():
            self._buffers[name] = codes
        return codes, scale

    def _operands(self, name: str) -> tuple[Tensor, Tensor]:
        """Returns the codes and the scale to compute with."""
        for key in self._awaited:
            if not self._buffers[key].is_meta:  # type: ignore[union-attr]  # A product refuses that by itself.
                raise RuntimeError(
                    f"This {type(self).__name__} was loaded without its {key}, so its codes and its scale do not "
                    f"belong together. Load {key} too."
                )
        return self._codes_and_scale(name)

    def _quantized(self, name: str) -> Quantized[Tensor]:
        return as_quantized(*self._operands(name), self.block)

    def _view(self, name: str) -> Tensor:
        if name not in self._buffers:
            raise AttributeError(name)
        codes, scale = self._codes_and_scale(name)
        if (buffer := self._buffers[name]) is not None and buffer.dtype is not E4M3 and type(buffer) is not Weight:
            return buffer  # A write to the codes of these floats would be lost.
        if name in self._awaited or f"{name}_scale" in self._awaited:  # Its shape may be read, but not its values.
            scale = scale.to("meta")
        is_ambiguous = self._was_transposed and codes.shape[-1] == codes.shape[-2]
        view = Weight(codes, scale, self.block, self._float_dtype, is_ambiguous)
        if not torch.compiler.is_compiling():
            view.layer, view.key = ref(self), name
        return view

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_buffers", ()):
            super().__setattr__(name, value)
            return
        if name not in self.weight_names:
            super().__setattr__(name, value.detach() if isinstance(value, nn.Parameter) else value)
        elif not isinstance(value, Tensor):
            raise TypeError(f"{name} is given a {type(value).__name__}; it must be a tensor.")
        elif isinstance(value, nn.Parameter) and value.itemsize > 1 and not isinstance(value, Weight):
            raise TypeError(
                f"{name} is given a parameter, which this {type(self).__name__} could neither train nor share. Use "
                "fp8mm.torch.convert_for_training, or assign the parameter's detach() as [N, K] to quantize it."
            )
        else:
            self._assign(name, value)
        self._awaited = tuple(key for key in self._awaited if key != name)

    def _assign(self, name: str, value: Tensor) -> None:
        """Takes codes, another layer's weight, or floats."""
        if value.dtype == E4M3:
            self._buffers[name] = value.detach().as_subclass(Tensor) if type(value) in (nn.Parameter, Entry) else value
            return
        if value.shape != (present := self._view(name)).shape:
            raise ValueError(f"{name} is given shape {tuple(value.shape)}; it must be {tuple(present.shape)}.")
        if was_captured(self._codes_and_scale(name)[0]):  # A CUDA graph would go on reading the old memory.
            present.copy_(value)
            return
        self._buffers[name], self._buffers[f"{name}_scale"] = self._quantize(value.detach())
        self._awaited = tuple(key for key in self._awaited if key not in (name, f"{name}_scale"))
        self._align_weights()

    def _quantize(self, floats: Tensor) -> tuple[Tensor, Tensor]:
        if type(floats) is Weight and floats.block == self.block and floats.scale.is_meta == floats.is_meta:
            return floats.codes, floats.scale
        codes, scale = quantize(floats if type(floats) in (Tensor, nn.Parameter) else floats.clone(), block=self.block)
        return codes, scale

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast of a module comes through here. The buffers move, and keep their types."""
        device = [self._view(name).device for name in self.weight_names][-1]
        buffers = list(self._buffers.values())

        def apply(tensor: Tensor) -> Tensor:
            return _keeping_dtype(fn, tensor) if any(tensor is buffer for buffer in buffers) else fn(tensor)

        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        self._float_dtype = fn(torch.empty(0, dtype=self._float_dtype, device=device)).dtype
        self._align_weights()
        return self

    def _align_weights(self) -> None:
        """PyTorch's copies drop the padding of rows, without which each call would repack the weight."""
        for name, buffer in self._buffers.items():
            if type(buffer) is Entry:
                buffer = self._buffers[name] = buffer.as_subclass(Tensor)
            if type(buffer) is Tensor and buffer.dtype == E4M3 and not _is_aligned(buffer):
                self._buffers[name] = zero_weight(buffer.shape, buffer.device).copy_(buffer)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for callback in self.integrations:  # accelerate asks for the keys before it loads.
            callback()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.weight_names:
            for key, buffer in zip((name, f"{name}_scale"), self._codes_and_scale(name), strict=True):
                buffer = buffer.to("meta") if key in self._awaited else buffer  # It does not belong with its partner.
                destination[prefix + key] = buffer if keep_vars else entry_for(buffer.detach())

    def _read_scales(self, entries: dict[str, Any]) -> dict[str, Tensor]:
        """Returns the scales among the entries as the buffers keep them, and takes out what is not for a buffer."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """`state_dict` is load_state_dict's own copy, and the last of `others` collects the errors that it raises."""
        keys = [key for key in state_dict if key.startswith(prefix)]
        entries = {key.removeprefix(prefix).removesuffix(PASSED_OVER): state_dict.pop(key) for key in keys}
        try:
            for name in self.weight_names:
                self._read_weight(name, entries, others[0].get("assign_to_params_buffers", False))
            entries |= (scales := self._read_scales(entries))
        except CheckpointError as error:
            others[-1].append(f"{prefix}{error}")
            return
        for key, scale in scales.items():
            if (old := self._buffers[key]) is None or old.shape != scale.shape:
                if (name := key.removesuffix("_scale")) in self.weight_names:
                    # Whoever shares the old scale keeps the codes that belong with it.
                    self._buffers[name] = self._codes_and_scale(name)[0].clone()
                self._buffers[key] = torch.empty_like(scale, device=self._view(self.weight_names[0]).device)
        for name in self.weight_names:
            # The shards of a checkpoint can part a weight from its scale, so the two may come in either order.
            pair = {name, f"{name}_scale"}
            if given := pair & entries.keys():
                lacking = set() if given & {*self._awaited} else pair - given
                self._awaited = tuple({*self._awaited} - pair | lacking)
        state_dict.update({prefix + key: value for key, value in entries.items()})
        super()._load_from_state_dict(state_dict, prefix, *others)
        self._align_weights()

    def _read_weight(self, name: str, entries: dict[str, Any], assigns: bool) -> None:
        """Quantizes floats that bring no scale. Beside one they might be widened codes, which are refused."""
        present = self._view(name)
        if (weight := entries.get(name)) is None:
            return
        scales = [value for key, value in entries.items() if key.startswith((f"{name}_scale", "scale"))]
        is_float = weight.is_floating_point() and weight.itemsize > 1
        if is_float and scales:  # set_model_state_dict fills in what a checkpoint lacks from the layer itself.
            own = self._buffers[f"{name}_scale"]
            is_float = all(_are_equal(each, own) for each in scales) and not _are_codes(weight)
        if is_float and self._was_transposed and weight.dim() > 1 and type(weight) is not Weight:
            weight = weight.mT
        if weight.shape != present.shape:
            raise CheckpointError(
                f"{name} has shape {tuple(weight.shape)}, a size mismatch for {name} of shape {tuple(present.shape)}."
            )
        if is_float:
            device = weight.device if assigns or present.is_meta else present.device
            entries[name], entries[f"{name}_scale"] = self._quantize(weight.detach().to(device))
            self._float_dtype = weight.dtype if assigns else self._float_dtype

    def _refuse_if_captured(self, key: str) -> None:
        if any(was_captured(self._codes_and_scale(name)[0]) for name in self.weight_names):
            raise CheckpointError(
                f"{key} would change how the layer computes, which the CUDA graph that captured it cannot follow. Load "
                "into a copy.deepcopy of the model, and capture that."
            )


def parse_block(block: Sequence[int] | None) -> tuple[int, int] | None:
    if block is None:
        return None
    is_pair = isinstance(block, (tuple, list))
    if not is_pair or tuple(block) not in WEIGHT_BLOCKS:
        error = ValueError if is_pair else TypeError
        raise error(f"block is {block!r}; it must be (128, 128), (1, 128), or None for a scale on each row.")
    return int(block[0]), int(block[1])


def zero_weight(shape: Sequence[int], device: torch.device | str | None) -> Tensor:
    padded = torch.zeros(*shape[:-1], padded_pitch(shape[-1]), dtype=E4M3, device=device)
    return padded[..., : shape[-1]]


def _are_codes(values: Tensor) -> bool:
    return values.is_meta or torch.equal(values.to(E4M3).to(values.dtype), values)


def _is_pattern(values: Tensor) -> bool:
    """FP8 also holds an identity, a mask or ternary weights exactly. Codes are larger, or have more kinds of values."""
    return (
        not values.is_meta and bool(values.any()) and float(values.abs().max()) <= 8 and len(torch.unique(values)) <= 17
    )


def _are_equal(given: Tensor, own: Any) -> bool:
    return given.is_meta or (not own.is_meta and torch.equal(given.to(own), own))


def _is_aligned(weight: Tensor) -> bool:
    return weight.stride(-1) == 1 and not any(each % PITCH_BYTES for each in (*weight.stride()[:-1], weight.data_ptr()))


def _keeping_dtype(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Module.to and Module.half leave integers alone, so the tensor passes for one. Module.type casts even those."""
    codes = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
    moved = function(codes)
    if moved is codes or moved.dtype != codes.dtype:
        return tensor.to(moved.device)
    return moved.view(tensor.dtype)
