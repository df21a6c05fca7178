"""Matrix products, a tile of the result at a time: float32 sums, then the epilogue."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from fp8mm._base.blocks import SCALE_BLOCK
from fp8mm._cpu import elementwise, selection, tensor_core
from fp8mm._cpu.formats import Array, decode, format_of, store
from fp8mm._cpu.quantization import normalized_tiles, quantize, quantize_static
from fp8mm._cpu.tiling import spans, tiles

# A tile's sums, a partial product and both decoded operands take at most 16 + 16 + 32 + 32 MiB.
TILE_SIDE = 2048
TILE_DEPTH = 4096
# A tile's rows of a hold at most this many codes, since they are copied if they are uneven or still to be quantized.
TILE_CODES = 64 << 20
# With few rows, each decoded element of b is used too seldom to be worth a trip to memory: keep b's piece in cache.
FEW_ROWS = 16
CACHED_ELEMENTS = 1 << 18

_emulating = ContextVar("emulating", default=False)


@contextlib.contextmanager
def emulating_tensor_cores() -> Iterator[None]:
    """Within this, the calling thread's sums are the tensor cores' in every accumulation mode, not only "invariant"."""
    token = _emulating.set(True)
    try:
        yield
    finally:
        _emulating.reset(token)


@dataclass(frozen=True, kw_only=True)
class Product:
    """The operands have the names and the shapes that _base/operands.pxd gives them."""

    a: Array
    b: Array
    scale_a: Array | None = None
    scale_b: Array | None = None
    bias: Array | None = None
    offsets: Array | None = None
    residual: Array | None = None
    out_scale: Array | None = None
    rms_weight: Array | None = None
    out: Array
    indices: Array | None = None
    grouping: str
    shares_codes: bool = False
    block_columns: int
    activation: str | None
    gated: bool
    accumulation: str
    amax_limit: float
    rms_eps: float
    best: int = 0


def multiply(**fields: Any) -> None:
    """Fills `out`. The arguments are the fields of a Product."""
    product = Product(**fields)
    with np.errstate(all="ignore"):
        if product.shares_codes:
            product = _quantized_once(product)
        if product.indices is not None:
            _select(product, product.indices)
        elif product.offsets is None:
            for group in range(len(product.b)):
                _multiply_group(product, group if product.grouping == "batched" else slice(None), group)
        else:
            _multiply_ragged(product, [0, *product.offsets.ravel().tolist()])


def _multiply_ragged(product: Product, bounds: list[int]) -> None:
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if product.grouping == "along_m":
            _multiply_group(product, slice(start, end), group)
        elif product.grouping == "along_k":
            _multiply_group(replace(product, a=product.a[..., start:end], b=product.b[..., start:end]), group, group)
        elif start < end:
            scale_a = None if product.scale_a is None else product.scale_a[group]
            _multiply_group(replace(product, a=product.a[group], scale_a=scale_a), slice(None), group, start, end)
    if product.grouping == "along_m":
        _finish_zeros(product, slice(bounds[-1], None), 0)
    elif product.grouping == "along_n":
        _finish_zeros(product, slice(None), bounds[-1])


def _finish_zeros(product: Product, part: slice, first_column: int) -> None:
    """Writes the results that belong to no group."""
    rest = product.out[part]
    for rows in spans(len(rest), TILE_SIDE):
        for columns in spans(rest.shape[1], TILE_SIDE, first_column):
            _finish(product, np.zeros(rest[rows, columns].shape, np.float32), part, (rows,), columns)


def _quantized_once(product: Product) -> Product:
    """Gives a and b, which are the same floats, the same codes."""
    codes, scale = _quantized(product, product.b, np.inf)
    scale_a = scale.reshape(*product.a.shape[:-1], scale.shape[-1])
    return replace(product, a=codes.reshape(product.a.shape), b=codes, scale_a=scale_a, scale_b=scale.swapaxes(1, 2))


def _select(product: Product, indices: Array) -> None:
    """Its tiles are those of the whole product, so its scores have the same bits."""
    for rows in _row_tiles(product.a):
        codes, scale_a = _codes_of(product, product.a[rows], None if product.scale_a is None else product.scale_a[rows])
        values = np.full((len(codes), product.best), -np.inf, np.float32)
        owners = np.full(values.shape, product.b.shape[1], np.int64)
        for columns in spans(product.b.shape[1], TILE_SIDE):
            selection.keep_best(_scaled_sums(product, codes, scale_a, 0, columns), columns.start, values, owners)
        selection.sort_best(values, owners)
        store(values.reshape(indices[rows].shape), product.out[rows])
        indices[rows] = owners.reshape(indices[rows].shape)


def _multiply_group(product: Product, part: int | slice, group: int, start: int = 0, end: int | None = None) -> None:
    """`part` selects the group's rows from the first axis of a, and `start` and `end` its columns."""
    a, width = product.a[part], product.out.shape[-1]
    for rows in _row_tiles(a):
        codes, scale_a = _codes_of(product, a[rows], None if product.scale_a is None else product.scale_a[part][rows])
        for columns in spans(width if end is None else end, TILE_SIDE, start):
            tile = _scaled_sums(product, codes, scale_a, group, columns)
            if product.activation is not None:
                elementwise.activate(tile.reshape(-1), product.activation)
            if product.gated:
                tile *= _scaled_sums(product, codes, scale_a, group, slice(width + columns.start, width + columns.stop))
            _finish(product, tile, part, rows, columns)
        del codes  # Its memory is returned before the next rows are copied.


