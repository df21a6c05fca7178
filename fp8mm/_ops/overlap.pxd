from fp8mm._ops.request cimport Request

cdef int check_out(const Request* request) except -1
