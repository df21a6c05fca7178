"""The same values in other places in memory."""

import numpy as np

GUARD_BYTE = 0x7F  # NaN in both FP8 types, and huge or NaN in the wider ones: reading it spoils the result


def guarded(shape, dtype):
    return np.full((*shape, np.dtype(dtype).itemsize), GUARD_BYTE, np.uint8).view(dtype)[..., 0]


def filled(view, values):
    view[...] = values
    return view


def row_major(x):
    return np.ascontiguousarray(x)


def column_major(x):
    return np.asfortranarray(x)


def aligned_slice(x):
    """Columns of a wider array whose base and pitch are aligned."""
    width = x.shape[-1]
    return filled(guarded((*x.shape[:-1], (width + 63) // 16 * 16), x.dtype)[..., 16 : 16 + width], x)


def aligned_slice_transposed(x):
    return aligned_slice(x.T).T


def interior(x):
    """Guarded on every side, with no alignment to speak of."""
    return filled(guarded([size + 3 for size in x.shape], x.dtype)[tuple(slice(1, 1 + size) for size in x.shape)], x)


def off_by_one(x):
    return filled(guarded((x.size + 2,), x.dtype)[1:-1].reshape(x.shape), x)


def stepped(x):
    return filled(guarded([2 * size for size in x.shape], x.dtype)[(slice(None, None, 2),) * x.ndim], x)


def backwards(x):
    return np.flip(np.flip(x).copy())


LAYOUTS = [row_major, column_major, aligned_slice, aligned_slice_transposed, interior, off_by_one, stepped, backwards]
