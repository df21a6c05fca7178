"""The JAX primitive that stands for every call, and its rule for vmap.

jax.custom_vmap has no gradient, and with jax.custom_vjp around it, the gradient of a mapped layer would hold a copy
of the weight for each example. A primitive lets vmap fold the call before it is differentiated.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from fp8mm.jax._call import Arrays, Call
from fp8mm.jax._sharding import mesh_of, run_sharded, with_result_shardings

CALL = Primitive("fp8mm")
CALL.multiple_results = True


def bind(call: Call, arrays: Arrays) -> list[jax.Array]:
    names = tuple(sorted(arrays))
    values = _varying_alike([arrays[name] for name in names])
    # The jaxpr gives the results' types, and shows JAX that lowering needs to know the devices.
    jaxpr = _run.trace(call, names, True, *values).jaxpr
    return list(CALL.bind(*values, call=call, names=names, jaxpr=jaxpr))  # type: ignore[no-untyped-call]


def _varying_alike(arrays: list[Any]) -> list[Any]:
    """Under shard_map, what varies between devices is part of a type. The casts' gradients are sums over devices."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own, key=str)) for own in varying]
    return [
        jax.lax.pcast(array, axes, to="varying") if axes else array for array, axes in zip(arrays, missing, strict=True)
    ]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(call: Call, names: tuple[str, ...], may_call_back: bool, *values: Any) -> list[jax.Array]:
    results = run_sharded(call, dict(zip(names, values, strict=True)), may_call_back)
    return _varying_alike([values[0], *results])[1:]


def _lower(context: Any, *values: Any, call: Call, names: tuple[str, ...], jaxpr: Any) -> Any:
    # An exported program is compiled where the Python functions of this process are gone.
    may_call_back = not context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(partial(_run, call, names, may_call_back), multiple_results=True)(context, *values)


def _map(_axis: Any, values: Any, axes: Any, *, call: Call, names: tuple[str, ...], jaxpr: Any) -> Any:
    arrays = dict(zip(names, values, strict=True))
    mapped = {
        name: jnp.moveaxis(arrays[name], axis, 0) for name, axis in zip(names, axes, strict=True) if axis is not None
    }
    if not mapped:
        return bind(call, arrays), [None] * len(jaxpr.out_avals)
    first = jax.typeof(next(iter(mapped.values())))

    def run(mapped: Arrays, shared: Arrays) -> Any:
        results = call.fold(shared | mapped, mapped.keys(), first.shape[0])
        return results or jax.lax.map(lambda example: bind(call, shared | example), mapped)

    specs = [jax.P(first.sharding.spec[0], *result.sharding.spec) for result in jaxpr.out_avals]  # type: ignore[no-untyped-call]
    shardings = [jax.NamedSharding(mesh_of(values), spec) for spec in specs]
    shared = {name: array for name, array in arrays.items() if name not in mapped}
    return with_result_shardings(run, shardings)(mapped, shared), [0] * len(specs)


CALL.def_impl(lambda *values, call, names, jaxpr: _run(call, names, True, *values))  # type: ignore[no-untyped-call]
CALL.def_abstract_eval(lambda *_values, call, names, jaxpr: jaxpr.out_avals)  # type: ignore[no-untyped-call]
mlir.register_lowering(CALL, _lower)
batching.fancy_primitive_batchers[CALL] = _map


def with_first_axis(arrays: Arrays, mapped: Any, sizes: dict[str, int]) -> Arrays:
    """Gives each named array that is not mapped a first axis of that size."""
    absent = [name for name in sizes if name in arrays and name not in mapped]
    return arrays | {name: jnp.broadcast_to(arrays[name], (sizes[name], *arrays[name].shape)) for name in absent}
