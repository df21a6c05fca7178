"""What checkpoints call a weight's scales, how they encode them, and which elements each one covers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from fp8mm.torch._ops.operators import WEIGHT_BLOCKS

# These are the rows and columns that share a scale. A side that is None spans the matrix.
Block: TypeAlias = tuple[int | None, int | None]
ROWS: Block = 1, None
WHOLE: Block = None, None

AMAX_LIMIT_KEY = "input_scale_ub"  # This is its name in fbgemm_fp8 checkpoints.
INPUT_KEYS = "input_scale", AMAX_LIMIT_KEY
# vLLM refuses a tensor that it has no place for, unless the name ends like this. So the saved ones of fp8mm's own do.
PASSED_OVER = ".fp8mm.rotary_emb.inv_freq"


class CheckpointError(ValueError):
    """The message starts with a key."""


def companion_keys(weight: str) -> dict[str, list[str]]:
    """Returns the keys that the tensors beside a weight may have, by the name that a layer has for each."""
    stem = weight.removesuffix("weight") if weight.rpartition(".")[2] == "weight" else f"{weight}_"
    # DeepSeek and Qwen write "scale_inv", although the scale is a multiplier.
    scales = f"{weight}_scale", f"{weight}_scale_inv", f"{stem}weight_scale", f"{stem}scale"
    return {
        "scale": list(dict.fromkeys(scales)),
        "input_scale": [f"{stem}input_scale", f"{stem}activation_scale"],
        AMAX_LIMIT_KEY: [stem + AMAX_LIMIT_KEY],
        "zero_point": [f"{weight}_zero_point", f"{stem}input_zero_point"],
    }


def one_key(keys: Sequence[str]) -> str | None:
    if len(keys) > 1:
        raise CheckpointError(f"{' and '.join(keys)} are two names for one scale. Leave out one of them.")
    return keys[0] if keys else None


def _decode(key: str, scale: Tensor, has_blocks: bool) -> Tensor:
    """Returns a weight's scale as float32. Those of blocks may be powers of two, stored as their biased exponents."""
    if scale.dtype == torch.uint8 and has_blocks:
        scale = scale.view(torch.float8_e8m0fnu)
    if not scale.is_floating_point():
        raise CheckpointError(f"{key} has dtype {scale.dtype}; it must be floating, or uint8 for blocks' exponents.")
    scale = scale.detach().float()
    has_values = type(scale).__torch_dispatch__ is Tensor.__torch_dispatch__ and not scale.is_meta
    if has_values and not scale.isfinite().all():
        raise CheckpointError(f"{key} is not finite.")
    return scale


def check_input_scale(key: str, scale: Tensor) -> None:
    """A limit on the input's magnitude has the same range as its scale, but may be infinite."""
    if not scale.is_meta:
        value = scale.detach().to("cpu", torch.float32)
        if not (value > 0 and value.reciprocal().isfinite() and (value.isfinite() or key.endswith(AMAX_LIMIT_KEY))):
            raise CheckpointError(f"{key} is {value.item()}; it must be positive, and its reciprocal must be finite.")


def check_zero_point(key: str, zero_point: Tensor) -> None:
    if not zero_point.is_meta and zero_point.float().any():
        raise CheckpointError(f"{key} is not zero, but FP8 here is symmetric. Load the unquantized weights.")


@dataclass(frozen=True)
class Grid:
    """The float32 scales of a stack of matrices of this `shape`: one for each `block` of each matrix."""

    values: Tensor
    block: Block
    shape: tuple[int, ...]

    @property
    def transposed(self) -> "Grid":
        return Grid(self.values.mT, (self.block[1], self.block[0]), (*self.shape[:-2], self.shape[-1], self.shape[-2]))

    def by(self, block: Block) -> "Grid":
        """Gives each such block the scale of its first element, which changes nothing if the grid `fits` it."""
        values = self.values
        for axis in -2, -1:
            if block[axis] != self.block[axis]:
                span = self.shape[axis] or 1
                starts = torch.arange(0, self.shape[axis], block[axis] or span, device=values.device)
                values = values.index_select(axis, starts // (self.block[axis] or span))
        return Grid(values, block, self.shape)

    def fits(self, block: Block) -> bool:
        common = common_block([block, self.block])
        return common == block or torch.equal(self.by(block).by(common).values, self.by(common).values)

    def combine(self, operation: Callable[[Tensor, Tensor], Tensor], weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Applies an operation to each element and its scale. Only one matrix at a time is held in float32."""
        result = weight.new_empty(self.shape, dtype=dtype)
        stacks = (each[None].flatten(0, -3) for each in (result, weight, self.values.to(weight.device)))
        for out, matrix, values in zip(*stacks, strict=True):
            out.copy_(operation(matrix.float(), Grid(values, self.block, matrix.shape).by((1, 1)).values))
        return result


def common_block(blocks: Iterable[Block]) -> Block:
    """Returns the largest block that lies wholly inside a block of each of these kinds."""
    rows, columns = (math.gcd(*filter(None, sides)) or None for sides in zip(*blocks, strict=True))
    return rows, columns


def exact_block(grids: Sequence[Grid]) -> Block | None:
    """Returns a block that the kernels take, and by which all of these grids stay as they are."""
    by_rows = [ROWS] if all(grid.block[1] is None for grid in grids) else []
    blocks = [*by_rows, *WEIGHT_BLOCKS]
    return next((block for block in blocks if all(grid.fits(block) for grid in grids)), None)


def read_grid(key: str, scale: Tensor, shape: Sequence[int], blocks: Sequence[Block], advice: str) -> Grid:
    """Reads a stored scale by the first of these blocks that gives its shape, so one that was cut short is refused."""
    stored, expected = tuple(scale.shape), []
    for block in blocks:
        sides = (-(-size // (side or size or 1)) for size, side in zip(shape[-2:], block, strict=True))
        expected.append(counts := (*shape[:-2], *sides))
        # Axes of length 1 come and go, but one scale for each row is never taken for a grid of blocks.
        is_rows = all(block) and stored == tuple(shape[:-1])
        if stored == counts or (len(stored) != len(counts) and not is_rows and _squeezed(stored) == _squeezed(counts)):
            return Grid(_decode(key, scale, all(block)).reshape(counts), block, tuple(shape))
    choices = " or ".join(map(str, dict.fromkeys(expected)))
    raise CheckpointError(f"{key} has shape {stored}; it must be {choices}, {advice}")


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
