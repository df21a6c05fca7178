"""Spells out an index, and gives the few operations that selecting and joining need of each kind of array."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from fp8mm._arrays import device_array

Shape: TypeAlias = tuple[int, ...]
# Each entry of an index, after the axis that it selects from. None and Ellipsis select from no axis.
Entries: TypeAlias = list[tuple[int | None, Any]]

_PITCH_BYTES = 16


class Library:
    """NumPy's way of doing things, from which the other libraries depart."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def asarray(self, value: Any, like: Any) -> Any:
        """Returns the value as an array beside `like`."""
        return self.module.asarray(value)

    def place(self, array: Any) -> str:
        return "cpu"

    def empty(self, like: Any, shape: Shape, dtype: Any) -> Any:
        return self.module.zeros(shape, dtype)

    def write(self, target: Any, source: Any) -> None:
        target[...] = source

    def reinterpret(self, codes: Any, dtype: Any) -> Any:
        return codes if codes.dtype == dtype else codes.view(dtype)

    def strides(self, codes: Any) -> Shape:
        return tuple(codes.strides)

    def index_array(self, entry: Any, like: Any) -> Any:
        array = self.asarray(entry, like)
        return array.astype(int) if isinstance(entry, Sequence) and not array.size else array

    def first_index(self, rank: int, like: Any) -> Any:
        """Returns an index array that holds a single 0."""
        return self.module.zeros((1,) * rank, int)

    def is_mask(self, array: Any) -> bool:
        return bool(array.dtype == bool)

    def nonzero(self, mask: Any) -> Sequence[Any]:
        return tuple(mask.nonzero())

    def join(self, parts: Sequence[Any], lengths: Sequence[int], rest: Shape, like: Any, depth: int | None) -> Any:
        """Spreads each part over `(length, *rest)`, and concatenates them.

        FP8 codes get like's type, and lie as a product reads them if K is the axis `depth`. Without it they are scales.
        """
        shape = (sum(lengths), *rest)
        target = self.empty(like, shape, self.module.float32) if depth is None else self._padded(like, shape, depth)
        start = 0
        for part, length in zip(parts, lengths, strict=True):
            self.write(target[start : start + length], part)
            start += length
        return target

    def laid_out(self, codes: Any, depth: int) -> Any:
        """Returns new codes as they are if a product would read them in place, and otherwise a copy that it would."""
        strides = list(self.strides(codes))
        if not strides or (strides.pop(depth) == 1 and all(stride % _PITCH_BYTES == 0 for stride in strides)):
            return codes
        return self.join([codes], [codes.shape[0]], tuple(codes.shape[1:]), codes, depth)

    def _padded(self, like: Any, shape: Shape, depth: int) -> Any:
        if depth == -2:
            return swap_last_axes(self._padded(like, (*shape[:-2], shape[-1], shape[-2]), -1))
        pitch = (shape[-1] + _PITCH_BYTES - 1) // _PITCH_BYTES * _PITCH_BYTES
        return self.empty(like, (*shape[:-1], pitch), like.dtype)[..., : shape[-1]]


