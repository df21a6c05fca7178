from fp8mm._ops.request cimport Request

cdef int check_moe(Request* request, activation, accumulation, out_dtype) except -1
