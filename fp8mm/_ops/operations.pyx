# jax.jit takes a weak reference to a function, which only a built-in one allows under this stable ABI.
# cython: binding=False, embedsignature=True, embedsignature.format=clinic
"""The operations. Each reads its arguments, checks them, fills in a problem and runs it."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from fp8mm._arrays.call cimport ANY_DEVICE, Call, begin_call
from fp8mm._arrays.device_array cimport DeviceArray, wrap
from fp8mm._arrays.storage cimport Storage, allocate_storage, borrow_storage, upload, upload_layout
from fp8mm._arrays.views cimport ARRAY, HOST, View, is_number
from fp8mm._base.operands cimport INDICES, OFFSETS, OPTIONAL, OUT, REQUIRED, SCALAR_ALLOWED, SCALE_B, SCALE_DOWN, A, B
from fp8mm._base.problem cimport Addition, DequantizeProblem, GemmProblem, QuantizeProblem
from fp8mm._base.tensor cimport E4M3, FLOAT32, DType, Tensor, dense_like
from fp8mm._ops.arguments cimport is_host_array, read_first, read_moe, read_next, read_operands, unpack, unpack_moe
from fp8mm._ops.backends cimport explain_gemm, run_dequantize, run_gemm, run_quantize, run_quantize_both_ways
from fp8mm._ops.batches cimport fill_part, split_batches
from fp8mm._ops.blocks cimport Block
from fp8mm._ops.checks cimport (
    check_addend, check_dequantize, check_gemm, check_quantize, check_quantize_block, check_transferable
)
from fp8mm._ops.float64 cimport EACH_ELEMENT, came_as_float64, guard_rows
from fp8mm._ops.group_checks cimport check_host_offsets
from fp8mm._ops.moe_checks cimport check_moe
from fp8mm._ops.options cimport (
    format_name, parse_amax_limit, parse_best, parse_block, parse_format, parse_input_options, parse_options,
    parse_out_dtype, parse_rms_eps, spell_block
)
from fp8mm._ops.quantization cimport ALL_AXES, fill_dequantize, fill_quantize, quantized_layout, scale_layout
from fp8mm._ops.request cimport GROUPED_MATMUL, LINEAR, MATMUL, MOE, Packing, Request, depth_axis, role_count

from fp8mm._ops.quantized import Quantized, pack


cdef inline unsigned roles_on_host(Call call, const Request* request) noexcept:
    """Returns a bit for each role. A result that the call allocates is where the first argument is."""
    if call.home != HOST and type(call.first) is not DeviceArray:  # No other GPU array may meet host arrays.
        return 0
    cdef unsigned roles = 1 << OUT | 1 << INDICES if call.home == HOST and request.views[OUT].form != ARRAY else 0
    cdef int role
    for role in range(role_count(request.entry)):
        roles |= is_host_array(&request.views[role]) << role
    return roles


cdef int check(Call call, Request* request, format, out_dtype) except -1:
    check_gemm(request, format, out_dtype, call.framework.default_dtype)
    return check_host_offsets(request) if is_host_array(&request.views[OFFSETS]) else 0


cdef inline int guard_float64(Call call, const Request* request) except -1:
    """A bias or a residual that float32 cannot hold is lost in the result anyway. A factor is not."""
    cdef int role
    for role in range(A, SCALE_B + 1):
        if came_as_float64(&request.views[role]):
            guard_rows(call, &request.views[role], depth_axis(request, role) if role <= B else EACH_ELEMENT)
    if request.entry == MOE and came_as_float64(&request.views[SCALE_DOWN]):
        guard_rows(call, &request.views[SCALE_DOWN], EACH_ELEMENT)
    return 0


cdef inline int run_parts(Call call, Request* request) except -1:
    cdef GemmProblem problem
    cdef int64_t part
    guard_float64(call, request)
    for part in range(split_batches(request)):
        fill_part(&problem, request, part)
        run_gemm(call, &problem, roles_on_host(call, request))
    return 0


cdef object run(Call call, Request* request, out):
    call.start()
    try:
        result = call.new_result(&request.views[OUT].tensor) if out is None else None
        run_parts(call, request)
    finally:
        call.finish()
    return call.deliver(result, out)


cdef inline object multiply(Call call, Request* request, format, out_dtype, out):
    check(call, request, format, out_dtype)
    return run(call, request, out)


# Cython looks for each keyword in turn until it has found all that were passed, so the commonest come first.
def matmul(
    a, b, scale_a=None, scale_b=None, *, out=None, out_dtype=None, bias=None,
    activation=None, gated=False, residual=None, out_scale=None,
    accumulation="accurate", format=None, device=None, stream=None,
):
    """Computes `activation((a @ b) * scale_b * scale_a + bias) + residual` in FP8, as an array of a's kind.

    a, b: [..., M, K] and [..., K, N], with any strides. Vectors and batch axes are treated as in numpy.matmul.
        Each is a Quantized, or FP8 data with its scale below, or floats, which are quantized along K on the way.
    scale_a: a scalar, [..., M] or [..., M, 1].
    scale_b: a scalar, [..., N] or [..., 1, N], or [..., 1] or [..., 1, 1] for one scale to each matrix.
        Block scales, with J = ceil(K / 128), are [..., M, J] together with [..., J, ceil(N / 128)] or [..., J, N].
    bias: [..., N] or [..., 1, N], with b's batch axes.
    activation: "relu", "gelu", "gelu_tanh" or "silu".
    gated: whether the second half of the columns multiplies the activated first half, which leaves N / 2.
    residual: floats of the result's shape. It may be `out` itself.
    out_dtype: bfloat16, float16, float32 or FP8. By default it is out's type, else that of a floating a, else float32
        for NumPy and CuPy, else bfloat16.
    out_scale: a scalar that an FP8 result is divided by. Larger values saturate.
    out: an array to write the result to.
    accumulation: "accurate", "fast", or "invariant" for rows whose bits do not depend on their neighbours.
    format: "e4m3", "e5m2" or a pair: what uint8 operands hold.
    device: where host arrays are multiplied. By default a Hopper GPU if there is one, else the CPU.
    stream: a handle or a framework's stream. By default the framework's current one.
    """
    cdef Request request
    cdef Call call = read_operands(
        &request, MATMUL, a, b, scale_a, scale_b, bias, None, residual, out_scale, None, out, device, stream
    )
    parse_options(&request.options, activation, gated, accumulation)
    return multiply(call, &request, format, out_dtype, out)


def matmul_topk(
    a, b, k, scale_a=None, scale_b=None, *, bias=None, accumulation="accurate", format=None, device=None, stream=None
):
    """Returns the `k` largest results in each row of `matmul(a, b, bias=bias, out_dtype="float32")`, and their columns.

    Both are [..., M, k], in descending order. The values are float32, and the indices are int64, or int32 in JAX.
    NaN counts as largest, and ties go to the lower index. Memory does not grow with M x N.

    k: from 1 to 256, and at most N.
    accumulation: "fast" sums as "accurate" does.
    The other arguments are as in `matmul`, except that b cannot be a vector.
    """
    cdef Request request
    parse_best(&request.options, k, accumulation)
    cdef Call call = read_operands(
        &request, MATMUL, a, b, scale_a, scale_b, bias, None, None, None, None, None, device, stream
    )
    check_gemm(&request, format, "float32", FLOAT32)
    request.views[INDICES].tensor = dense_like(&request.views[OUT].tensor, call.framework.index_dtype)
    call.start()
    try:
        values, indices = call.new_result(&request.views[OUT].tensor), call.new_result(&request.views[INDICES].tensor)
        run_parts(call, &request)
    finally:
        call.finish()
    return call.publish(values), call.publish(indices)


def grouped_matmul(
    a, b, scale_a=None, scale_b=None, offsets=None, *, out=None, out_dtype=None, bias=None,
    activation=None, gated=False, residual=None, out_scale=None,
    accumulation="accurate", format=None, device=None, stream=None,
):
    """Multiplies each group by itself. Group g is `offsets[g - 1]:offsets[g]` of the axis that the shapes leave ragged.

    Along M: [M, K] by [G, K, N] gives [M, N]. Rows past the last offset are zero.
    Along K: [M, K] by [K, N] gives [G, M, N]. An empty group gives zeros, and floats are quantized group by group.
        scale_a may be [G, M], and scale_b and bias [G, N]. It takes no block scales.
    Along N: [G, M, K] by [K, N] gives [M, N]. Columns past the last offset are zero. It cannot be gated.

    offsets is int32 or int64 [G], and is read when the kernel runs. The rest is as in `matmul`.
    """
    cdef Request request
    cdef Call call = read_operands(
        &request, GROUPED_MATMUL, a, b, scale_a, scale_b, bias, offsets, residual, out_scale, None, out, device, stream
    )
    parse_options(&request.options, activation, gated, accumulation)
    return multiply(call, &request, format, out_dtype, out)


def linear(
    x, weight, weight_scale=None, bias=None, *, input_scale=None, amax_limit=None, rms_weight=None, rms_eps=1e-6,
    activation=None, gated=False, residual=None, out_dtype=None, out_scale=None, out=None,
    accumulation="accurate", format=None, device=None, stream=None,
):
    """Quantizes `x` [..., K] to e4m3 and multiplies it by the transpose of `weight` [N, K].

    weight: a Quantized, or FP8 data with weight_scale, or floats, which are quantized on every call.
    weight_scale: a scalar, [N] or [N, 1]. With a block scale, [ceil(N / 128), J] or [N, J], x is quantized by blocks.
    input_scale: a fixed scale for x. Without one, each row is scaled by its own maximum, capped at amax_limit.
    rms_weight, rms_eps: x is first replaced by `x * rsqrt(mean(x * x) + rms_eps) * rms_weight`.
    The result has x's dtype by default. The other arguments are as in `matmul`; format describes the weight.
    """
    cdef Request request
    cdef Call call = read_operands(
        &request, LINEAR, x, weight, input_scale, weight_scale, bias, None, residual, out_scale, rms_weight, out,
        device, stream
    )
    parse_options(&request.options, activation, gated, accumulation)
    parse_input_options(&request, amax_limit, rms_eps)
    return multiply(call, &request, format, out_dtype, out)


def add_and_linear(
    x, addend, weight, weight_scale=None, bias=None, *, rms_weight, rms_eps=1e-6, out_dtype=None, activation=None,
    gated=False, input_scale=None, device=None,
):
    """Returns `linear(total, ...)` and `total`, which is `x + addend`. On a GPU the kernel that normalizes also adds.

    addend: a contiguous array of x's shape and dtype. A row must have a multiple of 16 bytes.
    """
    cdef Request request
    cdef GemmProblem problem
    cdef View view
    cdef Call call = read_operands(
        &request, LINEAR, x, weight, input_scale, weight_scale, bias, None, None, None, rms_weight, None, device, None
    )
    read_next(call, &view, "addend", addend, REQUIRED)
    parse_options(&request.options, activation, gated, "accurate")
    parse_input_options(&request, None, rms_eps)
    check(call, &request, None, out_dtype)
    check_addend(&request, &view)
    cdef Tensor layout = dense_like(&view.tensor, view.tensor.dtype)
    call.start()
    try:
        guard_float64(call, &request)
        result, total = call.new_result(&request.views[OUT].tensor), call.new_result(&layout)
        fill_part(&problem, &request, 0)
        problem.addition = Addition(view.tensor.data, layout.data)
        run_gemm(call, &problem, roles_on_host(call, &request))
    finally:
        call.finish()
    return call.publish(result), call.publish(total)


def moe(
    x, gate_up, down, expert_ids, expert_weights, *, activation="silu", residual=None, out_dtype=None, out=None,
    accumulation="accurate", device=None, stream=None,
):
    """Sends each token of `x` [..., H] through the gated MLPs of its experts, and returns their weighted sum.

    gate_up, down: [E, 2I, H] with the gate first, and [E, H, I]. Each is a Quantized or a pair (data, scale), with a
        scale for each row, each expert or each block.
    expert_ids: int32 or int64 [..., top], which is read when the kernels run. An id outside [0, E) adds nothing.
    expert_weights: floats [..., top].
    residual: floats of x's shape, which are added last.
    out_dtype: bfloat16, float16 or float32. By default it is out's type, else x's.
    out: an array to write the result to. It may be x or the residual.
    The other arguments are as in `matmul`.
    """
    cdef Request request
    cdef list arguments = unpack_moe(&request, x, gate_up, down, expert_ids, expert_weights, residual, out)
    cdef Call call = read_moe(&request, arguments, device, stream)
    check_moe(&request, activation, accumulation, out_dtype)
    return run(call, &request, out)


def explain(
    a, b, scale_a=None, scale_b=None, offsets=None, *, out=None, out_dtype=None, bias=None,
    activation=None, gated=False, residual=None, out_scale=None,
    accumulation="accurate", format=None, device=None, stream=None,
):
    """Returns the `Plan` that `matmul` (or, with offsets, `grouped_matmul`) would follow. Runs nothing."""
    cdef GemmProblem problem
    cdef Request request
    cdef Call call = read_operands(
        &request, MATMUL, a, b, scale_a, scale_b, bias, offsets, residual, out_scale, None, out, device, stream
    )
    parse_options(&request.options, activation, gated, accumulation)
    check(call, &request, format, out_dtype)
    call.choose_device()
    split_batches(&request)
    fill_part(&problem, &request, 0)
    return explain_gemm(call, &problem, roles_on_host(call, &request))


cdef tuple new_quantized(
    Call call, QuantizeProblem* problem, const Tensor* x, const View* rms_weight, DType format, int reduced,
    int block_rows
):
    """Allocates the data and the scale, and fills in the problem that writes them."""
    cdef Tensor data = quantized_layout(x, format, reduced)
    cdef Tensor scale = scale_layout(x, reduced, block_rows)
    if call.framework.needs_dense_results:
        data = dense_like(x, format)
    results = call.new_result(&data), call.new_result(&scale)
    fill_quantize(problem, x, &data, &scale, rms_weight, reduced, block_rows)
    return results


def quantize(
    x, *, axis=-1, block=None, format="e4m3", amax_limit=None, rms_weight=None, rms_eps=1e-6, device=None, stream=None
):
    """Returns a Quantized: FP8 `data` and a float32 `scale`, such that `data * scale` approximates `x`.

    axis: the axis that shares a scale, which keeps it with size 1. None gives a single scale.
    block: (1, 128) or (128, 128), which gives a scale to each such block of the last two axes.
    amax_limit: caps the maximum that a scale is taken from; larger values saturate.
    rms_weight, rms_eps: x is first replaced by `x * rsqrt(mean(x * x) + rms_eps) * rms_weight`, along its last axis.
    """
    cdef View view, weight_view
    cdef QuantizeProblem problem
    cdef Call call = read_first(&view, "x", x, device, stream)
    read_next(call, &weight_view, "rms_weight", rms_weight, OPTIONAL)
    cdef int reduced = check_quantize(&view, axis, &weight_view)
    cdef DType dtype = parse_format(format)
    cdef Block parsed = parse_block(block)
    check_quantize_block(&view, parsed, reduced, dtype, &weight_view)
    problem.amax_limit, problem.rms_eps = parse_amax_limit(amax_limit), parse_rms_eps(rms_eps, rms_weight is not None)
    call.start()
    try:
        if came_as_float64(&view):
            guard_rows(call, &view, view.tensor.rank - 1 if reduced == ALL_AXES else reduced)
        data, scale = new_quantized(call, &problem, &view.tensor, &weight_view, dtype, reduced, parsed.rows)
        run_quantize(call, &problem, is_host_array(&weight_view))
    finally:
        call.finish()
    return pack(call.publish(data), call.publish(scale), format_name(dtype), spell_block(parsed))


def quantize_both_ways(x, *, device=None):
    """Returns the data and scale of `quantize(x)`, and then those of `quantize(x, axis=0)`, for a matrix.

    On a GPU that reads x twice, where the two calls would read it three times.
    """
    cdef View view, no_weight
    cdef QuantizeProblem[2] problems
    cdef Call call = read_first(&view, "x", x, device, None)
    read_next(call, &no_weight, "rms_weight", None, OPTIONAL)
    if view.tensor.rank != 2:
        raise ValueError(f"x has {view.tensor.rank} axes; it must be a matrix.")
    cdef int axis
    for axis in range(2):
        check_quantize(&view, axis, &no_weight)
        problems[axis].amax_limit, problems[axis].rms_eps = INFINITY, 0
    call.start()
    try:
        if came_as_float64(&view):
            guard_rows(call, &view, 1)
        results = new_quantized(call, &problems[1], &view.tensor, &no_weight, E4M3, 1, 0)
        results += new_quantized(call, &problems[0], &view.tensor, &no_weight, E4M3, 0, 0)
        run_quantize_both_ways(call, &problems[1], &problems[0])
    finally:
        call.finish()
    return tuple([call.publish(result) for result in results])


def dequantize(data, scale=None, *, out_dtype="float32", format=None, device=None, stream=None):
    """Returns `data * scale`. It takes a Quantized, or FP8 data and a scale.

    scale: a scalar, an array of data's rank that broadcasts, or a grid for blocks of 1x128, 128x1 or 128x128.
    """
    cdef View data_view, scale_view
    cdef DequantizeProblem problem
    cdef Packing packing
    data, scale = unpack(&packing, "data", data, "scale", scale)
    cdef Call call = read_first(&data_view, "data", data, device, stream)
    read_next(call, &scale_view, "scale", scale, SCALAR_ALLOWED | OPTIONAL)
    check_dequantize(&data_view, &scale_view, &packing, format)
    cdef DType dtype = FLOAT32 if out_dtype is None else parse_out_dtype(out_dtype, False)
    cdef Tensor layout = dense_like(&data_view.tensor, dtype)
    call.start()
    try:
        if came_as_float64(&scale_view):
            guard_rows(call, &scale_view, EACH_ELEMENT)
        result = call.new_result(&layout)
        fill_dequantize(&problem, &data_view.tensor, &scale_view.tensor, &layout, packing.block)
        run_dequantize(call, &problem, is_host_array(&scale_view))
    finally:
        call.finish()
    return call.publish(result)


def to_device(x, device="cuda"):
    """Returns `x` as a `DeviceArray`: a copy of a host array (float64 becomes float32), or a view of a GPU array.

    A Quantized gives a Quantized of DeviceArrays.
    """
    if isinstance(x, Quantized):
        return pack(*[array if is_number(array) else to_device(array, device) for array in x], x.format, x.block)
    cdef View view
    cdef Tensor layout
    cdef Storage storage
    cdef Call call = begin_call(&view, "x", x, device, None)
    if call.requested in (HOST, ANY_DEVICE):
        raise ValueError(f"device is {device!r}; it must be a GPU, such as 'cuda' or 'cuda:1'.")
    check_transferable(&view)
    if isinstance(x, DeviceArray):
        return x
    call.start()
    if call.home == HOST:
        if came_as_float64(&view):
            guard_rows(call, &view, view.tensor.rank - 1)
        layout = upload_layout(&view.tensor, False)
        storage = allocate_storage(call.device, &layout, NULL)
        upload(call.device, &view.tensor, &layout, NULL)
        return wrap(storage, &layout, True)
    storage = borrow_storage(call.device, (x, call.inputs and list(call.inputs)))
    call.keep(storage, True)
    call.finish()
    return wrap(storage, &view.tensor, view.writable)
