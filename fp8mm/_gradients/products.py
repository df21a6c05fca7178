"""The rules of matmul, grouped_matmul and linear.

A second operand that needs no gradient is frozen, and unless `fp8_backward` is set, the first one's gradient is then
a product of floats. All other products, and those of groups along K or N, run in FP8, with each operand scaled
along the axis that the product sums.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from fp8mm._gradients.operands import (
    as_rows,
    check_gradients,
    groups_of,
    is_fp8,
    laid_out,
    layouts_of,
    multiply,
    packed,
    size_of,
    times_frozen,
    times_in_fp8,
    weight_of,
    without_gradient,
)
from fp8mm._gradients.protocol import Arguments, Array, Arrays, Rule
from fp8mm._ops.quantized import Quantized

DEFAULT_RMS_EPS = 1e-6
_INPUT_OPTIONS = "amax_limit", "rms_weight", "rms_eps"


class _Names(NamedTuple):
    a: str
    scale_a: str
    b: str
    scale_b: str


_MATMUL, _LINEAR = _Names("a", "scale_a", "b", "scale_b"), _Names("x", "input_scale", "weight", "weight_scale")


def activate(arrays: Arrays, activation: str | None, gated: bool, sums: Array) -> Array:
    if not gated:
        return arrays.activation(activation, sums)
    gate, up = arrays.halves(sums)
    return arrays.activation(activation, gate) * up


def _forward(
    names: _Names, arrays: Arrays, arguments: Arguments, wanted: Collection[str], run: Callable[[], Array]
) -> tuple[Array, Arguments]:
    """Keeps only what the gradients depend on. No FP8 copy of a weight is kept, since that would add to its memory."""
    kept = {name: value for name, value in arguments.items() if value is not None and name != "residual"}
    a, b = kept[names.a], kept[names.b]
    kept |= {"layouts": layouts_of(arguments, wanted), "ranks": (a.ndim, b.ndim)}
    if names is _LINEAR and (refused := without_gradient(kept["layouts"])):
        raise ValueError(f"{refused[0]} requires grad, but FP8 data and scales have no gradient. Make it a constant.")
    kept["is_transposed"] = names is _LINEAR or (b.ndim > 1 and arrays.is_transposed(b))
    if _is_activated(kept) or "rms_weight" in kept:
        return run(), kept
    kept.pop("bias", None)
    if names.a not in wanted:
        kept.pop(names.b), kept.pop(names.scale_b, None)
    if names.b not in wanted:
        kept.pop(names.a), kept.pop(names.scale_a, None)
    elif _is_plain(names, kept, b):
        # Quantizing both ways reads `a` less often than doing so apart, and its columns take one byte an element.
        by_rows, by_columns = arrays.quantize_both_ways(as_rows(kept.pop(names.a)))
        kept["columns"], kept["column_scales"] = by_columns.data, by_columns.scale
        by_rows = packed(by_rows.data.reshape(a.shape), by_rows.scale.reshape(*a.shape[:-1], 1), None)
        options = {name: arguments.get(name) for name in ("bias", "residual", "out_dtype", "out_scale")}
        return arrays.matmul(by_rows, b.T if names is _LINEAR else b, **options, **_accumulation(kept)), kept
    return run(), kept


def _grouped_axis(kept: Arguments) -> str | None:
    return {(2, 3): "M", (2, 2): "K", (3, 2): "N"}[kept["ranks"]] if "offsets" in kept else None


def _is_activated(kept: Arguments) -> bool:
    return bool(kept.get("activation") or kept.get("gated"))


def _is_plain(names: _Names, kept: Arguments, b: Array) -> bool:
    """Says whether this is floats by a matrix of floats, with shapes that fit. Other calls make their own refusals."""
    a = kept[names.a]
    has_options = any(name in kept for name in (names.scale_a, names.scale_b, "offsets", "amax_limit"))
    fits = a.ndim > 0 and b.ndim == 2 and a.shape[-1] == b.shape[1 if names is _LINEAR else 0]
    return fits and not has_options and not is_fp8(a)


def _accumulation(kept: Arguments) -> Arguments:
    return {"accumulation": kept.get("accumulation", "accurate")}


def _backward(names: _Names, arrays: Arrays, kept: Arguments, wanted: Collection[str], gradient: Array) -> Arguments:
    check_gradients(kept["layouts"], gradient)
    layouts = {name: (shape, dtype) for name, shape, dtype in kept["layouts"]}
    gradients, dtype = {"residual": gradient}, gradient.dtype
    if _is_activated(kept) and set(wanted) != {"residual"}:
        epilogue = partial(activate, arrays, kept.get("activation"), kept.get("gated", False))
        _, pull_back = arrays.vjp(epilogue, _sums(names, arrays, kept))
        (gradient,) = pull_back(arrays.astype(gradient, arrays.float32))
    # As in numpy.matmul, a vector is a matrix whose other axis the result has lost.
    gradient = gradient[..., None] if kept["ranks"][1] == 1 else gradient
    gradient = gradient[..., None, :] if kept["ranks"][0] == 1 else gradient
    if "bias" in wanted:
        gradients["bias"] = _bias_gradient(arrays, kept, gradient, layouts["bias"][0])
    if "rms_weight" not in kept:
        gradients |= _operand_gradients(names, arrays, kept, layouts, gradient, dtype)
    elif set(wanted) - {"residual", "bias"}:
        normalize = partial(_normalize, arrays, kept.get("rms_eps", DEFAULT_RMS_EPS))
        x, pull_back = arrays.vjp(normalize, kept["x"], kept["rms_weight"])
        layouts["x"] = x.shape, dtype
        gradients |= _operand_gradients(names, arrays, kept | {"x": x}, layouts, gradient, dtype)
        gradients["x"], gradients["rms_weight"] = pull_back(arrays.astype(gradients["x"].reshape(x.shape), x.dtype))
    return laid_out(arrays, gradients, kept["layouts"])


def _sums(names: _Names, arrays: Arrays, kept: Arguments) -> Array:
    """The fused kernel never stored the activation's input, so it is computed again."""
    options = {name: kept[name] for name in ("bias", "accumulation", "offsets", *_INPUT_OPTIONS) if name in kept}
    for name, scale_name in names[:2], names[2:]:
        data, scale, block = kept[name], kept.get(scale_name), kept.get(f"{name}_block")
        options |= {name: data, scale_name: scale} if block is None else {name: packed(data, scale, block)}
    function = arrays.linear if names is _LINEAR else arrays.grouped_matmul if "offsets" in kept else arrays.matmul
    return function(**options, out_dtype=arrays.float32)


