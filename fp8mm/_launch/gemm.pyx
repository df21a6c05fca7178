"""Describes a product to the planner, fills in its kernel's parameters, and launches it."""

from libc.limits cimport UINT_MAX
from libc.stdint cimport int64_t
from libc.string cimport memset

from fp8mm._base.operands cimport BIAS, OUT, RESIDUAL, ROLE_COUNT, A, B
from fp8mm._base.params cimport (
    ACTIVATED_FINISH, ADDED_FINISH, BLOCK_K, MASKED_STORE, PACKED_STORE, PLAIN_FINISH, RECIPROCAL_BITS, ROLLED_FINISH,
    SHIFTED_STORE, SLAB_PITCH, TMA_STORE, Finish, GemmParams, OperandParams
)
from fp8mm._base.problem cimport (
    ALONG_K, ALONG_M, ALONG_N, BATCHED, DENSE, NO_ACTIVATION, SCALE_BLOCK, cuts_result, format_of, has
)
from fp8mm._base.tensor cimport FLOAT32, PITCH_BYTES, ceil_div, element_bytes
from fp8mm._cuda.devices cimport enter_context, leave_context
from fp8mm._cuda.loader cimport success
from fp8mm._launch.cubins cimport Kernels, load_kernels
from fp8mm._launch.rows cimport (
    Matrices, find_matrices, has_aligned_rows, has_contiguous_rows, matrix_axes_of, operand_params, row_count,
    row_length, tiled_columns
)
from fp8mm._launch.submit cimport Geometry, launch_kernel
from fp8mm._launch.tensor_maps cimport encode_operand, encode_result, why_tma_cannot_address
from fp8mm._planner.catalog cimport BLOCKWISE, COLUMNWISE, ROWWISE, SKINNY, Scales, Variant, variants
from fp8mm._planner.choice cimport cluster_size

cdef enum:
    PACKED_BYTES = 8  # A lane stores this much at once under PACKED_STORE.
    MOST_QUICK_TILES = 2048  # This keeps the reciprocal exact for any band of up to 512.


cdef inline bint is_made_of_chunks(const GemmProblem* problem, const Tensor* tensor, int chunk_bytes) noexcept nogil:
    """The tensor has the result's shape. Groups along N may cut any chunk."""
    return (
        problem.grouping != ALONG_N and row_length(tensor) * element_bytes(tensor.dtype) % chunk_bytes == 0
        and has_aligned_rows(tensor, chunk_bytes)
    )


cdef inline bint has_paired_residual(const GemmProblem* problem) noexcept nogil:
    cdef const Tensor* residual = &problem.operands[RESIDUAL]
    return has(problem, RESIDUAL) and is_made_of_chunks(problem, residual, 2 * element_bytes(residual.dtype))


cdef Finish finish_of(const GemmProblem* problem) noexcept nogil:
    """Classifies the epilogue. One whose results end up in a masked store is rolled whatever this says."""
    cdef int size = element_bytes(problem.operands[OUT].dtype)
    if problem.options.activation != NO_ACTIVATION:
        return ACTIVATED_FINISH if size == 2 and not has(problem, RESIDUAL) else ROLLED_FINISH
    if size == 1 or problem.options.gated or (has(problem, RESIDUAL) and not has_paired_residual(problem)):
        return ROLLED_FINISH
    return ADDED_FINISH if size == 4 or has(problem, RESIDUAL) else PLAIN_FINISH


