"""Runs the front end's checks on arrays that have a shape and a type but no memory yet, and makes XLA's calls."""

from libc.stdint cimport int64_t, uintptr_t

from fp8mm._arrays.views cimport HOST, NUMBER, View, clear_view, is_number, numpy_dtype, shape_of, view_layout
from fp8mm._base.operands cimport (
    DOWN, INDICES, OPTIONAL, OUT, REQUIRED, RESIDUAL, ROLE_COUNT, SCALAR_ALLOWED, SCALE_A, SCALE_B, SCALE_DOWN, A, B,
    is_written, operand
)
from fp8mm._base.problem cimport ALONG_K, MAX_GROUPS, SCALE_BLOCK, GemmProblem, QuantizeProblem, has
from fp8mm._base.tensor cimport BFLOAT16, FLOAT32, INT32, MAX_RANK, Tensor, dense_like, is_fp8, move_axis_last
from fp8mm._cuda.devices cimport Device, default_ordinal, open_device
from fp8mm._cuda.loader cimport Status, raise_for
from fp8mm._launch.arena cimport SCRATCH_ALIGNMENT
from fp8mm._launch.moe cimport MoePlan, moe_scratch_bytes, plan_moe
from fp8mm._launch.quantize cimport quantize_scratch_bytes
from fp8mm._launch.staging cimport GemmPlan, gemm_scratch_bytes, plan_gemm
from fp8mm._ops.arguments cimport check_number, unpack, unpack_moe, unpack_operands
from fp8mm._ops.batches cimport fill_part, split_batches
from fp8mm._ops.checks cimport check_dequantize, check_gemm, check_quantize, check_quantize_block
from fp8mm._ops.moe_checks cimport check_moe
from fp8mm._ops.options cimport (
    DEFAULT_RMS_EPS, format_name, parse_amax_limit, parse_best, parse_block, parse_format, parse_input_options,
    parse_options, parse_out_dtype, parse_rms_eps, spell_block
)
from fp8mm._ops.quantization cimport ALL_AXES, fill_quantize, scale_layout
from fp8mm._ops.request cimport (
    GROUPED_MATMUL, LINEAR, MATMUL, Packing, Request, depth_axis, fill_gemm, grouping_of, is_given, name_of, role_count,
    takes, traits_of
)
from fp8mm.jax._decode cimport MOE_INPUTS, moe_input, put_depth_last

import jax
import jax.numpy as jnp
import numpy as np

from fp8mm.jax._handlers import GEMM_TARGET, MOE_TARGET, QUANTIZE_TARGET

MOST_AXES, MOST_MATRICES = <int>MAX_RANK, <int>MAX_GROUPS


cdef bint runs_on_gpu() except -1:
    return jax.default_backend() == "gpu"


cdef object read_array(View* view, const char* name, object argument):
    """Fills in the view as for a dense, aligned buffer, and returns the JAX array."""
    if not isinstance(argument, (jax.Array, jax.core.Tracer, np.ndarray)):
        kind = "None" if argument is None else f"a {type(argument).__name__}"
        raise TypeError(f"{name.decode()} is {kind}; it must be a JAX or NumPy array. Convert it with jnp.asarray.")
    if argument.dtype.type is np.void and argument.dtype.itemsize <= 2:
        lost = "float8_e4m3fn" if argument.dtype.itemsize == 1 else "bfloat16"
        raise TypeError(
            f"{name.decode()} holds raw bytes, which is how np.load returns {lost}. View it as ml_dtypes.{lost}."
        )
    array = jnp.asarray(argument)
    # A Python number that went through jax.jit has a weak type. No kernel reads float64.
    if (array.weak_type and array.ndim == 0) or (array.dtype == np.float64 and runs_on_gpu()):
        array = array.astype(np.float32)
    view.name = name
    view.ordinal = 0 if runs_on_gpu() else HOST
    view.tensor.data = <char*><uintptr_t>SCRATCH_ALIGNMENT
    view_layout(view, array.dtype, array.shape, None)
    return array


cdef object read_operand(View* view, const char* name, object argument, int traits):
    clear_view(view, name, False)
    if argument is None and traits & OPTIONAL:
        return None
    if not (traits & SCALAR_ALLOWED and is_number(argument)):
        return read_array(view, name, argument)
    check_number(name, argument)
    array = read_array(view, name, np.asarray(argument, np.float32))
    view.form, view.tensor.value = NUMBER, float(argument)
    return array