def _sums(product: Product, codes: Array, weight: Array) -> Array:
    if product.accumulation == "invariant" or _emulating.get():
        return _tensor_core_sums(codes, weight, promote=product.accumulation != "fast")
    return _blas_sums(codes, weight)


def _scaled_sums(product: Product, codes: Array, scale_a: Array, group: int, columns: slice) -> Array:
    weight, scale_b = _weights_of(product, group, columns)
    if product.block_columns:
        tile = np.zeros((len(codes), len(weight)), np.float32)
        for block, start in enumerate(range(0, codes.shape[-1], SCALE_BLOCK)):
            partial = _sums(product, codes[:, start : start + SCALE_BLOCK], weight[:, start : start + SCALE_BLOCK])
            elementwise.add_scaled(partial, scale_a[:, block], scale_b[block], tile)
    else:
        tile = _sums(product, codes, weight)
        if codes.shape[-1]:
            tile *= scale_b
            tile *= scale_a
    if product.bias is not None:
        tile += product.bias[group, :, columns].astype(np.float32)
    return tile


def _finish(product: Product, tile: Array, part: int | slice, rows: tuple[slice, ...], columns: slice) -> None:
    """Adds the residual to a tile, and writes it in the result's type."""
    target = product.out[part][rows][..., columns]
    tile = tile.reshape(target.shape)
    if product.residual is not None:
        tile += product.residual[part][rows][..., columns].astype(np.float32)
    if target.itemsize == 1:
        quantize_static(tile, target, 1.0 if product.out_scale is None else float(product.out_scale.flat[0]))
    else:
        store(tile, target)


def _quantized(product: Product, rows: Array, amax_limit: float, **norm: Any) -> tuple[Array, Array]:
    """Returns e4m3 codes, and their scales: one in each row, or one for each of its blocks."""
    codes = np.empty(rows.shape, ml_dtypes.float8_e4m3fn)
    scale = np.empty((*rows.shape[:-1], -(-rows.shape[-1] // SCALE_BLOCK) if product.block_columns else 1), np.float32)
    if product.block_columns:
        quantize(rows, codes, scale, amax_limit=amax_limit, block_rows=1, **norm)
    else:
        quantize(rows, codes, scale[..., 0], amax_limit=amax_limit, **norm)
    return codes, scale


def _codes_of(product: Product, a: Array, scale: Array | None) -> tuple[Array, Array]:
    """Returns some rows of a as an FP8 matrix, with float32 scales [M, 1] or [M, J]. Floats are quantized here."""
    rms_weight = None if product.rms_weight is None else product.rms_weight.ravel()
    codes, rows = a, math.prod(a.shape[:-1])
    if scale is None:
        codes, scale = _quantized(product, a, product.amax_limit, rms_weight=rms_weight, rms_eps=product.rms_eps)
    elif a.itemsize > 1:
        codes = np.empty(a.shape, ml_dtypes.float8_e4m3fn)
        for some, values in [((), a)] if rms_weight is None else normalized_tiles(a, rms_weight, product.rms_eps):
            quantize_static(values, codes[some], float(scale.flat[0]))
    return codes.reshape(rows, a.shape[-1]), scale.astype(np.float32).reshape(rows, scale.shape[-1])


def _weights_of(product: Product, group: int, columns: slice) -> tuple[Array, Array]:
    """Returns some columns of b as FP8 rows, with float32 scales [1, N] or [J, N]. Floats are quantized here."""
    weight = product.b[group, columns]
    if product.scale_b is None:
        codes, scale = _quantized(product, weight, np.inf)
        return codes, scale.T
    owners = np.arange(columns.start, columns.stop) // (product.block_columns or 1)
    return weight, product.scale_b[group][:, owners].astype(np.float32, copy=False)


def _row_tiles(a: Array) -> Iterator[tuple[slice, ...]]:
    """These depend on the shape alone, because BLAS may order a sum differently in a tile of another height."""
    return tiles(a.shape[:-1], min(TILE_SIDE, max(1, TILE_CODES // max(1, a.shape[-1]))))


def _tensor_core_sums(a: Array, weight: Array, *, promote: bool) -> Array:
    sums = np.zeros((len(a), len(weight)), np.float32)
    tensor_core.accumulate(
        a.view(np.uint8), format_of(a.dtype), weight.view(np.uint8), format_of(weight.dtype), sums, promote
    )
    return sums


def _blas_sums(a: Array, weight: Array) -> Array:
    """Returns a @ weight.T. BLAS always sees the same layout, so strides cannot change the order of the sum."""
    sums = np.zeros((len(a), len(weight)), np.float32)
    depth = min(max(a.shape[1], 1), TILE_DEPTH)
    width = min(len(weight), CACHED_ELEMENTS // depth if len(a) <= FEW_ROWS else TILE_SIDE)
    a_buffer = np.empty(len(a) * depth, np.float32)
    weight_buffer = np.empty(width * depth, np.float32)
    for inner in spans(a.shape[1], depth):
        a_values = decode(a[:, inner], a_buffer)
        for columns in spans(len(weight), width):
            b_values = decode(weight[columns, inner], weight_buffer).T
            if inner.start == 0:
                np.matmul(a_values, b_values, out=sums[:, columns])
            else:
                sums[:, columns] += a_values @ b_values
    return sums
