"""Finds each row's best scores in passes over ever denser samples of the columns, the last of which is all of them.

The first sample is small, and is scored into scratch memory. Its k-th best score is a floor, which few scores of the
next pass reach, and only those leave the GEMM kernel. A sample is spread evenly, so sorted data does no harm.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from fp8mm._base.operands cimport BIAS, INDICES, OUT, SCALE_A, SCALE_B, A, B
from fp8mm._base.params cimport SELECT_THREADS, Choice, SelectParams
from fp8mm._base.problem cimport INVARIANT, SCALE_BLOCK, has
from fp8mm._base.tensor cimport FLOAT32, Tensor, ceil_div, element_bytes
from fp8mm._cuda.loader cimport success
from fp8mm._launch.arena cimport reserve
from fp8mm._launch.cubins cimport Kernels, load_kernels
from fp8mm._launch.gemm cimport launch_gemm_kernel, shape_of
from fp8mm._launch.hardware cimport find_hardware
from fp8mm._launch.rows cimport Matrices, find_matrices, packed_bytes, packed_like, row_count, row_length
from fp8mm._launch.slices cimport launch_slices, most_slice_sum_bytes
from fp8mm._launch.submit cimport Geometry, launch_kernel
from fp8mm._planner.choice cimport GemmShape, Hardware
from fp8mm._planner.search cimport choose

cdef enum:
    # Any product whose K the planner might split is within these two.
    FEW_SCORES = 1 << 22
    FEW_COLUMNS = 16384
    COLUMNS_PER_BEST = 64  # With fewer than this for each result, too many scores would reach a floor.
    MOST_SCRATCH_BYTES = 1 << 27
    ROWS_FOR_WARPS = 2048  # From here on, a warp for each row fills the GPU.


cdef struct Passes:
    int64_t rows  # This many are handled at a time.
    int thinning  # Each sample has this many times fewer columns than the next.
    int first_step  # The first sample has every first_step-th column.
    int stored_columns  # It has this many, or none if a single best score is wanted, which needs no floor.
    int capacity  # This is as in Shortlist.
    bint filters  # There are passes after the first.
    size_t keys_offset, counts_offset, slices_offset, scratch_bytes


cdef inline int64_t column_count(const GemmProblem* problem) noexcept nogil:
    return problem.operands[B].shape[1]


cdef inline int64_t few_columns(const GemmProblem* problem) noexcept nogil:
    return min(FEW_SCORES // row_count(&problem.operands[OUT]), <int64_t>FEW_COLUMNS)


cdef bint has_few_scores(const GemmProblem* problem) noexcept nogil:
    """Whether they are all stored at once, by the very launch that matmul would make."""
    return column_count(problem) <= few_columns(problem)


cdef Tensor scores_layout(int64_t rows, int64_t columns, char* data) noexcept nogil:
    cdef Tensor model
    model.rank, model.dtype, model.value = 2, FLOAT32, 0
    model.shape[0], model.shape[1] = rows, columns
    return packed_like(&model, data)


cdef Tensor some_rows(const Tensor* tensor, int64_t first, int64_t count) noexcept nogil:
    cdef Tensor part = tensor[0]
    cdef Matrices matrices
    find_matrices(tensor, 0, &matrices)
    part.rank, part.shape[0], part.shape[1] = 2, count, row_length(tensor)
    part.strides[0] = matrices.row_stride // element_bytes(tensor.dtype)
    part.strides[1] = tensor.strides[tensor.rank - 1]
    part.data += first * matrices.row_stride
    return part


cdef inline void thin_out(Tensor* tensor, int axis, int step) noexcept nogil:
    tensor.shape[axis] = ceil_div(tensor.shape[axis], step)
    tensor.strides[axis] *= step


cdef GemmProblem sample(const GemmProblem* problem, int64_t first, int64_t rows, int step, char* scores) noexcept nogil:
    """Returns the plain product of some rows and every `step`-th column. All passes must sum alike."""
    cdef GemmProblem part = problem[0]
    cdef int role
    for role in range(OUT):
        if role in (A, SCALE_A) and has(problem, role):
            part.operands[role] = some_rows(&problem.operands[role], first, rows)
    thin_out(&part.operands[B], 1, step)
    if has(problem, BIAS):
        thin_out(&part.operands[BIAS], 2, step)
    if has(problem, SCALE_B):
        thin_out(&part.operands[SCALE_B], 2, max(1, step // max(1, problem.block_columns)))
    if problem.block_columns:
        part.block_columns = max(1, problem.block_columns // step)
    part.operands[OUT] = scores_layout(rows, column_count(&part), scores)
    part.given &= ~(1 << INDICES)
    part.options.best = 0
    if not has_few_scores(problem):
        part.options.accumulation = INVARIANT
    return part


cdef Passes plan_passes(const GemmProblem* problem, bint is_fused) noexcept nogil:
    cdef Passes passes
    cdef int best = problem.options.best
    cdef int64_t rows = row_count(&problem.operands[OUT]), columns = column_count(problem)
    cdef int64_t most_stored = max(few_columns(problem), <int64_t>COLUMNS_PER_BEST * best)
    memset(&passes, 0, sizeof(passes))
    # An odd step is less likely to match a period of the data, but the columns of a block must keep their one scale.
    passes.thinning, passes.first_step = 16 if problem.block_columns == SCALE_BLOCK else 17, 1
    passes.filters = columns > most_stored
    if passes.filters and best > 1:
        while ceil_div(columns, passes.first_step) > most_stored:
            passes.first_step *= passes.thinning
        # About thinning * best scores reach a floor, and this leaves five standard deviations or more to spare.
        passes.capacity = passes.thinning * (best * 3 // 2 + 16)
    if best > 1 or not passes.filters:
        passes.stored_columns = ceil_div(columns, passes.first_step)

    cdef int64_t key_bytes = 8 * (best + passes.capacity) * passes.filters
    cdef int64_t most_rows = MOST_SCRATCH_BYTES // (4 * passes.stored_columns + key_bytes)
    passes.rows = ceil_div(rows, ceil_div(rows, most_rows))
    cdef Tensor scores = scores_layout(passes.rows, passes.stored_columns, NULL)
    reserve(&passes.scratch_bytes, packed_bytes(&scores) if passes.stored_columns else 0)
    passes.keys_offset = reserve(&passes.scratch_bytes, passes.rows * key_bytes)
    passes.counts_offset = reserve(&passes.scratch_bytes, passes.rows * sizeof(unsigned) * (passes.capacity > 0))
    cdef GemmProblem whole
    cdef GemmShape shape
    if has_few_scores(problem):
        whole = sample(problem, 0, rows, 1, NULL)
        shape = shape_of(&whole, is_fused)
        passes.slices_offset = reserve(&passes.scratch_bytes, most_slice_sum_bytes(&whole, &shape))
    return passes


cdef size_t selection_bytes(const GemmProblem* problem, bint is_fused) noexcept nogil:
    return plan_passes(problem, is_fused).scratch_bytes


cdef struct Launcher:
    Device* device
    const Hardware* hardware
    const Kernels* kernels
    CUstream stream
    char* scratch
    bint is_fused
    Passes passes


cdef Status score(const Launcher* launcher, const GemmProblem* part, const SelectParams* select) noexcept nogil:
    cdef Choice choice
    cdef GemmShape shape = shape_of(part, launcher.is_fused)
    shape.selects = select.scores == NULL
    choose(launcher.hardware, &shape, &choice)
    if choice.k_slices > 1:
        sums = launcher.scratch + launcher.passes.slices_offset
        return launch_slices(launcher.device, part, &choice, sums, launcher.stream)
    return launch_gemm_kernel(launcher.device, part, &choice, launcher.stream, &select.list)


cdef Status select_best(const Launcher* launcher, SelectParams* params) noexcept nogil:
    cdef int sharers = 32 if params.rows >= ROWS_FOR_WARPS else SELECT_THREADS
    function = launcher.kernels.select_best
    if not launcher.passes.stored_columns:
        function, sharers = launcher.kernels.select_single, 1
    cdef int rows = SELECT_THREADS // sharers
    cdef Geometry geometry = Geometry(ceil_div(params.rows, rows), 1, sharers, rows, 1, 0)
    return launch_kernel(launcher.device, function, geometry, params, launcher.stream)


cdef Status launch_rows(const Launcher* launcher, const GemmProblem* problem, int64_t first, int rows) noexcept nogil:
    cdef const Passes* passes = &launcher.passes
    cdef const Tensor* indices = &problem.operands[INDICES]
    cdef int step = passes.first_step
    cdef GemmProblem part
    cdef SelectParams params
    memset(&params, 0, sizeof(params))
    params.rows, params.columns, params.index_dtype = rows, passes.stored_columns, indices.dtype
    params.list.best, params.list.capacity = problem.options.best, passes.capacity
    params.list.keys = <unsigned long long*>(launcher.scratch + passes.keys_offset)
    params.list.counts = <unsigned*>(launcher.scratch + passes.counts_offset)
    params.scores = <float*>launcher.scratch if passes.stored_columns else NULL
    cdef Status status = success() if passes.stored_columns else select_best(launcher, &params)
    while step and not status.code:
        part = sample(problem, first, rows, step, launcher.scratch)
        params.list.column_step, params.pitch = step, part.operands[OUT].strides[0]
        if step == 1:
            params.values = <float*>some_rows(&problem.operands[OUT], first, rows).data
            params.indices = some_rows(indices, first, rows).data
        status = score(launcher, &part, &params)
        if not status.code:
            status = select_best(launcher, &params)
        params.scores, step = NULL, step // passes.thinning
    return status


cdef Status launch_selection(
    Device* device, const GemmProblem* problem, bint is_fused, char* scratch, CUstream stream
) noexcept nogil:
    cdef Launcher launcher = Launcher(device, NULL, NULL, stream, scratch, is_fused, plan_passes(problem, is_fused))
    cdef int64_t first = 0, rows = row_count(&problem.operands[OUT])
    cdef Status status = load_kernels(device, &launcher.kernels)
    if not status.code:
        status = find_hardware(device, stream, &launcher.hardware)
    while first < rows and not status.code:
        status = launch_rows(&launcher, problem, first, min(launcher.passes.rows, rows - first))
        first += launcher.passes.rows
    return status