cdef Scales scales_of(const GemmProblem* problem) noexcept nogil:
    """A gated tile's columns lie in one block of each half only if the second half starts at half a block."""
    if not problem.block_columns:
        return ROWWISE
    if problem.grouping == ALONG_N:  # Its tiles start anywhere in a block.
        return COLUMNWISE
    if problem.options.gated and row_length(&problem.operands[OUT]) % (SCALE_BLOCK // 2):
        return COLUMNWISE
    return BLOCKWISE if problem.block_columns == SCALE_BLOCK else COLUMNWISE


cdef GemmShape shape_of(const GemmProblem* problem, bint is_fused) noexcept nogil:
    cdef const Tensor* a = &problem.operands[A]
    cdef const Tensor* out = &problem.operands[OUT]
    return GemmShape(
        m=out.shape[1] if matrix_axes_of(problem, OUT) else row_count(out),
        n=ceil_div(tiled_columns(problem), problem.groups) if problem.grouping == ALONG_N else tiled_columns(problem),
        k=row_length(a) // problem.groups if problem.grouping == ALONG_K else row_length(a),
        groups=problem.groups,
        grouping=BATCHED if problem.grouping == DENSE else problem.grouping,
        a_format=format_of(problem, A),
        b_format=format_of(problem, B),
        is_fused=is_fused,
        accumulation=problem.options.accumulation,
        scales=scales_of(problem),
        finish=finish_of(problem),
        selects=False,
        gated=problem.options.gated,
        result_bytes=element_bytes(out.dtype),
    )


cdef Store pick_store(const GemmProblem* problem, const Tensor* out, const Choice* choice) noexcept nogil:
    cdef const Variant* variant = &variants[choice.variant]
    cdef const Tensor* residual = &problem.operands[RESIDUAL]
    cdef Finish finish = finish_of(problem)
    cdef int size = element_bytes(out.dtype)
    if variant.selects:
        return MASKED_STORE
    if variant.schedule == SKINNY:
        if finish == ROLLED_FINISH or size == 4 or (has(problem, RESIDUAL) and residual.dtype == FLOAT32):
            return MASKED_STORE
        return PACKED_STORE if is_made_of_chunks(problem, out, PACKED_BYTES) else MASKED_STORE
    cdef int narrowest = variant.warpgroup_columns % variant.piece_columns or variant.piece_columns
    # TMA moves and clips a store only in whole 16-byte chunks.
    if (
        is_made_of_chunks(problem, out, PITCH_BYTES)
        and why_tma_cannot_address(out, matrix_axes_of(problem, OUT)) == NULL
        and (narrowest >> problem.options.gated) * size % PITCH_BYTES == 0
    ):
        return TMA_STORE
    return SHIFTED_STORE if finish == PLAIN_FINISH and has_contiguous_rows(out) else MASKED_STORE


cdef Status encode_operands(GemmParams* params, const GemmProblem* problem) noexcept nogil:
    cdef const Choice* choice = &params.choice
    cdef const Variant* variant = &variants[choice.variant]
    cdef const Tensor* a = &problem.operands[A]
    cdef const Tensor* b = &problem.operands[B]
    cdef Matrices a_matrices, b_matrices
    find_matrices(a, matrix_axes_of(problem, A), &a_matrices)
    find_matrices(b, matrix_axes_of(problem, B), &b_matrices)
    params.a_group_step, params.b_group_step = a_matrices.matrix_stride != 0, b_matrices.matrix_stride != 0
    cdef int a_box = choice.tile_rows >> choice.log_cluster_n, b_box = choice.tile_columns >> choice.log_cluster_m
    cdef int b_edge = ceil_div(b_box, 2) if problem.grouping == ALONG_N else b_matrices.rows % b_box
    cdef Status status = encode_operand(&params.b_maps, b, &b_matrices, b_box, b_edge, params.gated)
    if status.code or variant.is_fused:
        return status
    cdef int a_edge = ceil_div(a_box, 2) if problem.grouping == ALONG_M else a_matrices.rows % a_box
    return encode_operand(&params.a_maps, a, &a_matrices, a_box, a_edge, False)


cdef Status set_result(GemmParams* params, const GemmProblem* problem) noexcept nogil:
    cdef const Tensor* out = &problem.operands[OUT]
    cdef const Variant* variant = &variants[params.choice.variant]
    cdef Matrices matrices
    find_matrices(out, matrix_axes_of(problem, OUT), &matrices)
    params.m, params.result_columns = matrices.rows, row_length(out)
    params.store = pick_store(problem, out, &params.choice)
    params.finish = ROLLED_FINISH if params.store == MASKED_STORE else finish_of(problem)
    if params.store != TMA_STORE:
        return success()
    cdef int whole = variant.piece_columns >> params.gated
    if params.finish != ROLLED_FINISH:
        whole = SLAB_PITCH // element_bytes(out.dtype) >> params.gated
    cdef int tail = (variant.warpgroup_columns >> params.gated) % whole
    cdef Status status = encode_result(&params.out_map, out, &matrices, whole)
    if status.code or not tail:
        params.out_tail_map = params.out_map  # It is unused, but it may be prefetched.
        return status
    return encode_result(&params.out_tail_map, out, &matrices, tail)


cdef void set_operands(GemmParams* params, const GemmProblem* problem) noexcept nogil:
    cdef int role
    params.given, params.k = problem.given, row_length(&problem.operands[A])
    params.n, params.gated = tiled_columns(problem), problem.options.gated
    params.activation, params.amax_limit = problem.options.activation, problem.options.amax_limit
    while 2 << params.log_block_columns <= problem.block_columns:
        params.log_block_columns += 1
    params.operands[BIAS] = OperandParams(NULL, 0, 0, 0, -0.0, FLOAT32)  # Adding this changes no value, nor any sign.
    for role in range(ROLE_COUNT):
        if has(problem, role):
            params.operands[role] = operand_params(&problem.operands[role], matrix_axes_of(problem, role))
    params.has_paired_residual = has_paired_residual(problem)


cdef void set_schedule(GemmParams* params, const GemmProblem* problem) noexcept nogil:
    cdef const Choice* choice = &params.choice
    cdef int k_blocks = ceil_div(params.k, BLOCK_K), planes = choice.split_k * choice.k_slices
    params.k_blocks_per_plane, params.longer_planes = k_blocks // planes, k_blocks % planes
    params.planes_per_group = choice.split_k if choice.k_slices > 1 else 0
    params.grouping, params.groups = problem.grouping, problem.groups
    if cuts_result(problem.grouping):
        params.cluster_tiles = UINT_MAX
    else:
        params.cluster_tiles = <unsigned>choice.cluster_tiles_m * choice.cluster_tiles_n * params.groups
        params.quick_tiles = min(<int64_t>choice.band * choice.cluster_tiles_n, <int64_t>MOST_QUICK_TILES)
        params.band_reciprocal = (1 << RECIPROCAL_BITS) // choice.band + 1


cdef Status launch_gemm_kernel(
    Device* device, const GemmProblem* problem, const Choice* choice, CUstream stream, const Shortlist* shortlist=NULL
) noexcept nogil:
    cdef const Kernels* kernels
    cdef bint pushed
    cdef Status status = load_kernels(device, &kernels)
    if not status.code:
        status = enter_context(device, &pushed)  # Encoding a tensor map needs one too.
    if status.code:
        return status

    cdef GemmParams params
    memset(&params, 0, sizeof(params))
    params.choice = choice[0]
    if shortlist != NULL:
        params.shortlist = shortlist[0]
    set_operands(&params, problem)
    set_schedule(&params, problem)
    status = set_result(&params, problem)
    if not status.code and params.k:
        status = encode_operands(&params, problem)

    cdef const Variant* variant = &variants[choice.variant]
    cdef int shared_bytes = (
        variant.header_bytes + choice.warp_buffers * choice.warp_buffer_bytes + choice.stages * variant.stage_bytes
        + choice.input_bytes + choice.spare_bytes
    )
    cdef int cluster = cluster_size(choice)
    cdef Geometry geometry = Geometry(choice.clusters * cluster, 1, variant.threads, 1, cluster, shared_bytes)
    if not status.code:
        status = launch_kernel(device, kernels.gemm[choice.variant], geometry, &params, stream, not choice.starts_alone)
    leave_context(pushed)
    return status
