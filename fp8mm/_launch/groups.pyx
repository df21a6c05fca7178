"""Launches the kernels that lay operands out for groups along K, and that quantize floats group by group."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from fp8mm._base.operands cimport OFFSETS, A, B, operand, scale_role
from fp8mm._base.params cimport BLOCK_K, TILE_LINE_BYTES, OperandParams
from fp8mm._base.tensor cimport (
    BFLOAT16, E4M3, FLOAT32, INT32, Tensor, ceil_div, element_bytes, is_fp8, make_dense, remove_axis, swap_axes
)
from fp8mm._cuda.abi cimport CUfunction
from fp8mm._cuda.devices cimport clear_words
from fp8mm._cuda.loader cimport success
from fp8mm._launch.arena cimport reserve
from fp8mm._launch.cubins cimport Kernels, load_kernels
from fp8mm._launch.rows cimport has_contiguous_rows, operand_params, packed_bytes, packed_like, row_length
from fp8mm._launch.submit cimport Geometry, launch_kernel
from fp8mm._launch.walk cimport launch_copy


cdef extern from "group_params.h":
    enum:
        GROUP_THREADS
        COPIED_BLOCKS
        COPIED_ROWS

    ctypedef struct BlockSource:
        pass

    ctypedef struct GroupCutParams:
        OperandParams offsets
        int* ends
        int* block_ends
        BlockSource* sources
        int groups, k, blocks

    ctypedef struct GroupLayoutParams:
        const BlockSource* sources
        const char* x
        char* codes
        unsigned* maxima
        float* scales
        long long x_pitch
        int rows, k, blocks
        float amax_limit
        int tiles_across


cdef inline int64_t rows_of(const GemmProblem* problem, int role) noexcept nogil:
    return problem.operands[role].shape[1]


cdef inline bint holds_floats(const GemmProblem* problem, int role) noexcept nogil:
    return not is_fp8(problem.operands[role].dtype)


cdef Tensor lines_of(const GemmProblem* problem, int role) noexcept nogil:
    """Returns the matrix whose last axis the kernels need contiguous: [rows, K] of codes, or [K, rows] of floats."""
    cdef Tensor lines = problem.operands[role]
    remove_axis(&lines, 0)
    if holds_floats(problem, role):
        swap_axes(&lines, 0, 1)
    return lines


cdef void plan_padding(const GemmProblem* problem, Padding* padding, size_t* scratch_bytes) noexcept nogil:
    cdef int64_t k = row_length(&problem.operands[A]), groups = problem.groups
    cdef PaddedOperand* places
    cdef Tensor lines
    cdef int role
    padding.blocks = (k + (BLOCK_K - 1) * min(groups, k)) // BLOCK_K
    padding.ends = reserve(scratch_bytes, groups * sizeof(int))
    padding.block_ends = reserve(scratch_bytes, groups * sizeof(int))
    padding.sources = reserve(scratch_bytes, padding.blocks * sizeof(BlockSource))
    for role in range(B + 1):
        places, lines = &padding.operands[role], lines_of(problem, role)
        places.codes = reserve(scratch_bytes, rows_of(problem, role) * padding.blocks * BLOCK_K)
        if holds_floats(problem, role):
            places.maxima = reserve(scratch_bytes, groups * rows_of(problem, role) * sizeof(unsigned))
            places.scales = reserve(scratch_bytes, groups * rows_of(problem, role) * sizeof(float))
        if not has_contiguous_rows(&lines):
            lines = packed_like(&lines, NULL)
            places.copy = reserve(scratch_bytes, packed_bytes(&lines))


cdef inline Status launch(
    Device* device, CUfunction function, int64_t blocks, void* params, CUstream stream
) noexcept nogil:
    return launch_kernel(device, function, Geometry(blocks, 1, GROUP_THREADS, 1, 1, 0), params, stream)


cdef Status pad_operand(
    Device* device, const Kernels* kernels, const GemmProblem* problem, const Padding* padding, int role, char* scratch,
    CUstream stream
) noexcept nogil:
    cdef const PaddedOperand* places = &padding.operands[role]
    cdef Tensor source = lines_of(problem, role), lines = source
    cdef Status status = success()
    if not has_contiguous_rows(&source):
        lines = packed_like(&source, scratch + places.copy)
        status = launch_copy(device, &source, &lines, stream)
    if status.code:
        return status
    cdef GroupLayoutParams params = GroupLayoutParams(
        sources=<BlockSource*>(scratch + padding.sources),
        x=lines.data,
        codes=scratch + places.codes,
        maxima=NULL,
        scales=NULL,
        x_pitch=lines.strides[0] * element_bytes(lines.dtype),
        rows=rows_of(problem, role),
        k=row_length(&problem.operands[role]),
        blocks=padding.blocks,
        amax_limit=INFINITY,
        tiles_across=ceil_div(padding.blocks, COPIED_BLOCKS),
    )
    cdef int64_t tiles = params.tiles_across * ceil_div(params.rows, COPIED_ROWS)
    if not holds_floats(problem, role):
        return launch(device, kernels.copy_groups, tiles, &params, stream)

    cdef int input = <int>lines.dtype - <int>BFLOAT16
    params.maxima, params.scales = <unsigned*>(scratch + places.maxima), <float*>(scratch + places.scales)
    params.tiles_across = ceil_div(row_length(&lines) * element_bytes(lines.dtype), TILE_LINE_BYTES)
    tiles = <int64_t>params.tiles_across * padding.blocks
    status = launch(device, kernels.find_group_maxima[input], tiles, &params, stream)
    return status if status.code else launch(device, kernels.quantize_groups[input], tiles, &params, stream)


cdef Status launch_padding(
    Device* device, const GemmProblem* problem, const Padding* padding, char* scratch, CUstream stream
) noexcept nogil:
    cdef const Kernels* kernels
    cdef Status status = load_kernels(device, &kernels)
    cdef GroupCutParams cut = GroupCutParams(
        offsets=operand_params(&problem.operands[OFFSETS], 1),
        ends=<int*>(scratch + padding.ends),
        block_ends=<int*>(scratch + padding.block_ends),
        sources=<BlockSource*>(scratch + padding.sources),
        groups=problem.groups,
        k=row_length(&problem.operands[A]),
        blocks=padding.blocks,
    )
    cdef unsigned* maxima
    cdef int role
    # Clearing comes first, so that it breaks no chain of dependent launches.
    for role in range(B + 1):
        if not status.code and holds_floats(problem, role):
            maxima = <unsigned*>(scratch + padding.operands[role].maxima)
            status = clear_words(device, maxima, problem.groups * rows_of(problem, role), stream)
    if not status.code:
        status = launch(device, kernels.cut_groups, 1, &cut, stream)
    for role in range(B + 1):
        if not status.code and padding.blocks:
            status = pad_operand(device, kernels, problem, padding, role, scratch, stream)
    return status


cdef void use_padded(GemmProblem* problem, const Padding* padding, char* scratch) noexcept nogil:
    cdef Tensor* offsets = &problem.operands[OFFSETS]
    cdef Tensor* codes
    cdef Tensor* scales
    cdef int role
    offsets.data, offsets.dtype = scratch + padding.block_ends, INT32
    make_dense(offsets)
    for role in range(B + 1):
        codes, scales = &problem.operands[role], &problem.operands[scale_role(role)]
        if holds_floats(problem, role):
            problem.given |= 1 << scale_role(role)
            scales[0] = codes[0]
            scales.data, scales.dtype, scales.shape[2] = scratch + padding.operands[role].scales, FLOAT32, 1
            make_dense(scales)
            if role == B:
                swap_axes(scales, 1, 2)
            codes.dtype = E4M3
        codes.data, codes.shape[2] = scratch + padding.operands[role].codes, padding.blocks * BLOCK_K
        make_dense(codes)
        codes.strides[0] = 0


cdef list describe_padding(const GemmProblem* problem):
    cdef Tensor lines
    cdef int role
    steps = []
    for role in range(B + 1):
        name, lines = operand(role).name.decode(), lines_of(problem, role)
        if not has_contiguous_rows(&lines):
            steps.append(f"{name}: {'MN'[role] if holds_floats(problem, role) else 'K'} is not its contiguous axis")
        steps.append(f"{name}: its groups are {'quantized and ' if holds_floats(problem, role) else ''}padded")
    return steps
