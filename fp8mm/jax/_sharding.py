"""Runs a call on each device's shards, so that XLA does not gather its arrays."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from fp8mm.jax._call import Arrays, Axes, Call, Labels, Splits


def run_sharded(call: Call, arrays: Arrays, may_call_back: bool) -> list[jax.Array]:
    """XLA splits a custom call only by calling back into Python while it compiles."""
    mesh, axes = mesh_of(arrays), call.axes(arrays)
    whole = {name: (None,) * array.ndim for name, array in arrays.items() if name not in axes.operands}
    axes = axes._replace(operands={**axes.operands, **whole})
    run = _partitioned(call, axes, arrays) if may_call_back and not mesh.manual_axes else call.run
    if not mesh.explicit_axes:
        return run(arrays)
    # Where shardings are part of the types, the results' must be stated.
    splits = _find_splits(axes, mesh, {name: jax.typeof(array) for name, array in arrays.items()}, ())
    shardings = [NamedSharding(mesh, _spec(each, splits)) for each in axes.results]
    results: list[jax.Array] = with_result_shardings(run, shardings)(arrays)
    return results


def mesh_of(tree: Any) -> Any:
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree)]
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def with_result_shardings(function: Callable[..., Any], shardings: Any) -> Callable[..., Any]:
    """Leaves it to XLA to shard all that the function computes on the way, even on a mesh of explicit axes."""
    axes = next((each.mesh.explicit_axes for each in jax.tree.leaves(shardings) if not each.mesh.empty), ())
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings) if axes else function


def start_of_shard(splits: Splits, label: str, length: int) -> Any:
    """Returns the index at which this device's shard starts, given the length of a shard."""
    return jax.lax.axis_index(splits[label]) * length if label in splits else 0


def on_first_shard(arrays: Arrays, names: Iterable[str], mesh_axes: tuple[str, ...]) -> Arrays:
    """The other shards get zeros for these arrays, so that a sum over the shards holds them once."""
    is_first = jax.lax.axis_index(mesh_axes) == 0
    return arrays | {name: jnp.where(is_first, arrays[name], 0) for name in names if name in arrays}


def _lengths(axes: Axes, arrays: Arrays) -> dict[str, int]:
    """A label's other axes broadcast, or count its blocks."""
    lengths: dict[str, int] = {}
    for name, labels in axes.operands.items():
        for label, length in zip(labels, arrays[name].shape, strict=True):
            if label is not None:
                lengths[label] = max(lengths.get(label, 0), length)
    return lengths


def _find_splits(axes: Axes, mesh: Any, operands: Arrays, results: Iterable[Any]) -> Splits:
    """Each of the mesh's axes goes to the first label that it splits, and XLA gathers whatever else it splits."""
    lengths = _lengths(axes, operands)
    sharded = [(labels, operands[name]) for name, labels in axes.operands.items()]
    splits: dict[str, tuple[str, ...]] = {}
    for labels, array in [*sharded, *zip(axes.results, results, strict=False)]:
        for label, entry in zip(labels, getattr(array.sharding, "spec", ()), strict=False):
            taken = {axis for mesh_axes in splits.values() for axis in mesh_axes}
            wanted = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
            free = tuple(axis for axis in wanted if axis not in taken)
            if label is None or label in splits or not free:
                continue
            count = math.prod(mesh.shape[axis] for axis in free)
            if count > 1 and lengths[label] % (count * axes.multiples.get(label, 1)) == 0:
                splits[label] = free
    return splits


def _spec(labels: Labels, splits: Splits, shape: tuple[int, ...] | None = None) -> PartitionSpec:
    lengths = shape or (None,) * len(labels)
    entries = [None if length == 1 else splits.get(label or "") for label, length in zip(labels, lengths, strict=True)]
    return PartitionSpec(*entries)  # type: ignore[no-untyped-call]


def _partitioned(call: Call, axes: Axes, arrays: Arrays) -> Callable[[Arrays], list[jax.Array]]:
    # JAX holds on to the functions below, so they must not hold the tracers.
    shapes = {name: jax.typeof(array) for name, array in sorted(arrays.items())}

    def partition(mesh: Any, operands: tuple[Arrays], results: Any) -> tuple[Any, ...]:
        splits = _find_splits(axes, mesh, operands[0], results)
        inputs = {
            name: NamedSharding(mesh, _spec(labels, splits, shapes[name].shape))
            for name, labels in axes.operands.items()
        }
        outputs = [NamedSharding(mesh, _spec(labels, splits)) for labels in axes.results]

        def run_shard(shards: Arrays) -> list[jax.Array]:
            # The mesh that is set while XLA compiles would have JAX annotate arrays that are already split.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return call.run_shard(shards, splits)

        return mesh, run_shard, outputs, (inputs,)

    run: Any = custom_partitioning(lambda arrays: call.run(arrays))  # type: ignore[no-untyped-call]
    run.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, operands, _: partition(mesh, operands, ())[2],
        sharding_rule=lambda _mesh, _operands, results: _rule(axes, shapes, [each.shape for each in results]),
    )
    return run  # type: ignore[no-any-return]


def _rule(axes: Axes, operands: Arrays, result_shapes: list[list[int]]) -> SdyShardingRule:
    """Tells Shardy along which axes a sharding carries over from one array to the others."""
    lengths = _lengths(axes, operands)
    labelled = [(axes.operands[name], array.shape) for name, array in operands.items()]
    labelled += zip(axes.results, result_shapes, strict=True)
    # Where a scale counts whole blocks, a label stands for the blocks, and a further factor for what is within each.
    found = {pair for labels, shape in labelled for pair in zip(labels, shape, strict=True)}
    sides = {
        label: side
        for label, side in axes.multiples.items()
        if 1 < side < lengths.get(label, 0) and (label, lengths[label] / side) in found
    }
    counts = {label: length // sides.get(label, 1) for label, length in lengths.items()}
    whole, summed = [], []  # Shardy wants these in the order in which they first appear.

    def factor(label: str | None, length: int, own_name: str) -> Any:
        if label is None:
            whole.append(own_name)
            return own_name
        if not any(label in labels for labels in axes.results) and length in (lengths[label], counts[label]):
            summed.append(label)
        if length == counts[label]:
            return label
        if length == lengths[label]:
            whole.append(f"within_{label}")
            return CompoundFactor(label, f"within_{label}")  # type: ignore[no-untyped-call]
        return own_name

    mappings = [
        ArrayMapping(*(factor(labels[axis], length, f"own_{index}_{axis}") for axis, length in enumerate(shape)))  # type: ignore[no-untyped-call]
        for index, (labels, shape) in enumerate(labelled)
    ]
    sizes: dict[str, Any] = {f"within_{label}": side for label, side in sides.items()}
    return SdyShardingRule(
        tuple(mappings[: len(operands)]),
        tuple(mappings[len(operands) :]),
        reduction_factors=tuple(dict.fromkeys(summed)),
        need_replication_factors=tuple(dict.fromkeys(whole)),
        **sizes,
    )
