"""grouped_matmul, under JAX's transformations."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from fp8mm.jax._call import Arrays, Labels, Splits
from fp8mm.jax._primitive import bind, with_first_axis
from fp8mm.jax._products import OF_COLUMNS, OF_ROWS, Product, folds
from fp8mm.jax._sharding import start_of_shard
from fp8mm.jax._tracing import MOST_MATRICES


class GroupedProduct(Product):
    """Along K, the scales are [G, M, 1] and [G, 1, N], and the bias has three axes too."""

    def start(self, arrays: Arrays) -> list[jax.Array]:
        if _grouped_axis(arrays) != "k":
            return super().start(arrays)
        groups, rows, columns = len(arrays["offsets"]), len(arrays["a"]), arrays["b"].shape[1]
        lengths = {"scale_a": rows, "scale_b": columns, "bias": columns}
        for role in sorted(lengths.keys() & arrays.keys()):
            array = arrays[role]
            is_shared = array.ndim < 2 or (role == "scale_a" and array.shape == (rows, 1) and rows != 1)
            lines = array.reshape((1, array.size) if is_shared else (len(array), array[:1].size))
            lines = jnp.broadcast_to(lines, (groups, lengths[role]))
            arrays = arrays | {role: lines[:, :, None] if role == "scale_a" else lines[:, None]}
        return bind(self, arrays)

    def blocks(self, arrays: Arrays) -> dict[str, tuple[int, int] | None]:
        return {} if _grouped_axis(arrays) == "k" else super().blocks(arrays)

    def _labels(self, arrays: Arrays, n: str | None, k: str | None) -> dict[str, Labels]:
        if _grouped_axis(arrays) == "k":  # A shard of K would give each group's floats other codes.
            scales: dict[str, Labels] = {"scale_a": (None, "m", None), "scale_b": (None, None, n)}
            return {"a": ("m", None), "b": (None, n), **scales, "bias": (None, None, n), "residual": (None, "m", n)}
        a, b = ((None, *labels)[-arrays[role].ndim :] for role, labels in (("a", ("m", k)), ("b", (k, n))))
        return {"a": a, "b": b, "scale_a": a, "scale_b": b, "bias": (*b[:-2], None, n), "residual": ("m", n)}

    def run_shard(self, arrays: Arrays, splits: Splits) -> list[jax.Array]:
        if (axis := _grouped_axis(arrays)) in splits:
            length = len(arrays["a"]) if axis == "m" else arrays["b"].shape[1]
            arrays = arrays | {"offsets": (arrays["offsets"] - start_of_shard(splits, axis, length)).clip(0, length)}
        return super().run_shard(arrays, splits)

    def fold(self, arrays: Arrays, mapped: Collection[str], size: int) -> list[jax.Array] | None:
        """Sorts the rows of all examples by the matrix that they meet. Those that meet none come last."""
        arrays = with_first_axis(arrays, mapped, dict.fromkeys([*OF_ROWS, "offsets"], size))
        is_along_m = arrays["a"].ndim == 3 and arrays["b"].ndim == 3 + ("b" in mapped)
        rows, groups = arrays["a"].shape[1], arrays["offsets"].shape[1]
        matrices = size * groups if "b" in mapped else groups
        if not (is_along_m and folds(mapped, [*OF_ROWS, "offsets"]) and 0 < matrices <= MOST_MATRICES):
            return None
        ends = jax.lax.cummax(arrays["offsets"].clip(0, rows), axis=1)
        group = jax.vmap(lambda own: jnp.searchsorted(own, jnp.arange(rows), side="right"))(ends)
        if "b" in mapped:
            group = jnp.where(group < groups, group + groups * jnp.arange(size)[:, None], matrices)
            arrays = with_first_axis(arrays, mapped, dict.fromkeys(OF_COLUMNS, size))
            arrays |= {role: _merging_axes(arrays[role], groups) for role in OF_COLUMNS if role in arrays}
        order = group.ravel().argsort(stable=True)
        arrays |= {role: _merging_axes(arrays[role], rows)[order] for role in OF_ROWS if role in arrays}
        arrays["offsets"] = jnp.searchsorted(group.ravel()[order], jnp.arange(matrices), side="right")
        (result,) = bind(self, arrays)
        return [result[order.argsort()].reshape(size, rows, result.shape[1])]


def _grouped_axis(arrays: Arrays) -> str:
    return "m" if arrays["b"].ndim == 3 else "n" if arrays["a"].ndim == 3 else "k"


def _merging_axes(array: Any, length: int) -> Any:
    """Spreads the second axis to that length, and merges it with the first."""
    return jax.lax.collapse(jnp.broadcast_to(array, (len(array), length, *array.shape[2:])), 0, 2)