cdef object as_checked(object array, const View* view):
    """The checks give a uint8 view its FP8 type."""
    return array.view(numpy_dtype(view.tensor.dtype)) if array.dtype == np.uint8 else array


cdef object marking_lost_rows(object array, object argument, object axis):
    """Turns float64 rows that lie wholly below float32's range into NaN. With an axis of (), each element is a row."""
    if getattr(argument, "dtype", None) != np.float64:
        return array
    peaks = abs(argument).max(axis if argument.ndim else (), keepdims=True, initial=0)
    return jnp.where((peaks > 0) & (peaks < np.finfo(np.float32).smallest_normal), np.nan, array)


cdef list read_roles(Request* request, object arguments):
    cdef int role
    return [
        read_operand(&request.views[role], name_of(request.entry, role), argument, traits_of(request.entry, role))
        for role, argument in enumerate(arguments)
    ]


cdef list as_checked_roles(const Request* request, list arrays, object arguments):
    cdef int role
    for role in range(role_count(request.entry)):
        if role in (A, B, DOWN):
            arrays[role] = as_checked(arrays[role], &request.views[role])
            arrays[role] = marking_lost_rows(arrays[role], arguments[role], depth_axis(request, role))
        elif role in (SCALE_A, SCALE_B, SCALE_DOWN):
            arrays[role] = marking_lost_rows(arrays[role], arguments[role], ())
    return arrays


cdef object result_type(const Tensor* layout):
    return jax.ShapeDtypeStruct(shape_of(layout), numpy_dtype(layout.dtype))


cdef list call_xla(str target, list arguments, list results, size_t scratch_bytes, dict attributes):
    if not any([result.size for result in results]):  # XLA cannot capture a call that launches nothing.
        # The results are cut from an argument, so that they stay on its device.
        nothing = jax.lax.slice_in_dim(arguments[0].ravel(), 0, 0)
        return [jax.lax.reshape(nothing.astype(result.dtype), result.shape) for result in results]
    # XLA promises less alignment than the launchers need.
    scratch = jax.ShapeDtypeStruct((scratch_bytes + SCRATCH_ALIGNMENT if scratch_bytes else 0,), np.uint8)
    typed = {key: (np.float32 if isinstance(value, float) else np.int32)(value) for key, value in attributes.items()}
    call = jax.ffi.ffi_call(target, [*results, scratch], vmap_method="sequential")
    return list(call(*[array for array in arguments if array is not None], **typed)[:-1])


cdef int load_kernels_for(const GemmProblem* problem) except -1:
    """Planning loads the kernels, which is better done now than while XLA runs the program."""
    cdef Device* device
    cdef GemmPlan plan
    cdef MoePlan layer_plan
    cdef Status status
    cdef int ordinal
    with nogil:
        status = default_ordinal(&ordinal)
    if status.code:  # The call may yet run on the CPU. If not, its handler says what is wrong.
        return 0
    with nogil:
        status = open_device(ordinal, &device)
        if not status.code and has(problem, DOWN):
            status = plan_moe(device, problem, &layer_plan, NULL)
        elif not status.code:
            status = plan_gemm(device, problem, &plan, NULL)
    return raise_for(status)


cdef size_t prepare_parts(Request* request) except? 0:
    """Returns the scratch memory that they need. A program that is traced without a GPU may still run on one."""
    cdef GemmProblem problem
    cdef size_t size = 0
    cdef int64_t part
    for part in range(split_batches(request)):
        fill_part(&problem, request, part)
        size = max(size, gemm_scratch_bytes(&problem))
        if part == 0 and runs_on_gpu():
            load_kernels_for(&problem)
    return size


cdef object transposed(object array):
    return jnp.swapaxes(array, -2, -1) if array.ndim > 1 else array


cdef int lay_out_b(Request* request, list arrays) except -1:
    """Makes b FP8, with K contiguous. XLA cancels this transposition against the caller's w.T."""
    b, scale = arrays[B], arrays[SCALE_B]
    if not request.b_is_transposed:
        b = transposed(b)
        scale = transposed(scale) if scale is not None and request.block_columns else scale
    request.b_is_transposed = True
    if scale is None:
        block = (1, SCALE_BLOCK) if request.block_columns else None
        codes, scale = trace_quantize(jnp.atleast_2d(b), -1, block, "e4m3", None, None, DEFAULT_RMS_EPS)
        b, scale = codes.reshape(b.shape), scale if block else transposed(scale)
    arrays[SCALE_B] = read_operand(&request.views[SCALE_B], operand(SCALE_B).name, scale, REQUIRED)
    arrays[B] = b
    read_array(&request.views[B], operand(B).name, arrays[B])
    return 0


