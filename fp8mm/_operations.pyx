"""The public operations. Each reads its arguments, checks them, fills in a problem and runs it."""

from cpython.object cimport PyObject

from fp8mm._backends cimport explain_gemm, run_dequantize, run_gemm, run_quantize
from fp8mm._call cimport ONLY_ARRAY, OR_NONE, OR_NUMBER, WRITTEN, Call, begin_call
from fp8mm._checks cimport (
    check_dequantize,
    check_gemm,
    check_host_offsets,
    check_out,
    check_quantize,
    check_transferable,
    choose_out_dtype,
)
from fp8mm._device_array cimport DeviceArray, wrap
from fp8mm._fast_entry cimport MAX_PARAMETERS, FastEntry, fast_entry
from fp8mm._fill cimport (
    GemmViews,
    dense_like,
    fill_dequantize,
    fill_gemm,
    fill_quantize,
    gemm_result_layout,
    quantized_layout,
    scale_layout,
)
from fp8mm._frameworks cimport framework_of
from fp8mm._options cimport (
    ANY_DEVICE,
    parse_accumulation,
    parse_activation,
    parse_amax_limit,
    parse_format,
    parse_input_limit,
    parse_out_dtype,
)
from fp8mm._problem cimport DequantizeProblem, DType, GemmProblem, QuantizeProblem, Tensor
from fp8mm._storage cimport Storage, allocate_storage, borrow_storage, upload, upload_layout
from fp8mm._views cimport ABSENT, HOST, View


cdef struct Gemm:
    GemmViews views
    GemmProblem problem
    Tensor result


cdef Call read_operands(Gemm* gemm, a, b, scale_a, scale_b, offsets, bint is_grouped, device, stream):
    cdef GemmViews* views = &gemm.views
    cdef Call call = begin_call(&views.a, "a", a, device, stream)
    views.is_linear = False
    call.read(&views.b, "b", b, ONLY_ARRAY)
    call.read(&views.scale_a, "scale_a", scale_a, OR_NUMBER)
    call.read(&views.scale_b, "scale_b", scale_b, OR_NUMBER)
    call.read(&views.offsets, "offsets", offsets, ONLY_ARRAY if is_grouped else OR_NONE)
    gemm.problem.input_scaling.amax_limit = parse_amax_limit(None)
    return call


cdef int read_options(Call call, Gemm* gemm, bias, activation, out_dtype, out, accumulation, format) except -1:
    """Reads what all the products share, and runs every check."""
    cdef GemmViews* views = &gemm.views
    call.read(&views.bias, "bias", bias, OR_NONE)
    call.read(&views.out, "out", out, OR_NONE | WRITTEN)
    gemm.problem.activation = parse_activation(activation)
    gemm.problem.accumulation = parse_accumulation(accumulation)
    check_gemm(views, format)
    gemm.result = gemm_result_layout(views, choose_out_dtype(views, out_dtype, call.framework.default_dtype))
    if out is not None:
        check_out(views, &gemm.result)
        gemm.result = views.out.tensor
    if views.offsets.form != ABSENT and call.home == HOST:
        check_host_offsets(views)
    return 0


cdef object multiply(Call call, Gemm* gemm, out):
    call.start()
    try:
        result = call.new_result(&gemm.result) if out is None else None
        fill_gemm(&gemm.problem, &gemm.views, &gemm.result)
        run_gemm(call, &gemm.problem)
    finally:
        call.finish()
    if out is None:
        return call.publish(result)
    framework_of(out).note_overwritten(out)
    return out


cdef object run_matmul(
    a, b, scale_a, scale_b, bias, activation, out_dtype, out, accumulation, format, device, stream
):
    cdef Gemm gemm
    cdef Call call = read_operands(&gemm, a, b, scale_a, scale_b, None, False, device, stream)
    read_options(call, &gemm, bias, activation, out_dtype, out, accumulation, format)
    return multiply(call, &gemm, out)


# The same function, for arguments whose references the caller holds.
ctypedef object (*BorrowingMatmul)(
    PyObject*, PyObject*, PyObject*, PyObject*, PyObject*, PyObject*, PyObject*, PyObject*, PyObject*, PyObject*,
    PyObject*, PyObject*
)


