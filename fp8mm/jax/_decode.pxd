# From XLA's call frame to a problem. The arguments were checked when the call was traced.
#
# A product takes a, b as [..., N, K], scale_a, scale_b, bias and offsets, less those that its attributes say are
# absent, and gives the result and scratch. Quantization takes x with the reduced axis last, and gives the data, the
# scale and scratch. All buffers are dense. Exported programs hold this layout: rename the targets to change it.

from libc.stdint cimport int32_t, uintptr_t
from libc.string cimport memcmp, memset, strlen

from fp8mm._fill cimport ALL_AXES, GemmViews, fill_gemm, fill_quantize
from fp8mm._problem cimport (
    FLOAT32,
    FLOAT64,
    MAX_RANK,
    OTHER_DTYPE,
    Accumulation,
    Activation,
    DType,
    GemmProblem,
    QuantizeProblem,
    Tensor,
)
from fp8mm._rows cimport SCRATCH_ALIGNMENT
from fp8mm._tensor cimport make_dense, swap_axes
from fp8mm._views cimport ARRAY, View
from fp8mm.jax cimport _ffi as xla


# After a fault, further reads give zeros, so that a series of them is checked once.
cdef struct Decoder:
    const xla.XlaCallFrame* frame
    bint on_host
    const char* fault
    int arguments_read
    int results_read


cdef inline Decoder start_decoding(const xla.XlaCallFrame* frame, bint on_host) noexcept nogil:
    return Decoder(frame, on_host, NULL, 0, 0)


cdef inline DType dtype_of(int code) noexcept nogil:
    # In the order of DType.
    cdef int[8] codes = [
        xla.XLA_F8E4M3FN, xla.XLA_F8E5M2, xla.XLA_BF16, xla.XLA_F16, xla.XLA_F32, xla.XLA_F64, xla.XLA_U8, xla.XLA_S32
    ]
    cdef int index
    for index in range(<int>OTHER_DTYPE):
        if codes[index] == code:
            return <DType>index
    return OTHER_DTYPE


cdef inline void note_mismatch(Decoder* decoder) noexcept nogil:
    if decoder.fault == NULL:
        decoder.fault = "This call was not traced by this version of fp8mm.jax. Trace or export it again."


cdef inline Tensor next_buffer(Decoder* decoder, const xla.XlaBuffers* buffers, int* position) noexcept nogil:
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


cdef inline Tensor next_argument(Decoder* decoder) noexcept nogil:
    return next_buffer(decoder, &decoder.frame.args, &decoder.arguments_read)


cdef inline Tensor next_result(Decoder* decoder) noexcept nogil:
    return next_buffer(decoder, &decoder.frame.rets, &decoder.results_read)


cdef inline const void* find_scalar(Decoder* decoder, const char* name, int dtype) noexcept nogil:
    cdef const xla.XlaAttributes* attributes = &decoder.frame.attrs
    cdef const xla.XlaScalar* scalar
    cdef size_t length = strlen(name)
    cdef int index
    for index in range(attributes.size):
        if attributes.names[index].len == length and memcmp(attributes.names[index].ptr, name, length) == 0:
            scalar = <const xla.XlaScalar*>attributes.attrs[index]
            if attributes.types[index] == xla.XLA_SCALAR_ATTRIBUTE and scalar.dtype == dtype:
                return scalar.value
    note_mismatch(decoder)
    return NULL


cdef inline int int_attribute(Decoder* decoder, const char* name) noexcept nogil:
    cdef const int32_t* value = <const int32_t*>find_scalar(decoder, name, xla.XLA_S32)
    return 0 if value == NULL else value[0]


cdef inline float float_attribute(Decoder* decoder, const char* name) noexcept nogil:
    cdef const float* value = <const float*>find_scalar(decoder, name, xla.XLA_F32)
    return 0 if value == NULL else value[0]


cdef inline void read_view(Decoder* decoder, View* view, bint is_present) noexcept nogil:
    view.tensor.dtype = FLOAT32
    if is_present:
        view.form = ARRAY
        view.tensor = next_argument(decoder)


cdef inline bint decode_gemm(Decoder* decoder, GemmViews* views, GemmProblem* problem) noexcept nogil:
    memset(views, 0, sizeof(GemmViews))
    views.is_linear = int_attribute(decoder, "is_linear")
    read_view(decoder, &views.a, True)
    read_view(decoder, &views.b, True)
    read_view(decoder, &views.scale_a, int_attribute(decoder, "has_scale_a"))
    read_view(decoder, &views.scale_b, True)
    read_view(decoder, &views.bias, int_attribute(decoder, "has_bias"))
    read_view(decoder, &views.offsets, int_attribute(decoder, "has_offsets"))
    read_view(decoder, &views.out, False)
    cdef Tensor out = next_result(decoder)
    problem.activation = <Activation>int_attribute(decoder, "activation")
    problem.accumulation = <Accumulation>int_attribute(decoder, "accumulation")
    problem.input_scaling.amax_limit = float_attribute(decoder, "amax_limit")
    if views.b.tensor.rank < 2:
        note_mismatch(decoder)
    if decoder.fault != NULL:
        return False
    if not views.is_linear:
        swap_axes(&views.b.tensor, views.b.tensor.rank - 2, views.b.tensor.rank - 1)
    fill_gemm(problem, views, &out)
    return True


cdef inline bint decode_quantize(Decoder* decoder, QuantizeProblem* problem) noexcept nogil:
    cdef Tensor x = next_argument(decoder)
    cdef Tensor data = next_result(decoder)
    cdef Tensor scale = next_result(decoder)
    problem.amax_limit = float_attribute(decoder, "amax_limit")
    fill_quantize(problem, &x, &data, &scale, ALL_AXES if scale.rank == 0 else x.rank - 1)
    return decoder.fault == NULL


cdef inline void* decode_scratch(Decoder* decoder, size_t needed) noexcept nogil:
    """NULL if too little was set aside, as when the call was traced without a GPU: the launcher then finds its own."""
    cdef Tensor scratch = next_result(decoder)
    cdef size_t gap = -<uintptr_t>scratch.data % <size_t>SCRATCH_ALIGNMENT
    return scratch.data + gap if gap + needed <= <size_t>scratch.shape[0] else NULL
