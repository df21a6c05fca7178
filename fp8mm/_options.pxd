from libc.stdint cimport uintptr_t

from fp8mm._problem cimport Accumulation, Activation, DType


cdef enum:  # what `device` can ask for, besides HOST and an ordinal
    ANY_DEVICE = -3
    ANY_GPU = -2


cdef bint is_number(object value) except -1
cdef Activation parse_activation(object activation) except <Activation>-1
cdef Accumulation parse_accumulation(object accumulation) except <Accumulation>-1
cdef object activation_name(Activation activation)
cdef object accumulation_name(Accumulation accumulation)
cdef DType parse_format(object format) except <DType>-1
cdef DType parse_out_dtype(object out_dtype) except <DType>-1
cdef float parse_amax_limit(object amax_limit) except -1
cdef float parse_input_limit(object amax_limit, object input_scale) except -1
cdef int parse_device(object device) except? -1
cdef uintptr_t parse_stream(object stream) except? 1