def _normalize(arrays: Arrays, eps: float, x: Array, weight: Array) -> Array:
    x = arrays.astype(x, arrays.float32)
    return x * ((x * x).mean(-1)[..., None] + eps) ** -0.5 * arrays.astype(weight, arrays.float32)


def _bias_gradient(arrays: Arrays, kept: Arguments, gradient: Array, shape: tuple[int, ...]) -> Array:
    axis = _grouped_axis(kept)
    offsets: Array = kept.get("offsets")
    sums = arrays.sum_groups(gradient, offsets) if axis == "M" else gradient.sum(-2, dtype=arrays.float32)
    if axis == "N":  # Columns past the last offset have no bias.
        return arrays.where(arrays.count_up_to(offsets, sums.shape[0]) < offsets.shape[0], sums, 0)
    return _sum_batches(sums[..., None, :], shape[:-1][: 1 if axis else max(kept["ranks"][1] - 2, 0)])


def _sum_batches(matrices: Array, batch: tuple[int, ...]) -> Array:
    """Undoes the broadcasting of an array that had these batch axes."""
    sizes = (1,) * (matrices.ndim - 2 - len(batch)) + tuple(batch)
    axes = tuple(axis for axis, size in enumerate(sizes) if size != matrices.shape[axis])
    return matrices.sum(axes) if axes else matrices


