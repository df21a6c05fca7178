"""Takes operands through scratch memory, in a layout that every kernel can use."""

from libc.stdint cimport int64_t

from fp8mm._base.operands cimport OUT, PER_ROW, ROLE_COUNT, B, is_written, operand
from fp8mm._base.problem cimport format_of
from fp8mm._base.tensor cimport dense_like, element_count
from fp8mm._cuda.loader cimport success
from fp8mm._launch.arena cimport reserve
from fp8mm._launch.rows cimport (
    Matrices, distinct_matrices, find_matrices, matrix_axes_of, packed_bytes, packed_like, tiled_columns
)
from fp8mm._launch.tensor_maps cimport UNEVEN_ROWS
from fp8mm._launch.walk cimport launch_copy


cdef const char* why_uneven(const GemmProblem* problem, int role) noexcept nogil:
    cdef const Tensor* tensor = &problem.operands[role]
    cdef Matrices matrices
    if find_matrices(tensor, matrix_axes_of(problem, role), &matrices) or element_count(tensor) == 0:
        return NULL
    return UNEVEN_ROWS


cdef Tensor staged_layout(const GemmProblem* problem, int role) noexcept nogil:
    cdef Tensor model = distinct_matrices(problem, role)
    if role == B:
        model.dtype, model.shape[1] = format_of(problem, B), tiled_columns(problem)
    return dense_like(&model, model.dtype) if operand(role).shape == PER_ROW else packed_like(&model, NULL)


cdef void add_detour(
    Detours* detours, const GemmProblem* problem, int role, const char* reason, size_t* scratch_bytes
) noexcept nogil:
    cdef Tensor layout = staged_layout(problem, role)
    detours.roles |= 1 << role
    detours.reasons[role], detours.offsets[role] = reason, reserve(scratch_bytes, packed_bytes(&layout))


cdef inline Tensor in_halves(const Tensor* weight, int64_t rows) noexcept nogil:
    """Views [G, N, K] as [G, 2, rows, K], which leaves out any padding after each half."""
    cdef Tensor halves = weight[0]
    halves.rank = 4
    halves.shape[1], halves.shape[2], halves.shape[3] = 2, rows, weight.shape[2]
    halves.strides[1] = weight.shape[1] // 2 * weight.strides[1]
    halves.strides[2], halves.strides[3] = weight.strides[1], weight.strides[2]
    return halves


cdef Status take_detour(Device* device, GemmProblem* problem, int role, char* place, CUstream stream) noexcept nogil:
    cdef Tensor source = problem.operands[role]
    cdef Tensor target = staged_layout(problem, role)
    target.data = place
    problem.operands[role] = target
    if role == B and problem.options.gated:
        target, source = in_halves(&target, source.shape[1] // 2), in_halves(&source, source.shape[1] // 2)
    return success() if is_written(role) else launch_copy(device, &source, &target, stream)


cdef Status take_detours(
    Device* device, GemmProblem* problem, const Detours* detours, char* scratch, CUstream stream
) noexcept nogil:
    cdef Status status = success()
    cdef int role = 0
    while detours.roles >> role and not status.code:
        if has_detour(detours, role):
            status = take_detour(device, problem, role, scratch + detours.offsets[role], stream)
        role += 1
    return status


cdef Status return_results(
    Device* device, const GemmProblem* staged, const GemmProblem* given, const Detours* detours, CUstream stream
) noexcept nogil:
    cdef Status status = success()
    cdef int role
    for role in range(OUT, ROLE_COUNT):
        if has_detour(detours, role) and not status.code:
            status = launch_copy(device, &staged.operands[role], &given.operands[role], stream)
    return status
