"""FP8 data and its scale, as one value."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, Generic, NoReturn, SupportsIndex, TypeVar, final

import fp8mm
from fp8mm._arrays.device_array import DeviceArray
from fp8mm._arrays.indexing import is_spread_by_jax, is_traced_by_jax, library_of, swap_last_axes
from fp8mm._ops.indexing import Block, join, select
from fp8mm._ops.scale_checks import check_pair

_Array = TypeVar("_Array")
_LAST_PROTOCOL_OF_TORCH_LOAD = 3

KINDS = frozenset(itertools.product(["e4m3", "e5m2"], [None, (1, 128), (128, 1), (128, 128)]))


@final
class Quantized(Generic[_Array]):
    """The array `data * scale`. It selects as an array does, and `@` and every product take it as an operand.

    data: FP8 values, or their codes as uint8.
    scale: a scalar, or an array of data's rank that broadcasts to it.
    format: "e4m3" or "e5m2". Only uint8 data needs it.
    block: (1, 128), (128, 1) or (128, 128), if the scale has one value for each such block of the last two axes.

    Iterating gives the data and then the scale, so that `data, scale = w` unpacks it.
    """

    # It is no tuple, because torch.compile would not see a tuple's own length and indexing.
    __slots__ = ("_block", "_data", "_format", "_scale")
    __module__ = "fp8mm"  # Pickles store this name.
    __array_ufunc__ = None  # NumPy and CuPy then leave `array @ quantized` to this class.
    __contains__ = __reversed__ = None

    _data: _Array
    _scale: Any
    _format: str
    _block: Block

    def __init__(
        self, data: _Array, scale: _Array | float, format: str | None = None, block: Sequence[int] | None = None
    ) -> None:
        self._data, self._scale = data, scale
        self._format, self._block = _check(data, scale, format, block)

    @property
    def data(self) -> _Array:
        return self._data

    @property
    def scale(self) -> _Array:
        scale: _Array = self._scale
        return scale

    @property
    def format(self) -> str:
        return self._format

    @property
    def block(self) -> Block:
        return self._block

    @property
    def shape(self) -> tuple[int, ...]:
        data: Any = self._data
        return tuple(data.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements of the data and of the scale take up."""
        return sum(_count_bytes(array) for array in self if hasattr(array, "shape"))

    @property
    def T(self) -> "Quantized[_Array]":
        """A view with the axes reversed."""
        if self._block is not None and self.ndim > 2:
            raise ValueError(f"The Quantized has shape {self.shape}, and T would move its blocks' axes away. Use mT.")
        return self if self.ndim < 2 else self._transposed(lambda array: array.T)

    @property
    def mT(self) -> "Quantized[_Array]":
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"The Quantized has shape {self.shape}; mT needs at least two dimensions.")
        return self._transposed(swap_last_axes)

    def _transposed(self, transpose: Callable[[Any], Any]) -> "Quantized[_Array]":
        scale = self._scale if getattr(self._scale, "ndim", 0) < 2 else transpose(self._scale)
        return pack(transpose(self._data), scale, self._format, self._block and (self._block[1], self._block[0]))

    def dequantize(self, **options: Any) -> _Array:
        """Returns `data * scale`. It takes the keywords of `fp8mm.dequantize`."""
        result: _Array = _functions_for(self).dequantize(self, **options)
        return result

    def __len__(self) -> int:
        if not getattr(self._data, "shape", ()):  # A tree's leaves may be anything, and tuple(w) asks for the length.
            raise TypeError("The Quantized has no axes, and so no length. For a plain array, call its dequantize().")
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Quantized[_Array]":
        data, scale, block = select(self._data, self._scale, self._block, index)
        return pack(data, scale, self._format, block)

    def __iter__(self) -> Iterator[_Array]:
        return iter((self._data, self._scale))

    def __bool__(self) -> bool:
        return True

    # There is no __torch_function__, to which torch.compile would pass the operands of `w @ x` in the wrong order.
    def __matmul__(self, other: Any) -> _Array:
        result: _Array = _functions_for(self, other).matmul(self, other)
        return result

    def __rmatmul__(self, other: Any) -> Any:
        return _functions_for(other, self).matmul(other, self)

    def _refuse(self, *_others: object, **_options: object) -> NoReturn:
        raise TypeError("A Quantized takes part in no arithmetic but @, and is no plain array. Call its dequantize().")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __neg__ = __abs__ = __pow__ = __array__ = _refuse

    def __repr__(self) -> str:
        return f"Quantized(data={self._data!r}, scale={self._scale!r}, format={self._format!r}, block={self._block})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        data: Any = self._data
        torch = sys.modules.get("torch")
        is_torch_fp8 = torch is not None and isinstance(data, torch.Tensor) and data.is_floating_point()
        if torch is not None and is_torch_fp8 and int(protocol) > _LAST_PROTOCOL_OF_TORCH_LOAD:
            # Plain pickle cannot load PyTorch's FP8 tensors, but it can load their bytes.
            return _with_dtype, (pack(data.view(torch.uint8), self._scale, self._format, self._block), data.dtype)
        return Quantized, (data, self._scale, self._format, self._block)


