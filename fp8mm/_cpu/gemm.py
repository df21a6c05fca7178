"""Matrix products, a tile of the result at a time: float32 sums, then the epilogue."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import ml_dtypes
import numpy as np

from fp8mm._cpu import elementwise, tensor_core
from fp8mm._cpu.formats import Array, decode, format_of, store
from fp8mm._cpu.quantization import quantize, quantize_static
from fp8mm._cpu.tiling import spans, tiles

# A tile's sums, a partial product and both decoded operands take at most 16 + 16 + 32 + 32 MiB.
TILE_SIDE = 2048
TILE_DEPTH = 4096
# The most FP8 codes in a tile's rows of a, which are copied if they are unevenly spaced or still to be quantized.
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


def matmul(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None,
    out: Array,
    *,
    activation: str | None,
    accumulation: str,
) -> None:
    """Fill out[..., N] from a[..., K], b[K, N], scale_a[...], scale_b[N] and bias[N]."""
    with np.errstate(all="ignore"):
        for rows in _row_tiles(a):
            row_scales = scale_a[rows].astype(np.float32).reshape(-1, 1)
            codes = a[rows].reshape(len(row_scales), a.shape[-1])
            for columns in spans(out.shape[-1], TILE_SIDE):
                if accumulation == "invariant" or _emulating.get():
                    tile = _tensor_core_sums(codes, b.T[columns], promote=accumulation != "fast")
                else:
                    tile = _blas_sums(codes, b.T[columns])
                if a.shape[-1]:
                    tile *= scale_b[columns].astype(np.float32)
                    tile *= row_scales
                if bias is not None:
                    tile += bias[columns].astype(np.float32)
                if activation is not None:
                    elementwise.activate(tile.reshape(-1), activation)
                target = out[rows][..., columns]
                store(tile.reshape(target.shape), target)
            del codes  # before the next rows are copied


def linear(
    x: Array,
    b: Array,
    input_scale: Array | None,
    scale_b: Array,
    bias: Array | None,
    out: Array,
    *,
    amax_limit: float,
    activation: str | None,
    accumulation: str,
) -> None:
    """`matmul` after quantizing x, by the 0-d input_scale or else row by row."""
    for rows in _row_tiles(x):
        a = np.empty(x[rows].shape, ml_dtypes.float8_e4m3fn)
        scale_a = np.empty(a.shape[:-1], np.float32)
        if input_scale is None:
            quantize(x[rows], a, scale_a, amax_limit=amax_limit)
        else:
            quantize_static(x[rows], a, float(input_scale))
            scale_a[...] = input_scale
        matmul(a, b, scale_a, scale_b, bias, out[rows], activation=activation, accumulation=accumulation)


def grouped_matmul(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None,
    offsets: Array,
    out: Array,
    *,
    activation: str | None,
    accumulation: str,
) -> None:
    """Multiply the rows that end at offsets[g] by b[g], with scale_b[g] and bias[g]. The rest of out is zero."""
    start = 0
    for group, end in enumerate(offsets.tolist()):
        matmul(
            a[start:end],
            b[group],
            scale_a[start:end],
            scale_b[group],
            None if bias is None else bias[group],
            out[start:end],
            activation=activation,
            accumulation=accumulation,
        )
        start = end
    out[start:] = 0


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
    """a @ weight.T. BLAS always sees the same layout, so the operands' strides cannot change the order of the sum."""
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
