"""Runs a product whose K is cut into slices: a batch of raw sums into scratch memory, and a kernel that adds them."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from fp8mm._base.operands cimport OUT, ROLE_COUNT, SCALE_A, SCALE_B, A, B
from fp8mm._base.params cimport SLICE_SUM_COLUMNS, SLICE_SUM_THREADS, SliceSumParams
from fp8mm._base.problem cimport BATCHED, NO_ACTIVATION, has
from fp8mm._base.tensor cimport FLOAT32, Tensor, ceil_div, element_bytes
from fp8mm._launch.cubins cimport Kernels, load_kernels
from fp8mm._launch.gemm cimport launch_gemm_kernel
from fp8mm._launch.rows cimport (
    Matrices, find_matrices, matrix_axes_of, operand_params, packed_bytes, packed_like, row_length
)
from fp8mm._launch.submit cimport Geometry, launch_kernel
from fp8mm._planner.choice cimport most_slices

cdef enum:
    MOST_SHARERS = 8
    SLICES_PER_SHARER = 4  # A thread has this many loads in flight.


cdef Tensor repeated(const GemmProblem* problem, int role, int count) noexcept nogil:
    """Returns an operand's one matrix as a batch of `count`."""
    cdef const Tensor* tensor = &problem.operands[role]
    cdef Tensor batch = tensor[0]
    cdef Matrices matrices
    find_matrices(tensor, matrix_axes_of(problem, role), &matrices)
    batch.rank = 3
    batch.shape[0], batch.shape[1], batch.shape[2] = count, matrices.rows, row_length(tensor)
    batch.strides[0], batch.strides[1] = 0, matrices.row_stride // element_bytes(tensor.dtype)
    batch.strides[2] = tensor.strides[tensor.rank - 1]
    return batch


cdef Tensor sums_layout(const GemmProblem* problem, int slices, char* data) noexcept nogil:
    cdef Tensor model = repeated(problem, OUT, slices)
    model.dtype = FLOAT32
    return packed_like(&model, data)


cdef size_t slice_sum_bytes(const GemmProblem* problem, int slices) noexcept nogil:
    cdef Tensor sums = sums_layout(problem, slices, NULL)
    return packed_bytes(&sums)


cdef size_t most_slice_sum_bytes(const GemmProblem* problem, const GemmShape* shape) noexcept nogil:
    """This is enough on any device."""
    return slice_sum_bytes(problem, most_slices(shape)) if most_slices(shape) > 1 else 0


cdef GemmProblem raw_sums_problem(const GemmProblem* problem, const Tensor* sums) noexcept nogil:
    """Block scales belong to the sums. Rowwise ones wait for the second kernel, with the rest of the epilogue."""
    cdef GemmProblem raw = problem[0]
    cdef int role
    raw.grouping, raw.groups, raw.options.activation = BATCHED, sums.shape[0], NO_ACTIVATION
    raw.given, raw.operands[OUT] = 1 << OUT, sums[0]
    for role in range(ROLE_COUNT):
        if role in (A, B, SCALE_A, SCALE_B):
            raw.given |= 1 << role
            raw.operands[role] = repeated(problem, role, raw.groups)
        if role in (SCALE_A, SCALE_B) and not problem.block_columns:
            raw.operands[role].data, raw.operands[role].dtype, raw.operands[role].value = NULL, FLOAT32, 1
    return raw


cdef Status launch_sum(Device* device, const GemmProblem* problem, const Tensor* sums, CUstream stream) noexcept nogil:
    cdef const Kernels* kernels
    cdef Status status = load_kernels(device, &kernels)
    if status.code:
        return status
    cdef SliceSumParams params
    cdef int role, sharers = 1
    memset(&params, 0, sizeof(params))
    params.sums, params.pitch = <float*>sums.data, sums.strides[1]
    params.slices, params.m, params.n = sums.shape[0], sums.shape[1], sums.shape[2]
    params.activation = problem.options.activation
    for role in range(ROLE_COUNT):
        if has(problem, role) and not (problem.block_columns and role in (SCALE_A, SCALE_B)):
            params.given |= 1 << role
            params.operands[role] = operand_params(&problem.operands[role], matrix_axes_of(problem, role))
    while sharers < MOST_SHARERS and sharers * SLICES_PER_SHARER < params.slices:
        sharers *= 2
    cdef int across = SLICE_SUM_THREADS // sharers
    cdef int64_t blocks = ceil_div(<int64_t>params.m * params.pitch, across * SLICE_SUM_COLUMNS)
    return launch_kernel(device, kernels.sum_slices, Geometry(blocks, 1, across, sharers, 1, 0), &params, stream)


cdef Status launch_slices(
    Device* device, const GemmProblem* problem, const Choice* choice, char* sums, CUstream stream
) noexcept nogil:
    cdef Tensor layout = sums_layout(problem, choice.k_slices, sums)
    cdef GemmProblem raw = raw_sums_problem(problem, &layout)
    cdef Status status = launch_gemm_kernel(device, &raw, choice, stream)
    return status if status.code else launch_sum(device, problem, &layout, stream)