def _check(data: Any, scale: Any, format: str | None, block: Sequence[int] | None) -> tuple[str, Block]:
    return check_pair(data, scale, format, block)


# This is what torch.compiler.assume_constant_result sets, which would take seconds to import.
vars(_check)["_dynamo_marked_constant"] = True


def _with_dtype(pair: Quantized[Any], dtype: object) -> Quantized[Any]:
    """Pickles store this function's name and module."""
    return pack(pair.data.view(dtype), pair.scale, pair.format, pair.block)


def pack(data: Any, scale: Any, format: str, block: Block) -> Quantized[Any]:
    """Makes a Quantized of arrays that are known to fit, or of a tree's leaves, which may be anything."""
    pair: Quantized[Any] = object.__new__(Quantized)
    pair._data = data
    pair._scale = scale
    pair._format = format
    pair._block = block
    return pair


def concatenate(parts: Iterable[Quantized[_Array]]) -> Quantized[_Array]:
    """Joins several Quantized along the first axis, into new memory that a product reads in place.

    They must agree in format, block, device, kind of array and all other axes. Host arrays may join DeviceArrays.
    """
    if isinstance(parts, Quantized):
        raise TypeError("parts is one Quantized; it must be a list of them.")
    given: list[Any] = list(parts)
    if not given:
        raise ValueError("parts is empty; it must hold at least one Quantized.")
    for position, part in enumerate(given):
        if not isinstance(part, Quantized):
            raise TypeError(f"Part {position} is a {type(part).__name__}; it must be a Quantized. Quantize it first.")
    if resident := [part.data.device for part in given if isinstance(part.data, DeviceArray)]:
        given = [part if isinstance(part.data, DeviceArray) else fp8mm.to_device(part, resident[0]) for part in given]
    first = given[0]
    for position, part in enumerate(given):
        _check_joinable(part, position, first)
    data, scale = join([part.data for part in given], [part.scale for part in given], first.block)
    return pack(data, scale, first.format, first.block)


def _check_joinable(part: Quantized[Any], position: int, first: Quantized[Any]) -> None:
    if part.ndim == 0:
        raise ValueError(f"Part {position} has no axes, so it cannot be joined. Index it with [None].")
    if part.ndim != first.ndim or part.shape[1:] != first.shape[1:]:
        raise ValueError(
            f"Part {position} has shape {part.shape} and part 0 has {first.shape}; only the first axis may differ."
        )
    if (part.format, part.block) != (first.format, first.block):
        raise ValueError(
            f"Part {position} is {part.format} with block={part.block}, and part 0 is {first.format} with "
            f"block={first.block}. Quantize them alike."
        )
    library, first_library = library_of(part.data), library_of(first.data)
    if type(library) is not type(first_library):
        raise TypeError(
            f"Part {position} holds arrays of {library.module.__name__}, and part 0 those of "
            f"{first_library.module.__name__}. Convert one of them."
        )
    if library.place(part.data) != library.place(first.data):
        raise ValueError(
            f"Part {position} is on {library.place(part.data)} and part 0 is on {library.place(first.data)}; all "
            "arrays must be on one device. Move one of them."
        )


def _count_bytes(array: Any) -> int:
    size: int = array.dtype.itemsize
    for extent in array.shape:
        size *= extent
    return size


def _functions_for(*operands: Any) -> ModuleType:
    """Only their framework's binding takes arrays that are being traced, or that lie on several devices."""
    arrays = [array for operand in operands for array in (operand if isinstance(operand, Quantized) else (operand,))]
    torch = sys.modules.get("torch")
    if torch is not None and any(isinstance(array, torch.Tensor) for array in arrays) and torch.compiler.is_compiling():
        from fp8mm import torch as for_torch

        return for_torch
    if any(is_traced_by_jax(array) or is_spread_by_jax(array) for array in arrays):
        from fp8mm import jax as for_jax

        return for_jax
    return fp8mm