def _operand_gradients(
    names: _Names, arrays: Arrays, kept: Arguments, layouts: Arguments, gradient: Array, dtype: Any
) -> Arguments:
    """`dtype` is the result's type. A gradient here has the right elements in order, but not yet its own shape."""
    offsets, gradients = kept.get("offsets"), {}
    is_batched = offsets is None and kept["ranks"][1] > 2
    if offsets is None and not is_batched:
        gradient = as_rows(gradient)
    by_rows = by_columns = gradient
    if "columns" in kept and names.a in layouts:
        by_rows, by_columns = arrays.quantize_both_ways(gradient)

    def options_for(name: str) -> Arguments:
        shape, own_type = layouts[name]
        is_summed = is_batched and size_of(shape[:-2]) != size_of(gradient.shape[:-2])
        return {"out_dtype": arrays.float32 if is_summed else own_type} | _accumulation(kept)

    if names.a in layouts:
        weight = _second_operand(names, arrays, kept)
        if kept.get("fp8_backward") or names.b in layouts or _grouped_axis(kept) in ("K", "N"):
            gradients[names.a] = times_in_fp8(arrays, by_rows, weight, offsets, **options_for(names.a))
        else:
            gradients[names.a] = times_frozen(arrays, arrays.astype(gradient, dtype), weight, offsets)
    if names.b in layouts:
        a = _first_operand(names, arrays, kept)
        a = a if is_batched or offsets is not None or "columns" in kept else as_rows(a)
        if kept["is_transposed"]:
            product = multiply(arrays, by_columns.mT, a, offsets, **options_for(names.b))
            gradients[names.b] = product if names is _LINEAR else product.mT
        else:
            gradients[names.b] = multiply(arrays, a.mT, by_columns, offsets, **options_for(names.b))
    if is_batched:
        return {name: _sum_batches(each, layouts[name][0][:-2]) for name, each in gradients.items()}
    return gradients


def _first_operand(names: _Names, arrays: Arrays, kept: Arguments) -> Any:
    """Returns [..., M, K] as floats, or else quantized by columns."""
    if "columns" in kept:
        return packed(kept["columns"], kept["column_scales"], None)
    data, scale = kept[names.a], kept.get(names.scale_a)
    if _grouped_axis(kept) == "K" and is_fp8(data):
        assert scale is not None
        is_column = tuple(scale.shape) == (data.shape[0], 1)
        return _dequantize_groups(arrays, kept["offsets"], data, scale.T if is_column else scale)
    operand = weight_of(data, scale, kept.get(f"{names.a}_block"))
    return arrays.dequantize(operand) if isinstance(operand, Quantized) else operand


def _second_operand(names: _Names, arrays: Arrays, kept: Arguments) -> Any:
    """Returns [..., N, K], as `weight_of` does."""
    data, scale, block = kept[names.b], kept.get(names.scale_b), kept.get(f"{names.b}_block")
    if names is _LINEAR:
        is_row = scale is not None and block is None and tuple(scale.shape) == (1, data.shape[0])
        return weight_of(data, scale.T if is_row and scale is not None else scale, block)
    if data.ndim == 1:
        return weight_of(data, scale, None)
    data = data.mT
    if _grouped_axis(kept) == "K" and is_fp8(data):
        return _dequantize_groups(arrays, kept["offsets"], data, scale)
    scale = scale.mT if scale is not None and scale.ndim == data.ndim else scale
    operand = weight_of(data, scale, block and block[::-1])
    return arrays.dequantize(operand) if _grouped_axis(kept) == "N" and isinstance(operand, Quantized) else operand


def _dequantize_groups(arrays: Arrays, offsets: Array, data: Array, scale: Array) -> Array:
    """Serves groups along K. A scale of two axes or more has the groups first, and then the rows of `data`."""
    if scale.ndim < 2 or scale.shape[0] == 1:
        return arrays.dequantize(data, scale.reshape(size_of(scale.shape), 1))
    by_group = scale.reshape(scale.shape[0], size_of(scale.shape[1:]))
    return arrays.dequantize(data, by_group[groups_of(arrays, offsets, data.shape[1])].T)


MATMUL = Rule(partial(_forward, _MATMUL), partial(_backward, _MATMUL))
LINEAR = Rule(partial(_forward, _LINEAR), partial(_backward, _LINEAR))
