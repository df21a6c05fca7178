from libc.stdint cimport int64_t

from fp8mm._arrays.views cimport View
from fp8mm._base.tensor cimport BFLOAT16, FLOAT16, FLOAT32, DType, element_count


cdef inline bint is_output_type(DType dtype) noexcept:
    return dtype in (BFLOAT16, FLOAT16, FLOAT32)


cdef inline bint is_scalar(const View* view) noexcept:
    return element_count(&view.tensor) == 1


cdef inline bint has_shape(const View* view, int rank, int64_t first, int64_t second=0, int64_t third=0) noexcept:
    cdef const int64_t* shape = &view.tensor.shape[0]
    if view.tensor.rank != rank:
        return False
    return shape[0] == first and (rank < 2 or shape[1] == second) and (rank < 3 or shape[2] == third)


cdef str shape_text(const View* view)
cdef str cast_advice(const View* view, str ordinary)
cdef int refuse_shape(const View* view, const View* owner, str allowed, str fix) except -1
cdef int check_same_shape(const View* view, const View* owner) except -1
cdef int check_limit(const View* view, str what, int64_t size, int64_t limit) except -1
cdef int check_floating(const View* view) except -1
cdef int check_fp8(View* view, object format) except -1
