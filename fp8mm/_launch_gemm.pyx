"""Fills in a GEMM kernel's parameters, tensor maps included, and launches it."""

from libc.limits cimport UINT_MAX
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

cimport fp8mm._cuda as cu
from fp8mm._catalog cimport SKINNY, Variant, variants
from fp8mm._choice cimport ceil_div, cluster_size
from fp8mm._device cimport enter_context, leave_context
from fp8mm._driver cimport cuda, status_of, success
from fp8mm._kernels cimport Geometry, Kernels, launch_kernel, load_kernels
from fp8mm._params cimport (
    BLOCK_K,
    MASKED_STORE,
    PACKED_STORE,
    RECIPROCAL_BITS,
    SHIFTED_STORE,
    SLAB_COLUMNS,
    SLAB_ROWS,
    TMA_STORE,
    FactorParams,
    GemmParams,
    InputParams,
    OperandMaps,
    TensorMap,
)
from fp8mm._problem cimport BATCHED, FLOAT32, GROUPED, NO_ACTIVATION, Factor, InputScaling, element_bytes
from fp8mm._rows cimport (
    constant_factor,
    has_aligned_rows,
    has_contiguous_rows,
    merge_axes,
    row_length,
    scalar_factor,
)
from fp8mm._tensor cimport PITCH_BYTES, padded_pitch

cdef enum:
    PACKED_BYTES = 8  # what a lane stores at once under PACKED_STORE
    MOST_QUICK_TILES = 2048  # keeps the reciprocal exact for any band of up to 512

cdef int64_t MAX_TMA_STRIDE = 1LL << 40
UNEVEN_ROWS = "its rows are not evenly spaced"


# Strides are in bytes, and 0 where there is only one row or matrix.
cdef struct Matrices:
    int64_t count, rows, matrix_stride, row_stride


cdef inline bint find_matrices(const Tensor* tensor, int matrix_axes, Matrices* found) noexcept nogil:
    cdef int axis
    found[0] = Matrices(tensor.shape[0] if matrix_axes else 1, 1, 0, 0)
    for axis in range(matrix_axes, tensor.rank - 1):
        found.rows *= tensor.shape[axis]
    merge_axes(tensor, 0, matrix_axes, &found.matrix_stride)
    return merge_axes(tensor, matrix_axes, tensor.rank - 1, &found.row_stride)


cdef const char* why_tma_cannot_address(const Tensor* tensor, int matrix_axes) noexcept nogil:
    cdef Matrices matrices
    if not has_contiguous_rows(tensor):
        return "K is not its contiguous axis"
    if not has_aligned_rows(tensor, PITCH_BYTES):
        return "its base or pitch is not a multiple of 16 bytes"
    if not find_matrices(tensor, matrix_axes, &matrices):
        return UNEVEN_ROWS
    if matrices.matrix_stride < 0 or (matrices.rows > 1 and matrices.row_stride < row_length(tensor)):
        return "it is reversed, or its rows overlap"
    if max(matrices.row_stride, matrices.matrix_stride) >= MAX_TMA_STRIDE:
        return "a stride is 2**40 bytes or more"
    return NULL


cdef Store pick_store(const GemmProblem* problem, const Tensor* out, const Choice* choice) noexcept nogil:
    if out.dtype == FLOAT32 or problem.activation != NO_ACTIVATION:
        return MASKED_STORE
    cdef int64_t row_bytes = row_length(out) * element_bytes(out.dtype)
    if variants[choice.variant].schedule == SKINNY:
        return PACKED_STORE if row_bytes % PACKED_BYTES == 0 and has_aligned_rows(out, PACKED_BYTES) else MASKED_STORE
    # TMA clips a store only in whole 16-byte chunks.
    if row_bytes % PITCH_BYTES or why_tma_cannot_address(out, problem.grouping == BATCHED) != NULL:
        return SHIFTED_STORE if has_contiguous_rows(out) else MASKED_STORE
    return TMA_STORE