cdef int lay_out_along_k(Request* request, list arrays) except -1:
    """Gives codes K as their last axis, and floats as their first. The kernels quantize those, group by group."""
    cdef int role
    for role in range(B + 1):
        if is_fp8(request.views[role].tensor.dtype) == (role == B):
            arrays[role] = transposed(arrays[role])
        read_array(&request.views[role], operand(role).name, arrays[role])
    request.b_is_transposed = True
    put_depth_last(request)
    return 0


cdef list read_request(Request* request, str function, dict keywords):
    """Checks a call of the named function, and returns an array or None for each role."""
    cdef int role
    request.entry = {"grouped_matmul": GROUPED_MATMUL, "linear": LINEAR}.get(function, MATMUL)
    request.b_is_transposed = request.entry == LINEAR
    accumulation, out_dtype = keywords.pop("accumulation", "accurate"), keywords.pop("out_dtype", None)
    if function == "matmul_topk":
        parse_best(&request.options, keywords.pop("k"), accumulation)
        out_dtype = "float32"
    else:
        parse_options(&request.options, keywords.pop("activation", None), keywords.pop("gated", False), accumulation)
    operands = unpack_operands(request, tuple([
        keywords.pop(name_of(request.entry, role).decode(), None)
        if takes(request.entry, role) and not is_written(role) else None
        for role in range(ROLE_COUNT)
    ]))
    arrays = read_roles(request, operands)
    if request.entry == LINEAR:
        parse_input_options(request, keywords.pop("amax_limit", None), keywords.pop("rms_eps", DEFAULT_RMS_EPS))
    format = keywords.pop("format", None)
    if keywords:
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(keywords))!r}")
    check_gemm(request, format, out_dtype, BFLOAT16)
    return as_checked_roles(request, arrays, operands)


def read_gemm(str function, /, **keywords):
    """Returns the arrays by matmul's names, how many columns share a block scale, and the result's type."""
    cdef Request request
    cdef int role
    arrays = read_request(&request, function, keywords)
    given = {operand(role).name.decode(): arrays[role] for role in range(OUT) if is_given(&request, role)}
    return given, request.block_columns, result_type(&request.views[OUT].tensor)


def trace_gemm(str function, /, **keywords):
    """Returns a list of the results."""
    cdef Request request
    cdef int role
    arrays = read_request(&request, function, keywords)
    if grouping_of(&request) == ALONG_K:
        lay_out_along_k(&request, arrays)
    else:
        lay_out_b(&request, arrays)
    cdef dict attributes = request.options
    attributes["block_columns"] = request.block_columns
    for role in range(OUT):
        attributes[f"has_{operand(role).name.decode()}"] = is_given(&request, role)
    results = [result_type(&request.views[OUT].tensor)]
    if request.options.best:
        request.views[INDICES].tensor = dense_like(&request.views[OUT].tensor, INT32)
        results.append(result_type(&request.views[INDICES].tensor))
    return call_xla(GEMM_TARGET, arrays, results, prepare_parts(&request), attributes)


cdef list read_moe_request(Request* request, tuple operands, activation, out_dtype, accumulation):
    """Returns the arrays in the order in which XLA's call takes them."""
    x, gate_up, down, expert_ids, expert_weights, residual = operands
    arguments = unpack_moe(request, x, gate_up, down, expert_ids, expert_weights, residual, None)
    arrays = read_roles(request, arguments)
    check_moe(request, activation, accumulation, out_dtype)
    arrays = as_checked_roles(request, arrays, arguments)
    return [arrays[moe_input(position)] for position in range(MOE_INPUTS)]


def read_moe(tuple operands, activation, out_dtype, accumulation):
    """Returns the arrays by name, how many rows of each weight share a block scale, and the result's dtype."""
    cdef Request request
    arrays = read_moe_request(&request, operands, activation, out_dtype, accumulation)
    names = "x", "gate_up", "gate_up_scale", "down", "down_scale", "expert_ids", "expert_weights", "residual"
    given = {name: array for name, array in zip(names, arrays) if array is not None}
    return given, (request.block_columns, request.down_block_columns), numpy_dtype(request.views[OUT].tensor.dtype)


