from fp8mm._base.problem cimport GemmOptions
from fp8mm._base.tensor cimport DType
from fp8mm._ops.blocks cimport Block
from fp8mm._ops.request cimport Request

cdef double DEFAULT_RMS_EPS

cdef DType parse_format(object format) except <DType>-1
cdef str format_name(DType dtype)
cdef Block parse_block(object block) except *
cdef tuple spell_block(Block block)
cdef DType parse_out_dtype(object out_dtype, bint may_be_fp8) except <DType>-1
cdef float parse_amax_limit(object amax_limit) except -1
cdef float parse_rms_eps(object rms_eps, bint has_rms_weight) except -1
cdef int parse_options(GemmOptions* options, activation, gated, accumulation) except -1
cdef int parse_best(GemmOptions* options, k, accumulation) except -1
cdef int parse_input_options(Request* request, amax_limit, rms_eps) except -1
cdef dict spell_options(const GemmOptions* options)
