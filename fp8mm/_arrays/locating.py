"""Works out where in a strided array's memory the elements lie that an index selects, by NumPy's rules."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8mm._arrays.indexing import is_array_entry, spell_out


def locate(array: Any, index: Any) -> tuple[int, list[int], list[int], NDArray[np.int64] | None]:
    """Returns the selection's start in bytes, its shape, its strides in elements, and what index arrays add to those.

    The last counts bytes, and broadcasts to the shape. It is None where the selection is a view.
    """
    entries = spell_out(index, array)
    size = array.dtype.itemsize
    start, shape, strides, picks, picked_at = 0, [], [], [], []
    for position, (axis, entry) in enumerate(entries):
        if axis is None:
            shape += [1] * (entry is None)
            strides += [0] * (entry is None)
        elif isinstance(entry, slice):
            taken = range(array.shape[axis])[entry]
            start += taken.start * array.strides[axis] if taken else 0
            shape.append(len(taken))
            strides.append(array.strides[axis] // size * (taken.step if len(taken) > 1 else 1))
        else:
            picks.append(_within(np.asarray(entry), axis, array.shape[axis]) * array.strides[axis])
            picked_at.append((position, len(shape)))
    if not any(is_array_entry(entry) for _, entry in entries):
        return start + int(sum(picks)), shape, strides, None
    try:
        offsets = np.asarray(sum(picks), np.int64)
    except ValueError:
        raise IndexError(f"Index arrays of shapes {[pick.shape for pick in picks]} do not broadcast.") from None
    # The axes of the index arrays take the place of those that they index, or come first if those are apart.
    at = picked_at[0][1] if picked_at[-1][0] - picked_at[0][0] < len(picks) else 0
    spread = offsets.reshape((1,) * at + offsets.shape + (1,) * (len(shape) - at))
    shape[at:at], strides[at:at] = offsets.shape, [0] * offsets.ndim
    return start, shape, strides, spread


def _within(indices: NDArray[Any], axis: int, extent: int) -> NDArray[np.int64]:
    """Counts negative indices from the end."""
    if indices.dtype.kind not in "iu":
        raise IndexError(f"The index for axis {axis} has dtype {indices.dtype}; it must hold integers or booleans.")
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -extent <= index < extent:
            raise IndexError(f"Index {index} is out of bounds for axis {axis}, which has length {extent}.")
    return indices.astype(np.int64) % max(extent, 1)
