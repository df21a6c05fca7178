"""Turns XLA's call frame into a problem. The arguments were checked when the call was traced.

A product takes its inputs in the order of their roles, with b as [..., N, K], and gives the result and scratch. An
operand is left out where its attribute `has_NAME` is 0, or where it is optional and has no such attribute.
For groups along K, a floating a or b has K as its first axis, which is how it is quantized fastest.
With the attribute `best`, the indices come between the result and scratch.
Quantization takes x with the reduced axis last, then perhaps rms_weight, and gives the data, the scale and scratch.
With the attribute `transposes`, the last two axes of x, but not those of the results, are swapped.
A mixture of experts takes its inputs in the order of `moe_input`, and gives the result and scratch.
All buffers are dense. A block scale of b is transposed as b is.
Exported programs hold this layout, so it may gain optional operands and attributes, and must not change otherwise.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uintptr_t
from libc.string cimport memcmp, memset, strlen

from fp8mm._arrays.views cimport ARRAY, View, clear_view
from fp8mm._base.operands cimport (
    DOWN, EXPERT_IDS, EXPERT_WEIGHTS, INDICES, OPERAND_COUNT, OPTIONAL, OUT, RESIDUAL, RMS_WEIGHT, SCALE_B, SCALE_DOWN,
    A, B, operand
)
from fp8mm._base.problem cimport (
    ACCURATE, ALONG_K, NO_ACTIVATION, Accumulation, Activation, GemmOptions, QuantizeProblem
)
from fp8mm._base.tensor cimport FLOAT64, MAX_RANK, OTHER_DTYPE, DType, Tensor, is_fp8, make_dense, swap_axes
from fp8mm._launch.arena cimport SCRATCH_ALIGNMENT
from fp8mm._ops.quantization cimport ALL_AXES, fill_quantize
from fp8mm._ops.request cimport MATMUL, MOE, Request, fill_gemm, grouping_of
from fp8mm.jax cimport _ffi as xla


cdef Decoder start_decoding(const xla.XlaCallFrame* frame, bint on_host) noexcept nogil:
    return Decoder(frame, on_host, NULL, 0, 0)


cdef DType dtype_of(int code) noexcept nogil:
    # These are in the order of DType.
    cdef int[9] codes = [
        xla.XLA_F8E4M3FN, xla.XLA_F8E5M2, xla.XLA_BF16, xla.XLA_F16, xla.XLA_F32, xla.XLA_F64, xla.XLA_U8, xla.XLA_S32,
        xla.XLA_S64,
    ]
    cdef int index
    for index in range(<int>OTHER_DTYPE):
        if codes[index] == code:
            return <DType>index
    return OTHER_DTYPE


cdef void note_mismatch(Decoder* decoder) noexcept nogil:
    if decoder.fault == NULL:
        decoder.fault = "This call was not traced by this version of fp8mm.jax. Trace or export it again."


cdef Tensor next_buffer(Decoder* decoder, const xla.XlaBuffers* buffers, int* position) noexcept nogil:
    cdef Tensor tensor
    cdef int axis
    memset(&tensor, 0, sizeof(tensor))
    if position[0] >= buffers.size or buffers.buffers[position[0]].rank > MAX_RANK:
        note_mismatch(decoder)
        return tensor
    cdef const xla.XlaBuffer* buffer = buffers.buffers[position[0]]
    position[0] += 1
    tensor.data, tensor.dtype, tensor.rank = <char*>buffer.data, dtype_of(buffer.dtype), buffer.rank
    for axis in range(tensor.rank):
        tensor.shape[axis] = buffer.dims[axis]
    make_dense(&tensor)
    if tensor.dtype == OTHER_DTYPE:
        note_mismatch(decoder)
    elif tensor.dtype == FLOAT64 and not decoder.on_host:
        decoder.fault = "An argument has dtype float64, which fp8mm takes only on the CPU. Cast it to float32."
    return tensor


cdef Tensor next_argument(Decoder* decoder) noexcept nogil:
    return next_buffer(decoder, &decoder.frame.args, &decoder.arguments_read)


cdef Tensor next_result(Decoder* decoder) noexcept nogil:
    return next_buffer(decoder, &decoder.frame.rets, &decoder.results_read)


cdef const void* find_scalar(Decoder* decoder, const char* prefix, const char* name, int dtype) noexcept nogil:
    """Finds the attribute whose name is the two strings joined, or returns NULL if there is none."""
    cdef const xla.XlaAttributes* attributes = &decoder.frame.attrs
    cdef const xla.XlaScalar* scalar
    cdef size_t split = strlen(prefix), length = strlen(name)
    cdef const char* key
    cdef int index
    for index in range(attributes.size):
        key = attributes.names[index].ptr
        if attributes.names[index].len != split + length:
            continue
        if memcmp(key, prefix, split) or memcmp(key + split, name, length):
            continue
        scalar = <const xla.XlaScalar*>attributes.attrs[index]
        if attributes.types[index] == xla.XLA_SCALAR_ATTRIBUTE and scalar.dtype == dtype:
            return scalar.value
        note_mismatch(decoder)
    return NULL


cdef int int_attribute(Decoder* decoder, const char* prefix, const char* name, int default) noexcept nogil:
    cdef const int32_t* value = <const int32_t*>find_scalar(decoder, prefix, name, xla.XLA_S32)
    return default if value == NULL else value[0]


cdef float float_attribute(Decoder* decoder, const char* name, float default) noexcept nogil:
    cdef const float* value = <const float*>find_scalar(decoder, "", name, xla.XLA_F32)
    return default if value == NULL else value[0]


cdef void decode_input(Decoder* decoder, View* view, int role) noexcept nogil:
    clear_view(view, operand(role).name, False)
    if int_attribute(decoder, "has_", view.name, not operand(role).traits & OPTIONAL):
        view.form, view.tensor = ARRAY, next_argument(decoder)


cdef GemmOptions decode_options(Decoder* decoder) noexcept nogil:
    return GemmOptions(
        activation=<Activation>int_attribute(decoder, "", "activation", NO_ACTIVATION),
        gated=int_attribute(decoder, "", "gated", False),
        accumulation=<Accumulation>int_attribute(decoder, "", "accumulation", ACCURATE),
        amax_limit=float_attribute(decoder, "amax_limit", INFINITY),
        rms_eps=float_attribute(decoder, "rms_eps", 0),
        best=int_attribute(decoder, "", "best", 0),
    )


cdef void put_depth_last(Request* request) noexcept nogil:
    """Transposes the views of the floats of groups along K."""
    cdef int role
    for role in range(A, B + 1):
        if not is_fp8(request.views[role].tensor.dtype):
            swap_axes(&request.views[role].tensor, 0, 1)


cdef bint decode_gemm(Decoder* decoder, Request* request) noexcept nogil:
    cdef int role
    request.entry, request.b_is_transposed = MATMUL, True
    request.block_columns = int_attribute(decoder, "", "block_columns", 0)
    for role in range(OUT):
        decode_input(decoder, &request.views[role], role)
    request.views[OUT].form, request.views[OUT].tensor = ARRAY, next_result(decoder)
    request.options = decode_options(decoder)
    clear_view(&request.views[INDICES], operand(INDICES).name, True)
    if request.options.best:
        request.views[INDICES].tensor = next_result(decoder)
    if decoder.arguments_read != decoder.frame.args.size or request.views[B].tensor.rank == 0:
        note_mismatch(decoder)
    elif grouping_of(request) == ALONG_K:
        put_depth_last(request)
    return decoder.fault == NULL


cdef int moe_input(int position) noexcept nogil:
    """Returns the role of an input of a mixture of experts."""
    cdef int[MOE_INPUTS] roles = [A, B, SCALE_B, DOWN, SCALE_DOWN, EXPERT_IDS, EXPERT_WEIGHTS, RESIDUAL]
    return roles[position]


cdef bint decode_moe(Decoder* decoder, GemmProblem* problem) noexcept nogil:
    cdef Request request
    cdef int role, position
    request.entry, request.b_is_transposed = MOE, True
    for role in range(OPERAND_COUNT):
        clear_view(&request.views[role], operand(role).name, False)
    for position in range(MOE_INPUTS):
        decode_input(decoder, &request.views[moe_input(position)], moe_input(position))
    request.views[OUT].tensor = next_result(decoder)
    request.block_columns = int_attribute(decoder, "gate_up_", "block_columns", 0)
    request.down_block_columns = int_attribute(decoder, "down_", "block_columns", 0)
    request.options = decode_options(decoder)
    if decoder.arguments_read != decoder.frame.args.size:
        note_mismatch(decoder)
    if decoder.fault == NULL:
        fill_gemm(problem, &request)
    return decoder.fault == NULL


cdef bint decode_quantize(Decoder* decoder, QuantizeProblem* problem) noexcept nogil:
    cdef Tensor x = next_argument(decoder)
    cdef Tensor data = next_result(decoder)
    cdef Tensor scale = next_result(decoder)
    problem.amax_limit = float_attribute(decoder, "amax_limit", INFINITY)
    problem.rms_eps = float_attribute(decoder, "rms_eps", 0)
    if int_attribute(decoder, "", "transposes", False) and x.rank > 1:
        swap_axes(&x, x.rank - 2, x.rank - 1)
    cdef View rms_weight
    decode_input(decoder, &rms_weight, RMS_WEIGHT)
    cdef int reduced = ALL_AXES if scale.rank == 0 else x.rank - 1
    fill_quantize(problem, &x, &data, &scale, &rms_weight, reduced, int_attribute(decoder, "", "block_rows", 0))
    return decoder.fault == NULL


cdef void* place_in(const Tensor* scratch, size_t needed) noexcept nogil:
    """Returns NULL if the version that traced the call set too little aside. The launcher then finds its own."""
    cdef size_t gap = -<uintptr_t>scratch.data % <size_t>SCRATCH_ALIGNMENT
    return scratch.data + gap if gap + needed <= <size_t>scratch.shape[0] else NULL
