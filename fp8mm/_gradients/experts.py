"""Sends tokens through experts by grouped products, and gives the rule of moe. Nothing here waits for the device."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from fp8mm._gradients.operands import (
    as_rows,
    check_gradients,
    is_fp8,
    laid_out,
    layouts_of,
    size_of,
    times_frozen,
    times_in_fp8,
    weight_of,
    wide_type,
)
from fp8mm._gradients.products import activate
from fp8mm._gradients.protocol import Arguments, Array, Arrays, Rule


class _Routing(NamedTuple):
    """A slot is one of a token's choices. Rows are the slots sorted by expert, with those that have none at the end."""

    offsets: Array  # This is the row at which each expert ends.
    slots: Array  # This is each row's slot.
    tokens: Array  # This is each row's token, as [rows, 1].
    rows: Array  # This is each slot's row, as [tokens, top].
    is_held: Array  # This says whether each slot has an expert, as [tokens, top].


def _sort(arrays: Arrays, expert_ids: Array, count: int) -> _Routing:
    ids = as_rows(expert_ids)
    is_held = (ids >= 0) & (ids < count)
    ids, slots, rows = arrays.sort(arrays.where(is_held, ids, count).flatten())
    tokens = slots[:, None] // is_held.shape[1]
    return _Routing(arrays.count_up_to(ids, count), slots, tokens, rows.reshape(is_held.shape), is_held)


def run_experts(
    arrays: Arrays, x: Array, expert_ids: Array, shares: Array, count: int, experts: Callable[[Array, Array], Array]
) -> Array:
    """Computes what moe does, around a function of the sorted rows and their offsets that leaves later rows zero."""
    if tuple(expert_ids.shape[:-1]) != tuple(x.shape[:-1]) or expert_ids.shape != shares.shape:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, the experts' ids {tuple(expert_ids.shape)} and their weights "
            f"{tuple(shares.shape)}; they must be [..., H], [..., top] and [..., top]."
        )
    if not str(expert_ids.dtype).endswith(("int32", "int64")):  # A narrower type may not hold the number of experts.
        raise TypeError(f"The experts' ids have dtype {expert_ids.dtype}; it must be int32 or int64. Cast them.")
    routing = _sort(arrays, expert_ids, count)
    results = experts(arrays.route(as_rows(x), routing.tokens, routing.rows), routing.offsets)
    results = arrays.route(results, routing.rows.reshape(size_of(shares.shape), 1), routing.slots[:, None])
    shares = arrays.astype(arrays.where(routing.is_held, as_rows(shares), 0), results.dtype)
    terms = results.reshape(*shares.shape, results.shape[1]) * shares[..., None]
    return terms.sum(1, dtype=results.dtype).reshape(*x.shape[:-1], results.shape[1])


class Stack(NamedTuple):
    """One product of the experts. It multiplies by `weight + sum(up @ down for up, down in updates)`."""

    weight: Any  # This is floats or a Quantized, [E, N, K].
    bias: Array | None = None
    updates: Sequence[tuple[Array, Array]] = ()

    def multiply(self, arrays: Arrays, rows: Array, **options: Any) -> Array:
        result = arrays.grouped_matmul(rows, self.weight.mT, bias=self.bias, **options)
        for up, down in self.updates:  # Added to the weight, most of a small update would be lost in rounding.
            result = arrays.grouped_matmul(
                arrays.grouped_matmul(rows, down.mT, **options), up.mT, residual=result, **options
            )
        return result


def run_stacks(
    arrays: Arrays,
    x: Array,
    expert_ids: Array,
    shares: Array,
    first: Stack,
    between: Callable[[Array], Array],
    second: Stack,
    *,
    out_dtype: Any,
    residual: Array | None = None,
    **options: Any,
) -> Array:
    """Runs MLPs out of steps that each have a gradient. The other options are those of grouped_matmul."""
    # Every value before the final sum may pass the range of float16.
    options["out_dtype"] = arrays.bfloat16 if "float16" in str(out_dtype) else out_dtype

    def experts(rows: Array, offsets: Array) -> Array:
        hidden = between(first.multiply(arrays, rows, offsets=offsets, **options))
        return second.multiply(arrays, hidden, offsets=offsets, **options)

    total = run_experts(arrays, x, expert_ids, shares, second.weight.shape[0], experts)
    return arrays.astype(total if residual is None else total + residual, out_dtype)


