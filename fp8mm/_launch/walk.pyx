"""Launches the kernels that visit strided arrays element by element: copies, gathers and dequantization."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from fp8mm._base.params cimport TRANSPOSE_TILE, WALK_STEPS, WALK_THREADS, WalkOperand, WalkParams
from fp8mm._base.tensor cimport MAX_RANK, PITCH_BYTES, axes_by_stride, ceil_div, element_bytes, element_count
from fp8mm._cuda.abi cimport CUfunction
from fp8mm._cuda.loader cimport success
from fp8mm._launch.cubins cimport Kernels, load_kernels
from fp8mm._launch.submit cimport Geometry, launch_kernel

cdef enum:
    MAX_GRID_X = 1 << 30
    RUN_CODES = 8  # dequantize_runs loads this many at once.
    WARP = 32
    LONGEST_WARP_ROW = 4096


cdef void set_operand(
    WalkOperand* operand, const Tensor* tensor, const int* axes, int count, unsigned blocked_axes=0
) noexcept nogil:
    cdef int position
    operand.data = tensor.data
    for position in range(count):
        operand.strides[position] = tensor.strides[axes[position]] * element_bytes(tensor.dtype)
        operand.blocked_axes |= (blocked_axes >> axes[position] & 1) << position


cdef int describe_walk(WalkParams* params, const Tensor* source, const Tensor* target, int* axes) noexcept nogil:
    """Walks in the target's memory order, except that an axis along which the source is contiguous comes second.

    Leaves that order in `axes`, and returns their count.
    """
    cdef int count = axes_by_stride(target, axes), position
    for position in range(2, count):
        if source.strides[axes[position]] == 1:
            axes[1], axes[position] = axes[position], axes[1]
    memset(params, 0, sizeof(WalkParams))
    params.rank = max(count, 2)
    for position in range(params.rank):
        params.shape[position] = target.shape[axes[position]] if position < count else 1
    set_operand(&params.source, source, axes, count)
    set_operand(&params.target, target, axes, count)
    params.source_dtype, params.target_dtype = source.dtype, target.dtype
    return count


cdef Status launch_tiles(
    Device* device, CUfunction function, WalkParams* params, int threads_across, CUstream stream
) noexcept nogil:
    cdef int axis
    params.tiles = params.tiles_across * params.tiles_down
    for axis in range(2, params.rank):
        params.tiles *= params.shape[axis]
    cdef int64_t grid_y = ceil_div(params.tiles, MAX_GRID_X)
    cdef Geometry geometry = Geometry(
        ceil_div(params.tiles, grid_y), grid_y, threads_across, WALK_THREADS // threads_across, 1, 0
    )
    return launch_kernel(device, function, geometry, params, stream)


cdef Status launch_rows(
    Device* device, CUfunction function, WalkParams* params, int64_t units, CUstream stream
) noexcept nogil:
    """`units` is the length of a row in the kernel's steps. Short rows share a block."""
    cdef int threads_across = 1
    while threads_across < WALK_THREADS and threads_across * WALK_STEPS < units:
        threads_across *= 2
    params.tiles_across = ceil_div(units, threads_across * WALK_STEPS)
    params.tiles_down = ceil_div(params.shape[1], WALK_THREADS // threads_across)
    return launch_tiles(device, function, params, threads_across, stream)


cdef bint takes_whole_chunks(const WalkParams* params, int size) noexcept nogil:
    cdef int64_t bits = <int64_t>params.target.data
    cdef int axis
    for axis in range(1, params.rank):
        bits |= params.target.strides[axis]
    return params.target.strides[0] == size and bits % PITCH_BYTES == 0


cdef Status launch_copy(Device* device, const Tensor* source, const Tensor* target, CUstream stream) noexcept nogil:
    return launch_gather(device, source, NULL, target, stream)


cdef Status launch_gather(
    Device* device, const Tensor* source, const Tensor* offsets, const Tensor* target, CUstream stream
) noexcept nogil:
    if element_count(target) == 0:
        return success()
    cdef const Kernels* kernels
    cdef Status status = load_kernels(device, &kernels)
    if status.code:
        return status
    cdef WalkParams params
    cdef int[MAX_RANK] axes
    cdef int size = element_bytes(target.dtype), count = describe_walk(&params, source, target, axes)
    if offsets != NULL:
        set_operand(&params.offsets, offsets, axes, count)
    if takes_whole_chunks(&params, size):
        if params.source.strides[0] == size and params.offsets.strides[0] == 0:
            return launch_rows(
                device, kernels.repack_rows, &params, ceil_div(params.shape[0] * size, PITCH_BYTES), stream
            )
        if params.source.strides[1] == size and size <= 4 and offsets == NULL:
            params.tiles_across = ceil_div(params.shape[0], TRANSPOSE_TILE)
            params.tiles_down = ceil_div(params.shape[1] * size, TRANSPOSE_TILE)
            return launch_tiles(device, kernels.repack_columns, &params, WALK_THREADS, stream)
    return launch_rows(device, kernels.repack_elements, &params, params.shape[0], stream)


cdef bint is_made_of_runs(const WalkParams* params) noexcept nogil:
    """Says whether each row is whole, aligned runs of codes that share a scale."""
    cdef int64_t bits = <int64_t>params.source.data | params.shape[0]
    cdef int axis
    for axis in range(1, params.rank):
        bits |= params.source.strides[axis]
    return (
        params.source.strides[0] == 1 and bits % RUN_CODES == 0
        and (params.scale.strides[0] == 0 or params.scale.blocked_axes & 1)
        and takes_whole_chunks(params, element_bytes(params.target_dtype))
    )


cdef Status mark_lost_rows(Device* device, const Tensor* wide, const Tensor* copy, CUstream stream) noexcept nogil:
    cdef const Kernels* kernels
    cdef Status status = load_kernels(device, &kernels)
    if status.code:
        return status
    cdef WalkParams params
    cdef int[MAX_RANK] axes
    cdef int position
    memset(&params, 0, sizeof(params))
    params.shape[0] = params.shape[1] = 1
    for position in range(copy.rank):
        axes[position] = copy.rank - 1 - position
        params.shape[position] = copy.shape[axes[position]]
    set_operand(&params.source, wide, axes, copy.rank)
    set_operand(&params.target, copy, axes, copy.rank)
    params.rank = max(copy.rank, 2)
    cdef int threads_across = WARP if params.shape[0] <= LONGEST_WARP_ROW else WALK_THREADS
    params.tiles_across, params.tiles_down = 1, ceil_div(params.shape[1], WALK_THREADS // threads_across)
    return launch_tiles(device, kernels.mark_lost_rows, &params, threads_across, stream)


cdef Status launch_dequantize(Device* device, const DequantizeProblem* problem, CUstream stream) noexcept nogil:
    if element_count(&problem.out) == 0:
        return success()
    cdef const Kernels* kernels
    cdef Status status = load_kernels(device, &kernels)
    if status.code:
        return status
    cdef WalkParams params
    cdef int[MAX_RANK] axes
    cdef int count = describe_walk(&params, &problem.data, &problem.out, axes)
    if problem.scale.data != NULL:
        set_operand(&params.scale, &problem.scale, axes, count, problem.blocked_axes)
    params.scale_dtype, params.scale_value = problem.scale.dtype, problem.scale.value
    if is_made_of_runs(&params):
        return launch_rows(device, kernels.dequantize_runs, &params, params.shape[0] // RUN_CODES, stream)
    return launch_rows(device, kernels.dequantize, &params, params.shape[0], stream)