cdef object enter_matmul(PyObject* _module, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    cdef (PyObject*)[MAX_PARAMETERS] given
    if not matmul_entry.bind(arguments, count, keywords, given):
        return matmul_entry.forward(arguments, count, keywords)
    return (<BorrowingMatmul>run_matmul)(
        given[0], given[1], given[2], given[3], given[4], given[5], given[6], given[7], given[8], given[9], given[10],
        given[11],
    )


cdef FastEntry matmul_entry = fast_entry(enter_matmul)


@matmul_entry
def matmul(
    a, b, scale_a, scale_b, *, bias=None,
    activation=None, out_dtype=None, out=None, accumulation="accurate", format=None, device=None, stream=None,
):
    """Computes `activation((a @ b) * scale_b * scale_a + bias)` from FP8 operands, as an array of `a`'s kind.

    a, b: [..., M, K] and [K, N], or [B, M, K] and [B, K, N]; e4m3fn or e5m2, any strides.
    scale_a: a scalar, [..., M] or [..., M, 1].
    scale_b: a scalar, [N] or [1, N]. For 3-D b: a scalar, [B, N], [B, 1, N] or [B, 1, 1].
    bias: [N] or [1, N]. For 3-D b: [B, N] or [B, 1, N].
    activation: "relu", "gelu", "gelu_tanh" or "silu".
    out_dtype: bfloat16, float16 or float32. By default out's, else float32 for NumPy and CuPy, else bfloat16.
    out: an array to write the result to.
    accumulation: "accurate", "fast", or "invariant" for rows whose bits do not depend on their neighbours.
    format: "e4m3", "e5m2" or a pair: what uint8 operands hold.
    device: where host arrays are multiplied. By default a Hopper GPU if there is one, else the CPU.
    stream: a handle or a framework's stream. By default the framework's current one.
    """
    return run_matmul(a, b, scale_a, scale_b, bias, activation, out_dtype, out, accumulation, format, device, stream)


def grouped_matmul(
    a, b, scale_a, scale_b, offsets, *, bias=None,
    activation=None, out_dtype=None, out=None, accumulation="accurate", format=None, device=None, stream=None,
):
    """Multiplies rows `offsets[g - 1]:offsets[g]` of `a` [M, K] by `b[g]` [K, N]. Rows past the last offset are zero.

    offsets is int32 [G], and is read when the kernel runs. The other arguments are as in `matmul` with 3-D b.
    """
    cdef Gemm gemm
    cdef Call call = read_operands(&gemm, a, b, scale_a, scale_b, offsets, True, device, stream)
    read_options(call, &gemm, bias, activation, out_dtype, out, accumulation, format)
    return multiply(call, &gemm, out)


def linear(
    x, weight, weight_scale, bias=None, *, input_scale=None, amax_limit=None,
    activation=None, out_dtype=None, out=None, accumulation="accurate", format=None, device=None, stream=None,
):
    """Quantizes `x` [..., K] to e4m3 and multiplies it by the transpose of the FP8 `weight` [N, K].

    weight_scale: a scalar, [N] or [N, 1].
    input_scale: a fixed scale for x. Without one, each row is scaled by its own maximum, capped at amax_limit.
    The result has x's dtype by default. The other arguments are as in `matmul`; format describes the weight.
    """
    cdef Gemm gemm
    cdef GemmViews* views = &gemm.views
    cdef Call call = begin_call(&views.a, "x", x, device, stream)
    views.is_linear = True
    call.read(&views.b, "weight", weight, ONLY_ARRAY)
    call.read(&views.scale_a, "input_scale", input_scale, OR_NUMBER | OR_NONE)
    call.read(&views.scale_b, "weight_scale", weight_scale, OR_NUMBER)
    call.read(&views.offsets, "offsets", None, OR_NONE)
    gemm.problem.input_scaling.amax_limit = parse_input_limit(amax_limit, input_scale)
    read_options(call, &gemm, bias, activation, out_dtype, out, accumulation, format)
    return multiply(call, &gemm, out)


def explain(
    a, b, scale_a, scale_b, offsets=None, *, bias=None,
    activation=None, out_dtype=None, out=None, accumulation="accurate", format=None, device=None, stream=None,
):
    """Returns the `Plan` that `matmul` (or, with offsets, `grouped_matmul`) would follow. Runs nothing."""
    cdef Gemm gemm
    cdef Call call = read_operands(&gemm, a, b, scale_a, scale_b, offsets, False, device, stream)
    read_options(call, &gemm, bias, activation, out_dtype, out, accumulation, format)
    call.choose_device()
    fill_gemm(&gemm.problem, &gemm.views, &gemm.result)
    return explain_gemm(call, &gemm.problem)


def quantize(x, *, axis=-1, format="e4m3", amax_limit=None, device=None, stream=None):
    """Returns FP8 `data` and a float32 `scale` such that `data * scale` approximates `x`.

    axis: the axis that shares a scale, which keeps it with size 1. None gives a single scale.
    amax_limit: caps the maximum that a scale is taken from; larger values saturate.
    """
    cdef View view
    cdef QuantizeProblem problem
    cdef Call call = begin_call(&view, "x", x, device, stream)
    cdef int reduced = check_quantize(&view, axis)
    cdef DType dtype = parse_format(format)
    problem.amax_limit = parse_amax_limit(amax_limit)
    cdef Tensor scale_tensor = scale_layout(&view.tensor, reduced)
    cdef Tensor data_tensor = quantized_layout(&view.tensor, dtype, reduced)
    if call.framework.needs_dense_results:
        data_tensor = dense_like(&view.tensor, dtype)
    call.start()
    try:
        data = call.new_result(&data_tensor)
        scale = call.new_result(&scale_tensor)
        fill_quantize(&problem, &view.tensor, &data_tensor, &scale_tensor, reduced)
        run_quantize(call, &problem)
    finally:
        call.finish()
    return call.publish(data), call.publish(scale)


def dequantize(data, scale, *, out_dtype="float32", format=None, device=None, stream=None):
    """Returns `data * scale`. The scale is a scalar, or has data's rank and broadcasts to it."""
    cdef View data_view, scale_view
    cdef DequantizeProblem problem
    cdef Call call = begin_call(&data_view, "data", data, device, stream)
    call.read(&scale_view, "scale", scale, OR_NUMBER)
    check_dequantize(&data_view, &scale_view, format)
    cdef Tensor layout = dense_like(&data_view.tensor, parse_out_dtype("float32" if out_dtype is None else out_dtype))
    call.start()
    try:
        result = call.new_result(&layout)
        fill_dequantize(&problem, &data_view.tensor, &scale_view, &layout)
        run_dequantize(call, &problem)
    finally:
        call.finish()
    return call.publish(result)


def to_device(x, device="cuda"):
    """Returns `x` as a `DeviceArray`: a copy of a host array (float64 becomes float32), or a view of a GPU array."""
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
        layout = upload_layout(&view.tensor, False)
        storage = allocate_storage(call.device, &layout, NULL)
        upload(call.device, &view.tensor, &layout, NULL)
        return wrap(storage, &layout, True)
    storage = borrow_storage(call.device, (x, call.inputs and list(call.inputs)))
    call.keep(storage, True)
    call.finish()
    return wrap(storage, &view.tensor, view.writable)