def trace_moe(tuple operands, activation, out_dtype, accumulation):
    """The operands are x, gate_up, down, expert_ids, expert_weights and residual."""
    cdef Request request
    cdef GemmProblem problem
    arrays = read_moe_request(&request, operands, activation, out_dtype, accumulation)
    fill_gemm(&problem, &request)
    if runs_on_gpu():
        load_kernels_for(&problem)
    cdef dict attributes = request.options
    attributes["gate_up_block_columns"] = request.block_columns
    attributes["down_block_columns"] = request.down_block_columns
    attributes["has_residual"] = is_given(&request, RESIDUAL)
    results = [result_type(&request.views[OUT].tensor)]
    return call_xla(MOE_TARGET, arrays, results, moe_scratch_bytes(&problem), attributes)


def read_quantize(x, axis, block, format, amax_limit, rms_weight, rms_eps):
    """Checks a call of quantize. Returns its arrays by name, the axis as counted from the end, the block and format."""
    cdef View view, weight_view
    arrays = {"x": read_array(&view, "x", x)}
    rms_weight = read_operand(&weight_view, "rms_weight", rms_weight, OPTIONAL)
    if rms_weight is not None:
        arrays["rms_weight"] = rms_weight
    cdef int reduced = check_quantize(&view, axis, &weight_view)
    check_quantize_block(&view, parse_block(block), reduced, parse_format(format), &weight_view)
    parse_amax_limit(amax_limit)
    parse_rms_eps(rms_eps, rms_weight is not None)
    axis = None if reduced == ALL_AXES else reduced - view.tensor.rank
    arrays["x"] = marking_lost_rows(arrays["x"], x, -1 if axis is None else axis)
    return arrays, axis, spell_block(parse_block(block)), format_name(parse_format(format))


def trace_quantize(x, axis, block, format, amax_limit, rms_weight, rms_eps):
    """Takes what read_quantize gave, and returns the data and the scale.

    XLA's call writes the reduced axis last. It reads it last or next to last, and any other is moved there.
    """
    cdef View view, weight_view
    cdef QuantizeProblem problem
    cdef bint transposes = axis == -2
    x = read_array(&view, "x", x if axis is None or transposes else jnp.moveaxis(x, axis, -1))
    rms_weight = read_operand(&weight_view, "rms_weight", rms_weight, OPTIONAL)
    if transposes:
        move_axis_last(&view.tensor, view.tensor.rank - 2)
    cdef int last = ALL_AXES if axis is None else view.tensor.rank - 1, block_rows = parse_block(block).rows
    cdef Tensor data = dense_like(&view.tensor, parse_format(format))
    cdef Tensor scale = scale_layout(&view.tensor, last, block_rows)
    fill_quantize(&problem, &view.tensor, &data, &scale, &weight_view, last, block_rows)
    attributes = {
        "amax_limit": parse_amax_limit(amax_limit),
        "block_rows": block_rows,
        "has_rms_weight": rms_weight is not None,
        "rms_eps": parse_rms_eps(rms_eps, rms_weight is not None),
        "transposes": transposes,
    }
    types = [result_type(&data), result_type(&scale)]
    results = call_xla(QUANTIZE_TARGET, [x, rms_weight], types, quantize_scratch_bytes(&problem), attributes)
    return results if axis is None else [jnp.moveaxis(result, -1, axis) for result in results]


def trace_dequantize(data, scale, out_dtype, format):
    """This is left to XLA's own operations, which it can fuse with their neighbours."""
    cdef View data_view, scale_view
    cdef Packing packing
    data, scale = unpack(&packing, "data", data, "scale", scale)
    data = read_array(&data_view, "data", data)
    scale = marking_lost_rows(read_operand(&scale_view, "scale", scale, SCALAR_ALLOWED | OPTIONAL), scale, ())
    check_dequantize(&data_view, &scale_view, &packing, format)
    dtype = numpy_dtype(FLOAT32 if out_dtype is None else parse_out_dtype(out_dtype, False))
    if packing.block.rows:
        scale = scale.repeat(packing.block.columns, -1)[..., :data.shape[-1]]
    if packing.block.rows > 1:
        scale = scale.repeat(packing.block.rows, -2)[..., :data.shape[-2], :]
    scale = scale.reshape(()) if scale.size == 1 else scale
    return (as_checked(data, &data_view).astype(np.float32) * scale.astype(np.float32)).astype(dtype)
