"""quantize, under JAX's transformations."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from fp8mm.jax._call import Arrays, Axes, Call, Splits
from fp8mm.jax._primitive import bind
from fp8mm.jax._tracing import MOST_AXES, trace_quantize

_CHUNK = 16  # Rows that grow by this much stay aligned.


@dataclass(frozen=True)
class Quantization(Call):
    axis: int | None = -1  # This counts from the end.
    block: tuple[int, int] | None = None
    format: str = "e4m3"
    amax_limit: float | None = None
    rms_eps: float = 1e-6

    def run(self, arrays: Arrays) -> list[jax.Array]:
        x, rms_weight = arrays["x"], arrays.get("rms_weight")
        return trace_quantize(x, self.axis, self.block, self.format, self.amax_limit, rms_weight, self.rms_eps)

    def axes(self, arrays: Arrays) -> Axes:
        labels: list[str | None] = [f"x{axis}" for axis in range(arrays["x"].ndim)]
        if "rms_weight" in arrays:
            labels[-1] = None
        scale = [] if self.axis is None else list(labels)
        if self.axis is not None and self.block is None:
            scale[self.axis] = None
        sides = zip(labels[-2:], self.block or (), strict=False)
        return Axes({"x": (*labels,)}, ((*labels,), (*scale,)), {label: side for label, side in sides if label})

    def run_shard(self, arrays: Arrays, splits: Splits) -> list[jax.Array]:
        of_scale = self.axes(arrays).results[1]
        shared = tuple(axis for label, mesh_axes in splits.items() if label not in of_scale for axis in mesh_axes)
        return self.run_jointly(arrays["x"], shared) if shared else self.run(arrays)

    def run_jointly(self, x: Any, mesh_axes: tuple[str, ...]) -> list[jax.Array]:
        """Each shard of the reduced axis is given the maximum of all as further elements, and so finds their scale."""
        values, axis = (x.ravel(), -1) if self.axis is None else (x, self.axis)
        largest = jnp.max(abs(values), axis, keepdims=True, initial=0, where=jnp.isfinite(values))
        extended = jnp.concatenate([values, jax.lax.pmax(largest, mesh_axes).repeat(_CHUNK, axis)], axis)  # type: ignore[no-untyped-call]
        data, scale = self.run({"x": extended})
        return [jax.lax.slice_in_dim(data, 0, values.shape[axis], axis=axis % values.ndim).reshape(x.shape), scale]

    def fold(self, arrays: Arrays, mapped: Collection[str], size: int) -> list[jax.Array] | None:
        x = arrays["x"]
        if "rms_weight" in mapped or x.ndim > MOST_AXES:
            return None
        if self.axis is not None:
            return bind(self, arrays)
        data, scale = bind(replace(self, axis=-1), {"x": jax.lax.collapse(x[:, None], 1)})
        return [data.reshape(x.shape), scale[:, 0]]