class _CuPy(Library):
    def asarray(self, value: Any, like: Any) -> Any:
        with like.device:
            return self.module.asarray(value)

    def place(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def empty(self, like: Any, shape: Shape, dtype: Any) -> Any:
        with like.device:
            return self.module.empty(shape, dtype)

    def write(self, target: Any, source: Any) -> None:
        with target.device:
            target[...] = source if isinstance(source, numbers.Real) else self.module.asarray(source)

    def first_index(self, rank: int, like: Any) -> Any:
        with like.device:
            return super().first_index(rank, like)


class _Torch(Library):
    def asarray(self, value: Any, like: Any) -> Any:
        return self.module.as_tensor(value, device=like.device)

    def place(self, array: Any) -> str:
        return str(array.device)

    def empty(self, like: Any, shape: Shape, dtype: Any) -> Any:
        return like.new_empty(shape, dtype=dtype)

    def write(self, target: Any, source: Any) -> None:
        if isinstance(source, int | float):
            target.fill_(source)
        else:
            target.copy_(self.asarray(source, target))

    def strides(self, codes: Any) -> Shape:
        return tuple(codes.stride())

    def join(self, parts: Sequence[Any], lengths: Sequence[int], rest: Shape, like: Any, depth: int | None) -> Any:
        if depth is None or not self.module.compiler.is_compiling():
            return super().join(parts, lengths, rest, like, depth)
        # Inductor cannot write a part of an empty FP8 tensor, and it drops the padding of a view. It fuses these steps.
        joined = self.module.cat([part.view(self.module.uint8) for part in parts]).view(like.dtype)
        strides = self._padded(like, tuple(joined.shape), depth).stride()
        return like.new_empty_strided(joined.shape, strides).copy_(joined)

    def index_array(self, entry: Any, like: Any) -> Any:
        array = self.asarray(entry, like)
        return array.long() if isinstance(entry, list | tuple | range) and not array.numel() else array

    def first_index(self, rank: int, like: Any) -> Any:
        return like.new_zeros((1,) * rank, dtype=self.module.int64)

    def is_mask(self, array: Any) -> bool:
        return array.dtype in (self.module.bool, self.module.uint8)

    def nonzero(self, mask: Any) -> Sequence[Any]:
        return tuple(mask.nonzero(as_tuple=True))


class _Jax(Library):
    """XLA chooses the layouts and checks the devices."""

    def place(self, array: Any) -> str:
        return ""

    def strides(self, codes: Any) -> Shape:
        return ()

    def join(self, parts: Sequence[Any], lengths: Sequence[int], rest: Shape, like: Any, depth: int | None) -> Any:
        spread = [self.module.broadcast_to(part, (length, *rest)) for part, length in zip(parts, lengths, strict=True)]
        joined = self.module.concatenate([part.astype("float32") for part in spread] if depth is None else spread)
        # Scales that were all numbers would otherwise be on the default device.
        is_concrete = not any(is_traced_by_jax(array) for array in (like, joined))
        if is_concrete and not joined.committed and len(like.devices()) == 1 and like.committed:
            return sys.modules["jax"].device_put(joined, like.device)
        return joined


class _Native(Library):
    """A DeviceArray reads its indices on the host."""

    def place(self, array: Any) -> str:
        return str(array.device)

    def empty(self, like: Any, shape: Shape, dtype: Any) -> Any:
        return device_array.empty_beside(like, shape, dtype)

    def write(self, target: Any, source: Any) -> None:
        if not isinstance(source, device_array.DeviceArray) or source.dtype.itemsize != target.dtype.itemsize:
            source = device_array.upload_beside(target, self.module.asarray(source, target.dtype))
        device_array.copy_into(target, source)

    def reinterpret(self, codes: Any, dtype: Any) -> Any:
        return codes  # They are copied as bytes.


def library_of(array: Any) -> Library:
    torch, jax, cupy, numpy = [sys.modules.get(name) for name in ("torch", "jax", "cupy", "numpy")]
    if torch is not None and isinstance(array, torch.Tensor):
        return _Torch(torch)
    if jax is not None and isinstance(array, jax.Array):
        return _Jax(jax.numpy)
    if cupy is not None and isinstance(array, cupy.ndarray):
        return _CuPy(cupy)
    if numpy is not None and isinstance(array, numpy.ndarray):
        return Library(numpy)
    if isinstance(array, device_array.DeviceArray):
        import numpy

        return _Native(numpy)
    raise TypeError(
        f"The Quantized holds a {type(array).__name__}, which fp8mm cannot index. Build it of arrays of NumPy, "
        "PyTorch, CuPy or JAX, or pass it through fp8mm.to_device."
    )


def is_traced_by_jax(array: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(array, jax.core.Tracer)


def is_spread_by_jax(array: Any) -> bool:
    """The array must not be a tracer."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(array, jax.Array) and len(array.devices()) > 1


def swap_last_axes(array: Any) -> Any:
    return array.mT if hasattr(array, "mT") else array.swapaxes(-2, -1)


def is_array_entry(entry: Any) -> bool:
    return not (entry is None or entry is Ellipsis or isinstance(entry, int | slice))


def spell_out(index: Any, array: Any) -> Entries:
    """Returns an entry for each axis of the array: an integer, a slice or an array of integers.

    Each None stays where it is. There is also one Ellipsis that stands for nothing, so that no result is a scalar.
    """
    library, shape = library_of(array), tuple(array.shape)
    given = [_read_entry(entry, library, array) for entry in (index if isinstance(index, tuple) else (index,))]
    ellipses = sum(1 for entry in given if entry is Ellipsis)
    named = sum(_axes_taken(entry, library) for entry in given)
    if ellipses > 1:
        raise IndexError("The index has more than one ellipsis.")
    if named > len(shape):
        raise IndexError(f"The index names {named} axes, but the array has shape {shape}.")
    entries: Entries = []
    axis = 0
    for entry in given if ellipses else [*given, ...]:
        parts = [] if entry is None else [entry]
        if entry is Ellipsis:
            parts = [slice(None)] * (len(shape) - named)
        elif is_array_entry(entry) and library.is_mask(entry):
            if entry.ndim == 0 or tuple(entry.shape) != shape[axis : axis + entry.ndim]:
                raise IndexError(f"The mask has shape {tuple(entry.shape)}, which does not fit axis {axis} of {shape}.")
            parts = list(library.nonzero(entry))
        entries += [(axis + offset, part) for offset, part in enumerate(parts)]
        axis += len(parts)
        if entry is None or entry is Ellipsis:
            entries.append((None, entry))
    return entries


def _read_entry(entry: Any, library: Library, array: Any) -> Any:
    if isinstance(entry, bool | float | str):
        raise IndexError(f"The index holds {entry!r}; it takes integers, slices, None, ..., integer arrays and masks.")
    if not is_array_entry(entry):
        return entry
    return int(entry) if isinstance(entry, numbers.Integral) else library.index_array(entry, array)


def _axes_taken(entry: Any, library: Library) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if is_array_entry(entry) and library.is_mask(entry) else 1
