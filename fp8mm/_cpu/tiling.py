"""Cuts arrays into pieces, so that temporary memory does not grow with the problem."""

import itertools
from collections.abc import Iterator


def spans(end: int, limit: int, start: int = 0) -> Iterator[slice]:
    """Covers range(start, end) with the fewest slices of at most `limit`, of even lengths."""
    extent = end - start
    count = -(-extent // limit)
    return (slice(start + extent * i // count, start + extent * (i + 1) // count) for i in range(count))


def tiles(shape: tuple[int, ...], limit: int) -> Iterator[tuple[slice, ...]]:
    """Covers `shape` with boxes of at most `limit` elements, as long as they can be in the last axes."""
    if 0 in shape:  # itertools.product would still list every cut of the other axes.
        return iter(())
    cuts: list[Iterator[slice]] = []
    for extent in reversed(shape):
        cuts.insert(0, spans(extent, limit))
        limit = max(1, limit // max(1, extent))
    return itertools.product(*cuts)


def block_runs(extent: int, size: int) -> Iterator[tuple[slice, slice, int]]:
    """Yields the elements, the blocks and the block size of the whole blocks, and then of any partial one."""
    whole, rest = divmod(extent, size)
    if whole:
        yield slice(0, whole * size), slice(0, whole), size
    if rest:
        yield slice(whole * size, extent), slice(whole, whole + 1), rest