cdef Status encode_map(
    TensorMap* map, const Tensor* tensor, const Matrices* matrices, int box_columns, int box_rows
) noexcept nogil:
    cdef int size = element_bytes(tensor.dtype)
    cdef uint64_t row_stride = matrices.row_stride or padded_pitch(row_length(tensor) * size)
    cdef uint64_t[3] shape = [row_length(tensor), matrices.rows, matrices.count if matrices.matrix_stride else 1]
    cdef uint64_t[2] strides = [row_stride, matrices.matrix_stride or row_stride]
    cdef uint32_t[3] box = [box_columns, box_rows, 1]
    cdef uint32_t[3] steps = [1, 1, 1]
    cdef int code = cuda.cuTensorMapEncodeTiled(
        <cu.CUtensorMap*>map,
        cu.CU_TENSOR_MAP_DATA_TYPE_UINT8 if size == 1 else cu.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        3,
        tensor.data,
        shape,
        strides,
        box,
        steps,
        cu.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CU_TENSOR_MAP_SWIZZLE_128B if box_columns * size == BLOCK_K else cu.CU_TENSOR_MAP_SWIZZLE_NONE,
        cu.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return status_of(code, "cuTensorMapEncodeTiled")


cdef Status encode_operand(OperandMaps* maps, const Tensor* tensor, const Matrices* matrices, int rows) noexcept nogil:
    cdef Status status = encode_map(&maps.whole, tensor, matrices, BLOCK_K, rows)
    if status.code or matrices.rows % rows == 0:
        maps.edge = maps.whole  # unused, but it is prefetched
        return status
    return encode_map(&maps.edge, tensor, matrices, BLOCK_K, matrices.rows % rows)


cdef Status set_operands(
    GemmParams* params, const GemmProblem* problem, const Tensor* weights, const Choice* choice
) noexcept nogil:
    cdef const Variant* variant = &variants[choice.variant]
    cdef Matrices a, b
    find_matrices(&problem.a, problem.grouping == BATCHED, &a)
    find_matrices(weights, 1, &b)
    params.a_group_step, params.b_group_step = a.matrix_stride != 0, b.matrix_stride != 0
    cdef Status status = encode_operand(&params.b_maps, weights, &b, variant.tile_n >> choice.log_cluster_m)
    if status.code:
        return status
    if variant.a_format != FLOAT32:
        return encode_operand(&params.a_maps, &problem.a, &a, choice.tile_rows >> choice.log_cluster_n)
    cdef const InputScaling* scaling = &problem.input_scaling
    params.input = InputParams(
        problem.a.data, row_length(&problem.a), scaling.is_static, scaling.amax_limit, problem.a.dtype
    )
    return status


cdef Status set_result(GemmParams* params, const GemmProblem* problem, const Choice* choice) noexcept nogil:
    cdef const Tensor* out = &problem.out
    cdef Matrices matrices
    find_matrices(out, problem.grouping == BATCHED, &matrices)
    params.m, params.n = matrices.rows, row_length(out)
    params.out, params.out_dtype, params.activation = out.data, out.dtype, problem.activation
    params.out_group_stride, params.out_row_stride = matrices.matrix_stride, matrices.row_stride
    params.out_column_stride = out.strides[out.rank - 1] * element_bytes(out.dtype)
    params.store = pick_store(problem, out, choice)
    if params.store != TMA_STORE:
        return success()
    cdef int tail_columns = variants[choice.variant].tail_columns
    cdef Status status = encode_map(&params.out_map, out, &matrices, SLAB_COLUMNS, SLAB_ROWS)
    if status.code or not tail_columns:
        return status
    return encode_map(&params.out_tail_map, out, &matrices, tail_columns, SLAB_ROWS)


cdef FactorParams vector_factor(const Factor* factor, int matrix_axes) noexcept nogil:
    cdef FactorParams params = scalar_factor(factor)
    cdef int64_t group_stride = 0, stride = 0
    if params.data != NULL:
        merge_axes(&factor.tensor, 0, matrix_axes, &group_stride)
        merge_axes(&factor.tensor, matrix_axes, factor.tensor.rank, &stride)
    params.group_stride, params.stride = group_stride, stride
    return params


cdef void set_factors(GemmParams* params, const GemmProblem* problem) noexcept nogil:
    # An empty sum is zero whatever the scales hold.
    params.scale_a = params.scale_b = constant_factor(1)
    if row_length(&problem.a):
        if problem.input_scaling.is_static:
            params.scale_a = scalar_factor(&problem.input_scaling.static_scale)
        else:
            params.scale_a = vector_factor(&problem.scale_a, problem.grouping == BATCHED)
        params.scale_b = vector_factor(&problem.scale_b, 1)
    params.has_bias = problem.has_bias
    params.bias = vector_factor(&problem.bias, 1) if problem.has_bias else constant_factor(0)


cdef void set_schedule(GemmParams* params, const GemmProblem* problem, const Choice* choice) noexcept nogil:
    cdef int k_blocks = ceil_div(row_length(&problem.a), BLOCK_K)
    params.k_blocks_per_plane, params.longer_planes = k_blocks // choice.split_k, k_blocks % choice.split_k
    params.groups = problem.out.shape[0] if problem.grouping == BATCHED else 1
    if problem.grouping == GROUPED:
        params.groups = problem.offsets.shape[0]
        params.offsets, params.offsets_stride = <const int*>problem.offsets.data, problem.offsets.strides[0]
        params.cluster_tiles = UINT_MAX
    else:
        params.cluster_tiles = <unsigned>choice.cluster_tiles_m * choice.cluster_tiles_n * params.groups
        params.quick_tiles = min(<int64_t>choice.band * choice.cluster_tiles_n, <int64_t>MOST_QUICK_TILES)
        params.band_reciprocal = (1 << RECIPROCAL_BITS) // choice.band + 1
    params.log_cluster_m, params.log_cluster_n = choice.log_cluster_m, choice.log_cluster_n
    params.cluster_tiles_m, params.cluster_tiles_n = choice.cluster_tiles_m, choice.cluster_tiles_n
    params.split_k, params.clusters, params.band = choice.split_k, choice.clusters, choice.band
    params.tile_rows, params.stages = choice.tile_rows, choice.stages
    params.warp_buffers, params.warp_buffer_bytes = choice.warp_buffers, choice.warp_buffer_bytes
    params.prefetch_blocks, params.b_policy = choice.prefetch_blocks, choice.b_policy


cdef Status launch_gemm_kernel(
    Device* device, const GemmProblem* problem, const Tensor* weights, const Choice* choice, CUstream stream
) noexcept nogil:
    cdef const Kernels* kernels
    cdef bint pushed
    cdef Status status = load_kernels(device, &kernels)
    if not status.code:
        status = enter_context(device, &pushed)  # encoding a tensor map needs one too
    if status.code:
        return status

    cdef GemmParams params
    memset(&params, 0, sizeof(params))
    set_schedule(&params, problem, choice)
    set_factors(&params, problem)
    status = set_result(&params, problem, choice)
    if not status.code and row_length(&problem.a):
        status = set_operands(&params, problem, weights, choice)

    cdef const Variant* variant = &variants[choice.variant]
    cdef int shared_bytes = (
        variant.header_bytes + choice.warp_buffers * choice.warp_buffer_bytes + choice.stages * variant.stage_bytes
        + choice.input_bytes
    )
    cdef int cluster = cluster_size(choice)
    cdef Geometry geometry = Geometry(choice.clusters * cluster, 1, variant.threads, 1, cluster, shared_bytes)
    if not status.code:
        status = launch_kernel(device, kernels.gemm[choice.variant], geometry, &params, stream)
    leave_context(pushed)
    return status
