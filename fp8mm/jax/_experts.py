"""moe, under JAX's transformations."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fp8mm._gradients.operands import packed
from fp8mm.jax._call import Arrays, Axes, Call, Labels, Splits
from fp8mm.jax._primitive import bind, with_first_axis
from fp8mm.jax._sharding import on_first_shard, start_of_shard
from fp8mm.jax._tracing import MOST_AXES, read_moe, trace_moe

_OF_TOKENS = "x", "expert_ids", "expert_weights", "residual"


@dataclass(frozen=True)
class Experts(Call):
    """The weights' scales have three axes."""

    gate_up_block: tuple[int, int] | None
    down_block: tuple[int, int] | None
    activation: str | None
    out_dtype: Any
    accumulation: str
    fp8_backward: bool

    def run(self, arrays: Arrays) -> list[jax.Array]:
        gate_up = packed(arrays["gate_up"], arrays["gate_up_scale"], self.gate_up_block)
        down = packed(arrays["down"], arrays["down_scale"], self.down_block)
        x, ids, weights, residual = map(arrays.get, _OF_TOKENS)
        return trace_moe((x, gate_up, down, ids, weights, residual), self.activation, self.out_dtype, self.accumulation)

    def axes(self, arrays: Arrays) -> Axes:
        tokens = (*(f"token{axis}" for axis in range(arrays["x"].ndim - 1)), None)
        # A sum over devices would change the order of a token's slots.
        weights = (None if self.accumulation == "invariant" else "expert", None, None)
        labels: dict[str, Labels] = {name: tokens for name in _OF_TOKENS if name in arrays}
        return Axes(labels | {name: weights for name in arrays if name not in labels}, (tokens,))

    def run_shard(self, arrays: Arrays, splits: Splits) -> list[jax.Array]:
        if "expert" not in splits:
            return self.run(arrays)
        # The ids of other devices' experts fall outside this one's, and such slots add nothing.
        ids = arrays["expert_ids"] - start_of_shard(splits, "expert", len(arrays["down"]))
        arrays = on_first_shard(arrays | {"expert_ids": ids}, ["residual"], splits["expert"])
        (part,) = replace(self, out_dtype=np.dtype("float32")).run(arrays)
        return [jax.lax.psum(part, splits["expert"]).astype(self.out_dtype)]  # type: ignore[no-untyped-call]

    def fold(self, arrays: Arrays, mapped: Collection[str], size: int) -> list[jax.Array] | None:
        tokens = with_first_axis(arrays, mapped, dict.fromkeys(_OF_TOKENS, size))
        return bind(self, tokens) if set(mapped) <= set(_OF_TOKENS) and tokens["x"].ndim <= MOST_AXES else None


def run_fused(
    operands: tuple[object, ...], activation: str | None, out_dtype: object, accumulation: str, fp8_backward: bool
) -> jax.Array:
    """Checks moe's arguments, and runs it as one call. The operands are in the order of `trace_moe`."""
    arrays, block_columns, dtype = read_moe(operands, activation, out_dtype, accumulation)
    for name in "gate_up_scale", "down_scale":
        arrays[name] = arrays[name].reshape((*arrays[name].shape, 1, 1, 1)[:3])
    gate_up_block, down_block = ((columns, 128) if columns else None for columns in block_columns)
    return bind(Experts(gate_up_block, down_block, activation, dtype, accumulation, bool(fp8_backward)), arrays)[0]
