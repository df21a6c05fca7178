# The layouts of what quantize returns, and the problems of quantize and dequantize. Nothing here can fail.

from libc.stdint cimport int64_t

from fp8mm._arrays.views cimport ABSENT, View
from fp8mm._base.problem cimport SCALE_BLOCK, Addition, DequantizeProblem, QuantizeProblem
from fp8mm._base.tensor cimport FLOAT32, DType, Tensor, broadcast, dense_like, move_axis_last, padded_pitch, raise_rank
from fp8mm._ops.blocks cimport Block, grid_of


cdef enum:
    ALL_AXES = -1  # This takes the place of the axis that quantize reduces.


cdef inline Tensor quantized_layout(const Tensor* x, DType format, int reduced) noexcept nogil:
    """A GEMM reads this layout in place: the reduced axis is contiguous, and the pitch is aligned."""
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


cdef inline Tensor scale_layout(const Tensor* x, int reduced, int block_rows) noexcept nogil:
    cdef Tensor model = x[0]
    if block_rows:
        model = grid_of(x, Block(block_rows, SCALE_BLOCK))
    elif reduced == ALL_AXES:
        model.rank = 0
    else:
        model.shape[reduced] = 1
    return dense_like(&model, FLOAT32)


cdef inline void fill_quantize(
    QuantizeProblem* problem, const Tensor* x, const Tensor* data, const Tensor* scale, const View* rms_weight,
    int reduced, int block_rows
) noexcept nogil:
    """Fills in all but amax_limit and rms_eps."""
    problem.x = x[0]
    problem.data = data[0]
    problem.scale = <float*>scale.data
    problem.normalizes, problem.rms_weight = rms_weight.form != ABSENT, rms_weight.tensor
    problem.block_rows, problem.other_way, problem.addition = block_rows, NULL, Addition(NULL, NULL)
    problem.per_tensor = reduced == ALL_AXES
    raise_rank(&problem.x, 1)
    raise_rank(&problem.data, 1)
    if reduced != ALL_AXES:
        move_axis_last(&problem.x, reduced)
        move_axis_last(&problem.data, reduced)
    if x.rank == 0:
        problem.data.strides[0] = 1


cdef inline void fill_dequantize(
    DequantizeProblem* problem, const Tensor* data, const Tensor* scale, const Tensor* out, Block block
) noexcept nogil:
    cdef Tensor grid
    problem.data = data[0]
    problem.out = out[0]
    problem.blocked_axes = 0
    raise_rank(&problem.data, 1)
    raise_rank(&problem.out, 1)
    broadcast(&problem.scale, scale, problem.data.shape, problem.data.rank)
    if block.rows:
        grid = grid_of(data, block)
        broadcast(&problem.scale, scale, grid.shape, grid.rank)
        problem.blocked_axes = ((block.rows > 1) | (block.columns > 1) << 1) << data.rank >> 2
