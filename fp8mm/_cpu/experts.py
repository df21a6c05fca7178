"""A mixture of experts: two grouped products over the slots, sorted by expert, and their weighted sum."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from fp8mm._cpu.formats import Array, store
from fp8mm._cpu.gemm import multiply
from fp8mm._cpu.tiling import tiles

# Tokens go through in batches, whose slots hold this many values of the wider kind.
BATCH_VALUES = 1 << 22
# Each batch decodes the weights again, so a batch is larger if its experts would get fewer rows than this.
ROWS_PER_EXPERT = 32


@dataclass(frozen=True)
class _Experts:
    """These are the arguments of the two products, without their inputs and results."""

    first: dict[str, Any]
    second: dict[str, Any]

    def weighted_sum(self, x: Array, ids: Array, weights: Array, dtype: np.dtype[Any]) -> Array:
        """Takes matrices with a row for each token. Each expert's result has the size of `dtype`."""
        experts, width, inner = self.second["b"].shape
        top, flat_ids = ids.shape[1], ids.ravel()
        slots = np.flatnonzero((flat_ids >= 0) & (flat_ids < experts))
        slots = slots[np.argsort(flat_ids[slots], kind="stable")]
        rows = np.full(ids.shape, -1)
        rows.flat[slots] = np.arange(len(slots))
        offsets = np.bincount(flat_ids[slots], minlength=experts).cumsum()

        hidden = np.empty((len(slots), inner), ml_dtypes.bfloat16 if x.itemsize == 2 else np.float32)
        multiply(a=x[slots // max(top, 1)], out=hidden, offsets=offsets, **self.first)
        results = np.empty((len(slots), width), ml_dtypes.bfloat16 if dtype.itemsize == 2 else np.float32)
        multiply(a=hidden, out=results, offsets=offsets, **self.second)

        total = np.zeros(x.shape, np.float32)
        for choice in range(top):
            served = np.flatnonzero(rows[:, choice] >= 0)
            total[served] += results[rows[served, choice]].astype(np.float32) * weights[served, choice, None]
        return total


def moe(
    *,
    a: Array,
    down: Array,
    scale_down: Array,
    down_block_columns: int,
    expert_ids: Array,
    expert_weights: Array,
    residual: Array | None = None,
    out: Array,
    **first: Any,
) -> None:
    """Fills `out`. _base/operands.pxd gives the arrays' shapes. The other arguments are the first product's."""
    second = first | {"b": down, "scale_b": scale_down, "block_columns": down_block_columns}
    layer = _Experts(first, second | {"activation": None, "gated": False})
    (experts, width, inner), top = down.shape, expert_ids.shape[-1]
    slots = max(BATCH_VALUES // max(width, inner), ROWS_PER_EXPERT * experts)
    with np.errstate(all="ignore"):
        for tokens in tiles(a.shape[:-1], max(1, slots // max(top, 1))):
            x = a[tokens].reshape(-1, width)
            ids, weights = (each[tokens].reshape(len(x), top) for each in (expert_ids, expert_weights))
            total = layer.weighted_sum(x, ids, weights.astype(np.float32), out.dtype).reshape(out[tokens].shape)
            if residual is not None:
                total += residual[tokens].astype(np.float32)
            store(total, out[tokens])
