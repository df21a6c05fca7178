# From checked views to problem structs. Nothing here can fail or needs the GIL.

from libc.stdint cimport int64_t

from fp8mm._problem cimport (
    BATCHED,
    DENSE,
    FLOAT32,
    GROUPED,
    DequantizeProblem,
    DType,
    Factor,
    GemmProblem,
    QuantizeProblem,
    Tensor,
)
from fp8mm._tensor cimport element_count, make_dense, move_axis_last, padded_pitch, raise_rank, swap_axes
from fp8mm._views cimport ABSENT, View


cdef struct GemmViews:
    bint is_linear  # a is quantized on the way, and b is [N, K]
    View a
    View b
    View scale_a  # in linear, the static input scale
    View scale_b
    View bias
    View offsets
    View out


cdef enum:
    ALL_AXES = -1  # in place of the axis that quantize reduces


cdef inline int64_t column_count(const GemmViews* views) noexcept nogil:
    return views.b.tensor.shape[0 if views.is_linear else views.b.tensor.rank - 1]


cdef inline Tensor dense_like(const Tensor* model, DType dtype) noexcept nogil:
    cdef Tensor layout = model[0]
    layout.data = NULL
    layout.dtype = dtype
    make_dense(&layout)
    return layout


cdef inline Tensor gemm_result_layout(const GemmViews* views, DType dtype) noexcept nogil:
    cdef Tensor model = views.a.tensor
    model.shape[model.rank - 1] = column_count(views)
    return dense_like(&model, dtype)


cdef inline bint broadcast_factor(Factor* factor, const View* view, const int64_t* shape, int rank) noexcept nogil:
    """Gives the factor its shape and zero strides. Returns whether the view has more to say: it is not a scalar."""
    cdef int axis
    factor.value = view.value
    factor.tensor.data = view.tensor.data
    factor.tensor.dtype = view.tensor.dtype
    factor.tensor.rank = rank
    for axis in range(rank):
        factor.tensor.shape[axis] = shape[axis]
        factor.tensor.strides[axis] = 0
    return element_count(&view.tensor) > 1


cdef inline void fill_aligned_factor(Factor* factor, const View* view, const int64_t* shape, int rank) noexcept nogil:
    """For a view whose first axes line up with the shape's."""
    cdef int axis
    if broadcast_factor(factor, view, shape, rank):
        for axis in range(rank):
            if view.tensor.shape[axis] != 1:
                factor.tensor.strides[axis] = view.tensor.strides[axis]


cdef inline void fill_column_factor(Factor* factor, const View* view, const GemmProblem* problem) noexcept nogil:
    cdef int64_t[2] shape = [problem.b.shape[0], problem.b.shape[2]]
    cdef int axis
    if broadcast_factor(factor, view, shape, 2):
        for axis in range(view.tensor.rank):
            if view.tensor.shape[axis] != 1:
                factor.tensor.strides[0 if axis == 0 and problem.grouping != DENSE else 1] = view.tensor.strides[axis]


cdef inline void fill_gemm(GemmProblem* problem, const GemmViews* views, const Tensor* out) noexcept nogil:
    """Fills in all but the options: activation, accumulation and amax_limit."""
    problem.offsets = views.offsets.tensor
    if views.offsets.form != ABSENT:
        problem.grouping = GROUPED
    else:
        problem.grouping = BATCHED if views.b.tensor.rank == 3 else DENSE
    problem.a = views.a.tensor
    problem.b = views.b.tensor
    problem.out = out[0]
    if views.is_linear:
        swap_axes(&problem.b, 0, 1)
    raise_rank(&problem.a, 2)
    raise_rank(&problem.b, 3)
    raise_rank(&problem.out, 2)
    fill_aligned_factor(&problem.scale_a, &views.scale_a, problem.a.shape, problem.a.rank - 1)
    fill_column_factor(&problem.scale_b, &views.scale_b, problem)
    fill_column_factor(&problem.bias, &views.bias, problem)
    problem.has_bias = views.bias.form != ABSENT
    problem.input_scaling.is_static = views.is_linear and views.scale_a.form != ABSENT
    broadcast_factor(&problem.input_scaling.static_scale, &views.scale_a, NULL, 0)


cdef inline Tensor quantized_layout(const Tensor* x, DType format, int reduced) noexcept nogil:
    """The layout that a GEMM reads in place: the reduced axis contiguous, and an aligned pitch."""
    cdef Tensor layout = dense_like(x, format)
    cdef int fastest = x.rank - 1 if reduced == ALL_AXES else reduced
    cdef int64_t stride
    cdef int axis
    if x.rank:
        layout.strides[fastest] = 1
        stride = padded_pitch(x.shape[fastest])
        for axis in range(x.rank - 1, -1, -1):
            if axis != fastest:
                layout.strides[axis] = stride
                stride *= max(x.shape[axis], 1)
    return layout


cdef inline Tensor scale_layout(const Tensor* x, int reduced) noexcept nogil:
    cdef Tensor model = x[0]
    if reduced == ALL_AXES:
        model.rank = 0
    else:
        model.shape[reduced] = 1
    return dense_like(&model, FLOAT32)


cdef inline void fill_quantize(
    QuantizeProblem* problem, const Tensor* x, const Tensor* data, const Tensor* scale, int reduced
) noexcept nogil:
    """Fills in all but amax_limit."""
    problem.x = x[0]
    problem.data = data[0]
    problem.scale = <float*>scale.data
    problem.per_tensor = reduced == ALL_AXES
    raise_rank(&problem.x, 1)
    raise_rank(&problem.data, 1)
    if reduced != ALL_AXES:
        move_axis_last(&problem.x, reduced)
        move_axis_last(&problem.data, reduced)
    if x.rank == 0:
        problem.data.strides[0] = 1


cdef inline void fill_dequantize(
    DequantizeProblem* problem, const Tensor* data, const View* scale, const Tensor* out
) noexcept nogil:
    problem.data = data[0]
    problem.out = out[0]
    raise_rank(&problem.data, 1)
    raise_rank(&problem.out, 1)
    fill_aligned_factor(&problem.scale, scale, problem.data.shape, problem.data.rank)