def run_moe_apart(
    arrays: Arrays,
    x: Array,
    gate_up: Any,
    down: Any,
    expert_ids: Array,
    expert_weights: Array,
    *,
    activation: str | None = "silu",
    **options: Any,
) -> Array:
    """Computes moe for weights that may be floats."""
    for name, weight in ("gate_up", gate_up), ("down", down):
        if len(getattr(weight, "shape", ())) != 3:
            raise TypeError(f"{name} must be floats or a Quantized, with three axes, when either weight is floats.")
    residual = options.get("residual")
    for name, array in ("x", x), ("expert_weights", expert_weights), ("residual", residual):
        if array is not None and (is_fp8(array) or "float" not in str(array.dtype)):
            raise TypeError(f"{name} has dtype {array.dtype}; it must be floats of 16 bits or more. Cast it.")
    count, width, inner = down.shape
    if tuple(gate_up.shape) != (count, 2 * inner, width) or tuple(x.shape[-1:]) != (width,):
        raise ValueError(
            f"gate_up has shape {tuple(gate_up.shape)} and down {tuple(down.shape)}; they must be [E, 2I, H] and "
            f"[E, H, I], where x, of shape {tuple(x.shape)}, is [..., H]."
        )
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual has shape {tuple(residual.shape)}; it must have the shape of x, {tuple(x.shape)}.")
    if "float8" in str(options["out_dtype"]):
        raise TypeError(f"out_dtype is {options['out_dtype']}; it must be bfloat16, float16 or float32.")
    between = partial(activate, arrays, activation, True)
    return run_stacks(arrays, x, expert_ids, expert_weights, Stack(gate_up), between, Stack(down), **options)


def _forward(
    arrays: Arrays, arguments: Arguments, wanted: Collection[str], run: Callable[[], Array]
) -> tuple[Array, Arguments]:
    """Nothing is kept for each slot. The backward pass computes the first product again instead."""
    kept = {name: value for name, value in arguments.items() if name != "residual" and set(wanted) != {"residual"}}
    kept["layouts"] = layouts_of(arguments, wanted)
    return run(), kept


def _backward(arrays: Arrays, kept: Arguments, wanted: Collection[str], gradient: Array) -> Arguments:
    check_gradients(kept["layouts"], gradient)
    gradients = {"residual": gradient}
    if set(wanted) != {"residual"}:
        gradients |= _input_gradients(arrays, kept, wanted, as_rows(gradient))
    return laid_out(arrays, gradients, kept["layouts"])


def _input_gradients(arrays: Arrays, kept: Arguments, wanted: Collection[str], gradient: Array) -> Arguments:
    gate_up, down = (weight_of(kept[n], kept[f"{n}_scale"], kept.get(f"{n}_block")) for n in ("gate_up", "down"))
    routing, dtype = _sort(arrays, kept["expert_ids"], down.shape[0]), wide_type(arrays, gradient)
    options = {"offsets": routing.offsets, "out_dtype": dtype, "accumulation": kept.get("accumulation", "accurate")}
    times = partial(times_frozen, arrays, offsets=routing.offsets)
    if kept.get("fp8_backward"):
        times = partial(times_in_fp8, arrays, **options)

    sums = arrays.grouped_matmul(arrays.route(as_rows(kept["x"]), routing.tokens, routing.rows), gate_up.mT, **options)
    hidden, pull_back = arrays.vjp(partial(activate, arrays, kept.get("activation", "silu"), True), sums)
    # A slot's weight multiplies `hidden @ down.T`, so its gradient follows from this without the second product.
    slopes = times(arrays.route(arrays.astype(gradient, dtype), routing.tokens, routing.rows), down)
    gradients = {}
    if "expert_weights" in wanted:
        gradients["expert_weights"] = (slopes * hidden).sum(1, dtype=arrays.float32)[routing.rows]
    if "x" in wanted:
        shares = arrays.astype(kept["expert_weights"].flatten()[routing.slots], dtype)
        (slopes,) = pull_back(slopes * shares[:, None])
        gradients["x"] = arrays.route(times(slopes, gate_up), routing.rows, routing.tokens)
    return gradients


MOE = Rule(_forward, _backward)
