"""A mixture of experts: two grouped products over the slots, sorted by expert, and their weighted sum."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fp8mm._cpu.formats import Array, store
from fp8mm._cpu.gemm import multiply


def moe(
    x: Array,
    gate_up: Array,
    gate_up_scale: Array,
    down: Array,
    down_scale: Array,
    expert_ids: Array,
    expert_weights: Array,
    residual: Array | None,
    out: Array,
    *,
    block_columns: Sequence[int],
    **options: Any,
) -> None:
    """Fills `out`. _base/moe.pxd gives the arrays' shapes. The options are the first product's."""
    experts, width, inner = down.shape
    tokens, top = out.size // width, expert_ids.shape[-1]
    ids = expert_ids.ravel()
    slots = np.flatnonzero((ids >= 0) & (ids < experts))
    slots = slots[np.argsort(ids[slots], kind="stable")]
    rows = np.full((tokens, top), -1)
    rows.flat[slots] = np.arange(len(slots))

    hidden = np.empty((len(slots), inner), np.float32 if x.dtype == np.float64 else x.dtype)
    results = np.empty((len(slots), width), out.dtype)
    options |= {"offsets": np.bincount(ids[slots], minlength=experts).cumsum(), "grouping": "along_m"}
    inputs = x.reshape(tokens, width)[slots // max(top, 1)]
    multiply(a=inputs, b=gate_up, scale_b=gate_up_scale, out=hidden, block_columns=block_columns[0], **options)
    options |= {"activation": None, "gated": False}
    multiply(a=hidden, b=down, scale_b=down_scale, out=results, block_columns=block_columns[1], **options)

    total = np.zeros((tokens, width), np.float32)
    with np.errstate(all="ignore"):
        weights = expert_weights.reshape(tokens, top).astype(np.float32)
        for choice in range(top):
            served = np.flatnonzero(rows[:, choice] >= 0)
            total[served] += results[rows[served, choice]].astype(np.float32) * weights[served, choice, None]
        if residual is not None:
            total += residual.reshape(tokens, width).astype(np.float32)
        store(total.reshape(out.shape), out)
