"""Selects from FP8 data and joins it, and keeps each element with its scale."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from fp8mm._arrays.indexing import Entries, is_array_entry, library_of, spell_out
from fp8mm._base.blocks import SCALE_BLOCK

Block: TypeAlias = tuple[int, int] | None


def select(data: Any, scale: Any, block: Block, index: Any) -> tuple[Any, Any, Block]:
    """Returns the data, the scale and the block of the selected elements."""
    entries = spell_out(index, data)
    sides = _sides(data.ndim, block)
    # The scale comes first, since it refuses an index that cuts a block.
    selected_scale = _select_scale(scale, tuple(data.shape), sides, entries)
    selected = data[tuple(entry for _, entry in entries)]
    if any(is_array_entry(entry) for _, entry in entries):
        depth = _depth_axis(data, scale, block) if selected.ndim > 1 else -1
        selected = library_of(data).laid_out(selected, depth)
    block = None if block is None else _selected_block(sides, entries)
    if block == (1, SCALE_BLOCK) and selected.ndim > 1 and selected_scale.shape[-2] != selected.shape[-2]:
        # A batch axis that shared its scales has become the rows, and a grid has a scale for each of those.
        firsts = library_of(scale).index_array([0] * selected.shape[-2], scale)
        selected_scale = selected_scale[..., firsts, :]
    return selected, selected_scale, block


def join(datas: Sequence[Any], scales: Sequence[Any], block: Block) -> tuple[Any, Any]:
    """Concatenates arrays of one kind, whose shapes agree, along the first axis."""
    first, library = datas[0], library_of(datas[0])
    lengths, side = [data.shape[0] for data in datas], _sides(first.ndim, block)[0]
    for position in range(1, len(datas)):
        if side > 1 and lengths[position] and sum(lengths[:position]) % side:
            raise ValueError(
                f"Part {position} would start at {sum(lengths[:position])}, inside a block of {block}. Every part but "
                f"the last needs a length that is a multiple of {side}. Otherwise quantize the joined floats."
            )
    codes = [library.reinterpret(data, first.dtype) for data in datas]
    data = library.join(codes, lengths, tuple(first.shape[1:]), first, _depth_axis(first, scales[0], block))
    shapes = [_spread_shape(scale, first.ndim) for scale in scales]
    if block is None and shapes[0][0] == 1 and all(scale is scales[0] for scale in scales):
        return data, scales[0]
    rest = [1] * (first.ndim - 1)
    for shape in shapes:
        rest = [old if new == 1 else new for old, new in zip(rest, shape[1:], strict=True)]
    scale_lengths = [(length + side - 1) // side for length in lengths]
    return data, library.join([_squeezed(scale, first.ndim) for scale in scales], scale_lengths, (*rest,), first, None)


def _sides(rank: int, block: Block) -> tuple[int, ...]:
    """Returns the length of a block along each axis."""
    return (1,) * rank if block is None else ((1,) * rank + block)[-rank:]


def _squeezed(scale: Any, rank: int) -> Any:
    """A scale with another rank than its data's has one element."""
    own_rank = getattr(scale, "ndim", 0)
    return scale if own_rank in (0, rank) else scale[(0,) * own_rank + (...,)]


def _spread_shape(scale: Any, rank: int) -> tuple[int, ...]:
    return tuple(scale.shape) if getattr(scale, "ndim", 0) == rank > 0 else (1,) * rank


def _depth_axis(data: Any, scale: Any, block: Block) -> int:
    """Returns which of the last two axes a product can sum over. If it could be either, the contiguous one stays so."""
    if data.ndim < 2:
        return -1
    rows, columns = _spread_shape(scale, data.ndim)[-2:]
    shares_rows, shares_columns = (rows == 1, columns == 1) if block is None else (block[0] > 1, block[1] > 1)
    if not shares_rows:
        return -1
    if not shares_columns:
        return -2
    strides = library_of(data).strides(data)
    return -2 if strides and strides[-2] == 1 and strides[-1] != 1 else -1


def _select_scale(scale: Any, shape: tuple[int, ...], sides: tuple[int, ...], entries: Entries) -> Any:
    scale = _squeezed(scale, len(shape))
    if getattr(scale, "ndim", 0) == 0:
        return scale
    library = library_of(scale)
    index = []
    for axis, entry in entries:
        if axis is None:
            index.append(entry)
        elif sides[axis] > 1:
            index.append(_whole_blocks(entry, axis, shape[axis]))
        elif scale.shape[axis] == shape[axis] and (shape[axis] != 1 or max(sides) > 1):
            index.append(library.index_array(entry, scale) if is_array_entry(entry) else entry)
        elif is_array_entry(entry):  # All along this axis the scale is the same, and so it is in the result.
            index.append(library.first_index(entry.ndim, scale))
        else:
            index.append(slice(None) if isinstance(entry, slice) else 0)
    return scale if all(entry is Ellipsis or _is_everything(entry) for entry in index) else scale[tuple(index)]


def _is_everything(entry: Any) -> bool:
    return isinstance(entry, slice) and entry.start is None and entry.stop is None and entry.step is None


def _whole_blocks(entry: Any, axis: int, extent: int) -> slice:
    """Turns a slice of elements into the slice of their blocks."""
    if _is_everything(entry):
        return slice(None)
    if isinstance(entry, slice) and entry.step in (None, 1):
        start, stop = _clamped(entry.start, 0, extent), _clamped(entry.stop, extent, extent)
        if start >= stop:
            return slice(0, 0)
        if start % SCALE_BLOCK == 0 and (stop % SCALE_BLOCK == 0 or stop == extent):
            return slice(start // SCALE_BLOCK, (stop + SCALE_BLOCK - 1) // SCALE_BLOCK)
    raise ValueError(
        f"The index cuts a block: along axis {axis}, {SCALE_BLOCK} elements share a scale. Take a slice from one "
        f"multiple of {SCALE_BLOCK} to another, or to the end. Otherwise index the result of dequantize()."
    )


def _clamped(bound: Any, default: int, extent: int) -> int:
    if bound is None:
        return default
    return int(max(bound + extent, 0) if bound < 0 else min(bound, extent))


def _selected_block(sides: tuple[int, ...], entries: Entries) -> Block:
    """Follows the blocks' axes into the result, where they must still be among the last two."""
    first = [axis is not None and sides[axis] > 1 for axis, _ in entries].index(True)
    trailing = []
    for axis, entry in entries[first:]:
        if is_array_entry(entry):
            if any(isinstance(other, int) or is_array_entry(other) for _, other in entries[:first]):
                raise ValueError("The index selects on both sides of a block's axis. Index in two steps.")
            trailing += [1] * entry.ndim
        elif entry is None or isinstance(entry, slice):
            trailing.append(1 if axis is None else sides[axis])
    if len(trailing) > 2:
        raise ValueError("The index would move a block's axis away from the last two. Dequantize first.")
    return (trailing[0], trailing[1]) if len(trailing) == 2 else (1, SCALE_BLOCK)
