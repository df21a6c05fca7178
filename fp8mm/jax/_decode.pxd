from fp8mm._base.problem cimport GemmProblem, QuantizeProblem
from fp8mm._base.tensor cimport Tensor
from fp8mm._ops.request cimport Request
from fp8mm.jax cimport _ffi as xla


cdef enum:
    MOE_INPUTS = 8


# After a fault, further reads give zeros, so that a series of them is checked once.
cdef struct Decoder:
    const xla.XlaCallFrame* frame
    bint on_host
    const char* fault
    int arguments_read
    int results_read


cdef Decoder start_decoding(const xla.XlaCallFrame* frame, bint on_host) noexcept nogil
cdef Tensor next_result(Decoder* decoder) noexcept nogil
cdef void put_depth_last(Request* request) noexcept nogil
cdef bint decode_gemm(Decoder* decoder, Request* request) noexcept nogil
cdef int moe_input(int position) noexcept nogil
cdef bint decode_moe(Decoder* decoder, GemmProblem* problem) noexcept nogil
cdef bint decode_quantize(Decoder* decoder, QuantizeProblem* problem) noexcept nogil
cdef void* place_in(const Tensor* scratch, size_t needed) noexcept nogil
