"""Conversion to and from FP8, in float32 steps that give the GPU's bytes."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fp8mm._base.blocks import SCALE_BLOCK
from fp8mm._cpu import elementwise
from fp8mm._cpu.formats import Array, decode, format_of, store
from fp8mm._cpu.tiling import block_runs, tiles

TILE_ELEMENTS = 1 << 18
LEAST_SCALE = np.finfo(np.float32).smallest_normal  # Its reciprocal is finite.


def add(x: Array, addend: Array, total: Array) -> None:
    with np.errstate(all="ignore"):
        np.add(x, addend, out=total)


def normalized_tiles(x: Array, rms_weight: Array, rms_eps: float) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """Yields the index of a few rows, and their RMSNorm along the last axis, in float32."""
    for rows in tiles(x.shape[:-1], max(1, TILE_ELEMENTS // max(1, x.shape[-1]))):
        with np.errstate(all="ignore"):
            values = x[rows].astype(np.float32, order="C")
            mean = np.square(values).sum(-1, keepdims=True) / np.float32(x.shape[-1])
            values *= np.float32(1) / np.sqrt(mean + np.float32(rms_eps))
            values *= rms_weight.astype(np.float32)
        yield rows, values


def _in_blocks(block: tuple[int, int], scale: Array, *arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Yields views of the scale as [..., R, J], and of each array as [..., R, J, rows of a block, its columns]."""
    *batch, height, width = arrays[0].shape
    for rows, columns in itertools.product(block_runs(height, block[0]), block_runs(width, block[1])):
        grid = scale[..., rows[1], columns[1]]
        shape = (*batch, grid.shape[-2], rows[2], grid.shape[-1], columns[2])
        # Splitting an axis never copies.
        yield grid, *(array[..., rows[0], columns[0]].reshape(shape).swapaxes(-3, -2) for array in arrays)


def quantize(
    x: Array,
    data: Array,
    scale: Array,
    *,
    amax_limit: float,
    block_rows: int = 0,
    rms_weight: Array | None = None,
    rms_eps: float = 0,
) -> None:
    """Fills data and the float32 scale, which is a grid of blocks, or else has the shape of x's leading axes."""
    if rms_weight is not None:
        for rows, values in normalized_tiles(x, rms_weight, rms_eps):
            quantize(values, data[rows], scale[rows] if rows else scale, amax_limit=amax_limit, block_rows=block_rows)
    elif block_rows:
        for grid, blocks, codes in _in_blocks((block_rows, SCALE_BLOCK), scale, x, data):
            _quantize_last_axes(blocks, codes, grid, amax_limit)
    else:
        _quantize_last_axes(x, data, scale, amax_limit)


def _quantize_last_axes(x: Array, data: Array, scale: Array, amax_limit: float) -> None:
    """Each scale covers all the axes of x that follow its own."""
    largest = format_of(data.dtype).largest
    reduced = tuple(range(scale.ndim, x.ndim - 1))
    amax = np.expand_dims(scale, reduced)  # The last line turns the maxima into scales.
    amax[...] = 0
    with np.errstate(all="ignore"):
        for tile in tiles(x.shape, TILE_ELEMENTS):
            found = np.empty(x[tile].shape[:-1], np.float32)
            elementwise.finite_amax(_float32_rows(x[tile]), found.reshape(-1))
            so_far = amax[tile[: scale.ndim]] if scale.ndim else amax
            np.maximum(so_far, found.max(reduced, keepdims=True), out=so_far)
        np.minimum(amax, np.float32(amax_limit), out=amax)
        np.maximum(amax, largest * LEAST_SCALE, out=amax)
        _encode(x, data, largest, amax)
        np.divide(amax, largest, out=amax)


def quantize_static(x: Array, data: Array, input_scale: float) -> None:
    """Fills data with x * (1 / input_scale)."""
    with np.errstate(all="ignore"):
        _encode(x, data, np.float32(1), np.array(input_scale, np.float32))


def dequantize(data: Array, scale: Array, out: Array, blocked_axes: Sequence[int] = ()) -> None:
    """Fills out with data * scale. All three have one shape, except that the scale counts blocks on blocked_axes."""
    data, scale, out = np.atleast_1d(data, scale, out)
    buffer = np.empty(min(data.size, TILE_ELEMENTS), np.float32)
    with np.errstate(all="ignore"):
        for tile in tiles(data.shape, TILE_ELEMENTS):
            values = decode(data[tile], buffer)
            np.multiply(values, _scales_of(tile, scale, blocked_axes), out=values, dtype=np.float32, casting="unsafe")
            store(values, out[tile])


def _scales_of(tile: tuple[slice, ...], scale: Array, blocked_axes: Sequence[int]) -> Array:
    """Returns a scale for each element of the tile."""
    box = list(tile)
    for axis in blocked_axes:
        box[axis] = slice(tile[axis].start // SCALE_BLOCK, (tile[axis].stop - 1) // SCALE_BLOCK + 1)
    scales = scale[tuple(box)]
    for axis in blocked_axes:
        scales = scales.take(np.arange(tile[axis].start, tile[axis].stop) // SCALE_BLOCK - box[axis].start, axis)
    return scales


def _encode(x: Array, data: Array, numerator: np.float32, denominators: Array) -> None:
    """Fills data with x * (numerator / denominators). There is one denominator for each row, or one in all."""
    denominators = np.broadcast_to(denominators, x.shape[:-1])
    for tile in tiles(x.shape, TILE_ELEMENTS):
        values = _float32_rows(x[tile])
        codes = np.empty(values.shape, np.uint8)
        elementwise.encode(values, np.ravel(numerator / denominators[tile[:-1]]), format_of(data.dtype), codes)
        target = data[tile].view(np.uint8)
        target[...] = codes.reshape(target.shape)


def _float32_rows(x: Array) -> Array:
    return np.require(x, np.float32, ["C_CONTIGUOUS", "ALIGNED"]).reshape(-1, x.shape[-1])
