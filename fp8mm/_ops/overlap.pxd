from fp8mm._arrays.views cimport View
from fp8mm._base.tensor cimport Span, Tensor
from fp8mm._ops.request cimport Request

cdef int check_disjoint(const Tensor* out, Span out_span, const View* view) except -1
cdef Span check_writable(const View* view) except *
cdef int check_out(const Request* request) except -1
