from libc.stdint cimport int64_t

from fp8mm._base.problem cimport GemmProblem
from fp8mm._ops.request cimport Request

# Rearranges the views of a checked request, and returns how many parts `fill_part` makes of it.
cdef int64_t split_batches(Request* request) noexcept nogil
cdef void fill_part(GemmProblem* problem, const Request* request, int64_t part) noexcept nogil
