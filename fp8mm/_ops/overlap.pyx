# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Checks that `out` may be written: it must share no memory with itself or with an input."""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from fp8mm._arrays.views cimport View, as_numpy, shape_of, strides_of
from fp8mm._base.operands cimport OUT, PER_RESULT, A, is_written, operand
from fp8mm._base.tensor cimport MAX_RANK, Span, Tensor, axes_by_stride, is_same_array, span_of
from fp8mm._ops.request cimport MOE, role_count

cdef enum:
    OVERLAP_EFFORT = 100000  # NumPy may try this many candidates before two views count as overlapping.


cdef bint may_overlap_itself(const Tensor* tensor) noexcept:
    cdef int[MAX_RANK] axes
    cdef int64_t reach = 0, stride
    cdef int position
    for position in range(axes_by_stride(tensor, axes)):
        stride = llabs(tensor.strides[axes[position]])
        if stride <= reach:
            return True
        reach += stride * (tensor.shape[axes[position]] - 1)
    return False


cdef bint share_elements(const Tensor* first, const Tensor* second) except -1:
    """Tells interleaved slices of one buffer from a true overlap. Reads no memory, so device addresses are safe."""
    import numpy

    try:
        return numpy.shares_memory(as_numpy(first), as_numpy(second), OVERLAP_EFFORT)
    except numpy.exceptions.TooHardError:
        return True


cdef int check_disjoint(const Tensor* out, Span out_span, const View* view) except -1:
    cdef Span span = span_of(&view.tensor)
    cdef int64_t gap = (view.tensor.data + span.start) - (out.data + out_span.start)
    if -span.size < gap < out_span.size and share_elements(out, &view.tensor):
        raise ValueError(f"out overlaps {view.name} in memory; it must share none with an input. Pass another array.")
    return 0


cdef Span check_writable(const View* view) except *:
    cdef const Tensor* out = &view.tensor
    if not view.writable:
        raise TypeError("out is read-only or immutable; it must be writable. Leave it out to get a new array.")
    cdef Span span = span_of(out)
    if span.size and may_overlap_itself(out):
        raise ValueError(
            f"out has shape {shape_of(out)} and strides {strides_of(out, 1)}, so it overlaps itself; each element "
            "needs its own memory. Pass an array that is not broadcast."
        )
    return span


cdef int check_out(const Request* request) except -1:
    cdef int role
    cdef bint may_be_out
    cdef const Tensor* out = &request.views[OUT].tensor
    cdef Span span = check_writable(&request.views[OUT])
    if span.size == 0:
        return 0
    for role in range(role_count(request.entry)):
        if request.views[role].tensor.data == NULL or is_written(role):
            continue
        # Each element of the result is read from such an input before it is written, so the two may be one array.
        may_be_out = operand(role).shape == PER_RESULT or (role == A and request.entry == MOE)
        if not (may_be_out and is_same_array(out, &request.views[role].tensor)):
            check_disjoint(out, span, &request.views[role])
    return 0
