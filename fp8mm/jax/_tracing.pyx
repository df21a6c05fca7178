"""Runs the front end's checks on arrays that have a shape and a type but no memory yet, and lays out XLA's call."""

from libc.stdint cimport uintptr_t
from libc.string cimport memset

from fp8mm._checks cimport check_gemm, check_quantize, choose_out_dtype
from fp8mm._device cimport Device, default_ordinal, open_device
from fp8mm._driver cimport Status, raise_for
from fp8mm._fill cimport ALL_AXES, GemmViews, dense_like, fill_gemm, fill_quantize, gemm_result_layout, scale_layout
from fp8mm._launch cimport GemmPlan, plan_gemm
from fp8mm._launch_quantize cimport quantize_scratch_bytes
from fp8mm._options cimport (
    is_number,
    parse_accumulation,
    parse_activation,
    parse_amax_limit,
    parse_format,
    parse_input_limit,
)
from fp8mm._problem cimport BFLOAT16, FLOAT32, GemmProblem, QuantizeProblem, Tensor
from fp8mm._rows cimport SCRATCH_ALIGNMENT
from fp8mm._tensor cimport make_dense, move_axis_last, swap_axes
from fp8mm._views cimport HOST, NUMBER, View, numpy_dtype, shape_of, view_layout

import jax
import jax.numpy as jnp
import numpy as np


cdef bint runs_on_gpu() except -1:
    return jax.default_backend() == "gpu"


cdef object read_array(View* view, const char* name, object argument):
    """Fills in the view as for a dense, aligned buffer, and returns the JAX array."""
    if not isinstance(argument, (jax.Array, jax.core.Tracer, np.ndarray)):
        kind = "None" if argument is None else f"a {type(argument).__name__}"
        raise TypeError(f"{name.decode()} is {kind}; it must be a JAX or NumPy array. Convert it with jnp.asarray.")
    array = jnp.asarray(argument)
    if array.weak_type and array.ndim == 0:  # a Python number that went through jax.jit
        array = array.astype(np.float32)
    view.name = name
    view.ordinal = 0 if runs_on_gpu() else HOST
    view.tensor.data = <char*><uintptr_t>SCRATCH_ALIGNMENT
    view_layout(view, array.dtype, array.shape, None)
    return array


cdef object read_optional(View* view, const char* name, object argument):
    view.tensor.dtype = FLOAT32
    return None if argument is None else read_array(view, name, argument)


cdef object read_scale(View* view, const char* name, object argument):
    if not is_number(argument):
        return read_array(view, name, argument)
    array = read_array(view, name, np.asarray(argument, np.float32))
    view.form, view.value = NUMBER, float(argument)
    return array


cdef object as_checked(object operand, const View* view):
    """The checks give a uint8 view its FP8 type."""
    return operand.view(numpy_dtype(view.tensor.dtype)) if operand.dtype == np.uint8 else operand


cdef object result_type(const Tensor* layout):
    return jax.ShapeDtypeStruct(shape_of(layout), numpy_dtype(layout.dtype))


cdef object scratch_type(size_t size):
    """XLA promises less alignment than the launchers need."""
    return jax.ShapeDtypeStruct((size + SCRATCH_ALIGNMENT if size else 0,), np.uint8)


cdef size_t gemm_scratch_bytes(const GemmProblem* problem) except? 0:
    """Planning also loads the kernels, which is better done now than while XLA runs the program."""
    cdef Device* device
    cdef GemmPlan plan
    cdef Status status
    cdef int ordinal
    if not runs_on_gpu():
        return 0
    with nogil:
        status = default_ordinal(&ordinal)
    if status.code:  # the call may yet run on the CPU; if not, its handler says what is wrong
        return 0
    with nogil:
        status = open_device(ordinal, &device)
        if not status.code:
            status = plan_gemm(device, problem, &plan)
    raise_for(status)
    return plan.scratch_bytes


def trace_gemm(
    a, b, scale_a, scale_b, *, bias, activation, out_dtype, accumulation, format,
    offsets=None, amax_limit=None, bint is_grouped=False, bint is_linear=False,
):
    """Returns the arguments, the results' types and the attributes of a product."""
    cdef GemmViews views
    cdef GemmProblem problem
    memset(&views, 0, sizeof(views))
    views.is_linear = is_linear
    if is_linear:
        a, b = read_array(&views.a, "x", a), read_array(&views.b, "weight", b)
        if scale_a is None:
            read_optional(&views.scale_a, "input_scale", None)
        else:
            scale_a = read_scale(&views.scale_a, "input_scale", scale_a)
        scale_b = read_scale(&views.scale_b, "weight_scale", scale_b)
    else:
        a, b = read_array(&views.a, "a", a), read_array(&views.b, "b", b)
        scale_a = read_scale(&views.scale_a, "scale_a", scale_a)
        scale_b = read_scale(&views.scale_b, "scale_b", scale_b)
    bias = read_optional(&views.bias, "bias", bias)
    if is_grouped:
        offsets = read_array(&views.offsets, "offsets", offsets)
    problem.activation = parse_activation(activation)
    problem.accumulation = parse_accumulation(accumulation)
    problem.input_scaling.amax_limit = parse_input_limit(amax_limit, scale_a)
    check_gemm(&views, format)
    cdef Tensor result = gemm_result_layout(&views, choose_out_dtype(&views, out_dtype, BFLOAT16))

    a, b = as_checked(a, &views.a), as_checked(b, &views.b)
    cdef Tensor* weights = &views.b.tensor
    if not is_linear:
        # The kernels read b with K contiguous. XLA cancels this transposition against the caller's w.T.
        b = jnp.swapaxes(b, -2, -1)
        swap_axes(weights, weights.rank - 2, weights.rank - 1)
        make_dense(weights)
        swap_axes(weights, weights.rank - 2, weights.rank - 1)
    fill_gemm(&problem, &views, &result)
    attributes = {
        "is_linear": np.int32(is_linear),
        "has_scale_a": np.int32(scale_a is not None),
        "has_bias": np.int32(bias is not None),
        "has_offsets": np.int32(is_grouped),
        "activation": np.int32(<int>problem.activation),
        "accumulation": np.int32(<int>problem.accumulation),
        "amax_limit": np.float32(problem.input_scaling.amax_limit),
    }
    arguments = [array for array in (a, b, scale_a, scale_b, bias, offsets) if array is not None]
    return arguments, [result_type(&result), scratch_type(gemm_scratch_bytes(&problem))], attributes


def trace_quantize(x, axis, format, amax_limit):
    """Returns the same for quantization, in which the reduced axis comes last."""
    cdef View view
    cdef QuantizeProblem problem
    x = read_array(&view, "x", x)
    cdef int reduced = check_quantize(&view, axis)
    if reduced != ALL_AXES:
        x = jnp.moveaxis(x, reduced, -1)
        move_axis_last(&view.tensor, reduced)
        make_dense(&view.tensor)
        reduced = view.tensor.rank - 1
    cdef Tensor data = dense_like(&view.tensor, parse_format(format))
    cdef Tensor scale = scale_layout(&view.tensor, reduced)
    fill_quantize(&problem, &view.tensor, &data, &scale, reduced)
    results = [result_type(&data), result_type(&scale), scratch_type(quantize_scratch_bytes(&problem))]
    return [x], results, {"amax_limit": np.float32(parse_amax_limit(amax_limit))}
