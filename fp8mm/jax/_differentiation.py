"""Binds the rules of `fp8mm._gradients` to JAX, and gives them to the primitive."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from fp8mm import _gradients
from fp8mm._ops.quantized import Quantized
from fp8mm.jax import _functions
from fp8mm.jax._call import Arrays, Call
from fp8mm.jax._experts import Experts
from fp8mm.jax._primitive import CALL, bind
from fp8mm.jax._products import Product
from fp8mm.jax._sharding import with_result_shardings

_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda sums: sums,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


def _writing_float32_for_float64(function: Callable[..., Any], *values: Any, **options: Any) -> Any:
    """A gradient may be wanted in float64, which fp8mm reads but does not write."""
    if options.get("out_dtype") == np.float64:
        return function(*values, **options | {"out_dtype": np.float32}).astype(np.float64)
    return function(*values, **options)


def _sum_rows(x: Any, sources: Any) -> Any:
    return x[sources].sum(1, dtype=x.dtype)


@jax.custom_vjp
def _route(x: Any, sources: Any, targets: Any) -> Any:
    return _sum_rows(x, sources)


_route.defvjp(
    lambda x, sources, targets: (_sum_rows(x, sources), targets),
    lambda targets, gradient: (_sum_rows(gradient, targets), None, None),
)


class _JaxArrays:
    """JAX's `Arrays`."""

    float32, bfloat16 = np.dtype(jnp.float32), np.dtype(jnp.bfloat16)

    def __init__(self) -> None:
        self.matmul: Callable[..., Any] = partial(_writing_float32_for_float64, _functions.matmul)
        self.grouped_matmul: Callable[..., Any] = partial(_writing_float32_for_float64, _functions.grouped_matmul)
        self.linear: Callable[..., Any] = partial(_writing_float32_for_float64, _functions.linear)
        self.dequantize: Callable[..., Any] = partial(_writing_float32_for_float64, _functions.dequantize)

    def quantize_both_ways(self, x: Any) -> tuple[Any, Any]:
        return _functions.quantize(x), _functions.quantize(x, axis=0)

    def times_dequantized(self, a: Any, b: Any, offsets: Any) -> Any:
        """Pads each group to whole tiles of the mean group's height, which at most doubles the work.

        Except on a TPU, jax.lax.ragged_dot would multiply every row by every matrix.
        """
        rows, groups = len(a), len(b)
        if not rows:
            return jnp.zeros_like(a, shape=(0, b.shape[2]))
        height, ends = -(-rows // groups), self._ends(offsets, rows)
        sizes = jnp.diff(ends, prepend=0)
        counts = -(-sizes // height)
        padding = (counts.cumsum() - counts) * height - (ends - sizes)  # This many rows are added before each group.
        owners = self.count_up_to(counts.cumsum()[:-1], (rows + groups * (height - 1)) // height)
        sources = jnp.arange(len(owners) * height).reshape(-1, height) - padding[owners, None]
        floats = self.dequantize(b[owners], out_dtype=a.dtype) if isinstance(b, Quantized) else b[owners]
        products = jax.lax.collapse(a.at[sources].get(mode="clip") @ floats.astype(a.dtype), 0, 2)
        places = jnp.arange(rows) + padding[self.count_up_to(ends[:-1], rows)]
        return jnp.where(jnp.arange(rows)[:, None] < ends[-1], products.at[places].get(mode="clip"), 0)

    def sum_groups(self, x: Any, offsets: Any) -> Any:
        """A product gives the same bits on every run, which a scatter on a GPU would not."""
        ends = self._ends(offsets, len(x))
        groups = self.count_up_to(ends, len(x))
        is_member = (groups == jnp.arange(len(ends))[:, None]).astype(x.dtype)
        finite = jnp.where(jnp.isfinite(x), x, 0)  # Any other value would reach every group through its zeros.
        sums = jnp.matmul(is_member, finite, precision="highest", preferred_element_type=jnp.float32)
        return sums + jax.ops.segment_sum((x - finite).astype(jnp.float32), groups, len(ends), indices_are_sorted=True)

    def _ends(self, offsets: Any, rows: int) -> Any:
        return jax.lax.cummax(offsets.clip(0, rows)).astype(jnp.int32)

    def route(self, x: Any, sources: Any, targets: Any) -> Any:
        return _route(x, sources, targets)

    def sort(self, keys: Any) -> tuple[Any, Any, Any]:
        order = jnp.argsort(keys, stable=True)
        return keys[order], order, jnp.argsort(order)

    def count_up_to(self, ordered: Any, limit: int) -> Any:
        return jnp.searchsorted(ordered, jnp.arange(limit), side="right").astype(jnp.int32)

    def is_transposed(self, x: Any) -> bool:
        return False

    def astype(self, x: Any, dtype: Any) -> Any:
        return x.astype(dtype)

    def where(self, condition: Any, x: Any, other: int, /) -> Any:
        return jnp.where(condition, x, other)

    def halves(self, x: Any) -> Any:
        return jnp.split(x, 2, -1)

    def activation(self, name: str | None, x: Any) -> Any:
        if name not in _ACTIVATIONS:
            raise ValueError(f"activation is {name!r}; it must be one of {list(_ACTIVATIONS)}.")
        return _ACTIVATIONS[name](x)

    def vjp(self, function: Callable[..., Any], *inputs: Any) -> Any:
        return jax.vjp(function, *inputs)


ARRAYS: _gradients.Arrays = _JaxArrays()


def _rule_for(call: Call, arrays: Arrays) -> tuple[_gradients.Rule, dict[str, str], dict[str, Any]]:
    """Returns the rule, its name for each array, and its other arguments."""
    if isinstance(call, Experts):
        return _gradients.MOE, {name: name for name in arrays}, dataclasses.asdict(call)
    if not isinstance(call, Product) or call.k:
        raise ValueError(
            f"{'matmul_topk' if isinstance(call, Product) else 'quantize'} cannot be differentiated. Pass its input "
            "through jax.lax.stop_gradient, or pass the floats to a product. A product has gradients, but no second "
            "derivatives through a trained weight."
        )
    blocks = {f"{call.name_of(role)}_block": block for role, block in call.blocks(arrays).items()}
    rule = _gradients.LINEAR if call.function == "linear" else _gradients.MATMUL
    names = {role: call.name_of(role) for role in arrays}
    return rule, names, call.options() | blocks | {"fp8_backward": call.fp8_backward}


def _differentiate(primals: Any, tangents: Any, *, call: Call, names: tuple[str, ...], jaxpr: Any) -> Any:
    """Only the arrays that have a tangent are differentiated, since the rules treat a frozen weight differently."""
    arrays = dict(zip(names, map(jnp.asarray, primals), strict=True))
    slopes = {
        name: tangent
        for name, tangent in zip(names, tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    if not slopes:
        results = bind(call, arrays)
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    rule, own_names, constants = _rule_for(call, arrays)
    wanted = [own_names[name] for name in slopes]
    shardings = {name: jax.typeof(arrays[name]).sharding for name in slopes}

    def run(varied: Arrays, fixed: Arrays) -> Any:
        return bind(call, varied | fixed)[0]

    def forward(varied: Arrays, fixed: Arrays) -> Any:
        arguments = {own_names[name]: array for name, array in (varied | fixed).items()}
        result, kept = rule.forward(ARRAYS, constants | arguments, wanted, lambda: run(varied, fixed))
        saved = {name: kept.pop(name) for name in list(kept) if isinstance(kept[name], jax.Array)}

        def pull_back(saved: Arrays, gradient: Any) -> Arrays:
            gradients = rule.backward(ARRAYS, kept | saved, wanted, gradient)
            return {name: gradients[own_names[name]] for name in shardings}

        return result, jax.tree_util.Partial(with_result_shardings(pull_back, shardings), saved)  # type: ignore[no-untyped-call]

    function = jax.custom_vjp(run)
    function.defvjp(forward, lambda pull_back, gradient: (pull_back(jnp.asarray(gradient)), None))
    varied = {name: arrays.pop(name) for name in slopes}
    result, slope = jax.jvp(lambda varied: function(varied, arrays), (varied,), (slopes,))
    return [result], [slope]


ad.primitive_jvps[CALL] = _differentiate
