"""Plans and runs a whole GEMM: the copies and quantization that its arrays need, and the kernel between them."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from fp8mm._base.operands cimport CODES, OUT, RMS_WEIGHT, ROLE_COUNT, SCALE_A, A, B, operand, scale_role
from fp8mm._base.params cimport MASKED_STORE
from fp8mm._base.problem cimport (
    ALONG_K, DENSE, SCALE_BLOCK, QuantizeProblem, format_of, has, is_ragged, quantizes_input, shares_codes
)
from fp8mm._base.tensor cimport (
    E4M3, FLOAT32, PITCH_BYTES, ceil_div, element_bytes, element_count, is_fp8, make_dense, padded_pitch, span_of,
    swap_axes
)
from fp8mm._cuda.loader cimport success
from fp8mm._launch.arena cimport Arena, any_scratch, close_arena, open_arena, reserve
from fp8mm._launch.detours cimport add_detour, has_detour, return_results, staged_layout, take_detours, why_uneven
from fp8mm._launch.gemm cimport launch_gemm_kernel, pick_store, shape_of
from fp8mm._launch.groups cimport describe_padding, launch_padding, plan_padding, use_padded
from fp8mm._launch.hardware cimport find_hardware
from fp8mm._launch.quantize cimport quantize_scratch_bytes, quantize_with_scratch
from fp8mm._launch.rows cimport (
    distinct_matrices, has_aligned_rows, is_stack, matrix_axes_of, packed_bytes, packed_like, row_count, row_length,
    tiled_columns
)
from fp8mm._launch.selection cimport has_few_scores, launch_selection, selection_bytes
from fp8mm._launch.slices cimport launch_slices, most_slice_sum_bytes, slice_sum_bytes
from fp8mm._launch.tensor_maps cimport why_tma_cannot_address
from fp8mm._planner.catalog cimport Variant, variants
from fp8mm._planner.choice cimport GemmShape, Hardware, cluster_size
from fp8mm._planner.search cimport choose

from fp8mm._plan import Plan

cdef enum:
    MOST_FUSED_K = 8192
    MOST_GATHERED_ROWS = 64  # Taller tiles fetch a's block scales in bulk, if those of one block of K are contiguous.


cdef bint is_worth_fusing(const GemmProblem* problem) noexcept nogil:
    """Every block repeats the quantization. That beats a kernel of its own only for a single row that is not long.

    The answer decides the split of K, and so the bits: it must not depend on the layout.
    """
    cdef const Tensor* x = &problem.operands[A]
    return (
        quantizes_input(problem) and row_count(x) == 1 and 0 < row_length(x) <= MOST_FUSED_K
        and row_length(x) * element_bytes(x.dtype) % PITCH_BYTES == 0
        and problem.grouping == DENSE
        and format_of(problem, B) == E4M3  # Fused variants are compiled only for these weights.
        and not problem.block_columns and not has(problem, RMS_WEIGHT)
        and (not problem.options.best or has_few_scores(problem))
    )


cdef inline int64_t scale_pitch(const GemmProblem* problem, int role) noexcept nogil:
    """Returns how far apart the scales of successive blocks of K lie, or 0 if each row's scales are together."""
    if role != A or not problem.block_columns or is_ragged(problem.grouping) or shares_codes(problem):
        return 0
    cdef Tensor a = distinct_matrices(problem, A)
    cdef int64_t rows = row_count(&a)
    return padded_pitch(rows * sizeof(float)) // sizeof(float) if rows > MOST_GATHERED_ROWS else 0


cdef void lay_out_quantized(const GemmProblem* problem, int role, Quantization* layout) noexcept nogil:
    """The scales have the axes that a QuantizeProblem gives them."""
    cdef Tensor* scales = &layout.scales
    scales[0] = distinct_matrices(problem, role)
    scales.dtype = E4M3
    layout.codes = packed_like(scales, NULL)
    scales.dtype = FLOAT32
    scales.shape[scales.rank - 1] = ceil_div(row_length(scales), SCALE_BLOCK) if problem.block_columns else 1
    if role == B and problem.block_columns:
        scales.shape[1] = ceil_div(scales.shape[1], problem.block_columns)
    cdef int64_t pitch = scale_pitch(problem, role)
    scales.rank -= pitch != 0
    make_dense(scales)
    if pitch:
        scales.strides[scales.rank] = pitch
        scales.rank += 1


cdef inline bint has_fixed_scale(const GemmProblem* problem, int role) noexcept nogil:
    """Only a floating a can have one."""
    return has(problem, scale_role(role))


cdef void fill_quantization(
    QuantizeProblem* quantization, const GemmProblem* problem, const GemmPlan* plan, int role, char* scratch
) noexcept nogil:
    cdef const Quantization* layout = &plan.quantizations[role]
    quantization.x, quantization.data = distinct_matrices(problem, role), layout.codes
    quantization.data.data = scratch + layout.codes_offset
    quantization.scale = NULL if has_fixed_scale(problem, role) else <float*>(scratch + layout.scales_offset)
    quantization.per_tensor, quantization.other_way = False, NULL
    quantization.amax_limit = problem.options.amax_limit if role == A else INFINITY
    quantization.block_rows = problem.block_columns != 0 if role == A else problem.block_columns
    quantization.normalizes = role == A and has(problem, RMS_WEIGHT)
    if quantization.normalizes:
        quantization.rms_weight, quantization.rms_eps = problem.operands[RMS_WEIGHT], problem.options.rms_eps
        quantization.addition = problem.addition


cdef inline bint has_own_codes(const GemmPlan* plan, int role) noexcept nogil:
    return plan.is_quantized[role] and not (role == B and plan.shares_codes)


cdef void plan_quantizations(const GemmProblem* problem, GemmPlan* plan) noexcept nogil:
    cdef QuantizeProblem quantization
    cdef Quantization* layout
    cdef size_t most_scratch = 0
    cdef int role
    if row_length(&problem.operands[A]) == 0:
        return
    plan.is_quantized[A] = quantizes_input(problem) and not plan.is_fused
    plan.is_quantized[B] = not is_fp8(problem.operands[B].dtype)
    plan.shares_codes = plan.is_quantized[A] and shares_codes(problem)
    for role in range(B + 1):
        if not plan.is_quantized[role]:
            continue
        layout = &plan.quantizations[role]
        lay_out_quantized(problem, role, layout)
        if not has_own_codes(plan, role):
            layout.codes_offset = plan.quantizations[A].codes_offset
            layout.scales_offset = plan.quantizations[A].scales_offset
            continue
        layout.codes_offset = reserve(&plan.scratch_bytes, packed_bytes(&layout.codes))
        if not has_fixed_scale(problem, role):
            layout.scales_offset = reserve(&plan.scratch_bytes, span_of(&layout.scales).size)
        fill_quantization(&quantization, problem, plan, role, any_scratch())
        most_scratch = max(most_scratch, quantize_scratch_bytes(&quantization, has_fixed_scale(problem, role)))
    plan.quantize_offset = reserve(&plan.scratch_bytes, most_scratch)


cdef inline void share_among_groups(Tensor* stack, int groups) noexcept nogil:
    if stack.shape[0] == 1:
        stack.shape[0], stack.strides[0] = groups, 0


cdef void replace_floats(GemmProblem* problem, const GemmPlan* plan, int role, char* scratch) noexcept nogil:
    """Puts the codes and the scales in the place of a quantized operand."""
    cdef const Quantization* layout = &plan.quantizations[role]
    cdef Tensor* codes = &problem.operands[role]
    cdef Tensor* scales = &problem.operands[scale_role(role)]
    codes[0] = layout.codes
    codes.data = scratch + layout.codes_offset
    if has_fixed_scale(problem, role):
        return
    problem.given |= 1 << scale_role(role)
    scales[0] = layout.scales
    scales.data = scratch + layout.scales_offset
    if role == B:
        swap_axes(scales, 1, 2)
    if is_stack(problem, role):
        share_among_groups(codes, problem.groups)
        share_among_groups(scales, problem.groups)


cdef inline bint may_be_staged(const GemmProblem* problem, int role) noexcept nogil:
    """This quickly rules out most operands: with one axis of rows, the rows are evenly spaced."""
    return role in (A, B) or (has(problem, role) and problem.operands[role].rank > matrix_axes_of(problem, role) + 2)


cdef const char* why_staged(const GemmProblem* problem, const GemmPlan* plan, int role) noexcept nogil:
    """Returns why the kernel cannot use an operand where it is, or NULL if it can."""
    cdef const Tensor* tensor = &problem.operands[role]
    if operand(role).types != CODES:
        return why_uneven(problem, role)
    if element_count(tensor) == 0:
        return NULL
    if role == B and tiled_columns(problem) != tensor.shape[1]:
        return "its halves are not multiples of 8 rows"
    if role == A and plan.is_fused:
        if not has_aligned_rows(tensor, PITCH_BYTES):
            return "it is strided or unaligned"
    elif not plan.is_quantized[role]:
        return why_tma_cannot_address(tensor, matrix_axes_of(problem, role))
    return NULL


cdef void plan_detours(const GemmProblem* problem, GemmPlan* plan) noexcept nogil:
    cdef const char* reason
    cdef int role
    for role in range(ROLE_COUNT):
        if may_be_staged(problem, role):
            reason = why_staged(problem, plan, role)
            if reason != NULL:
                add_detour(&plan.detours, problem, role, reason, &plan.scratch_bytes)


cdef bint start_plan(const GemmProblem* problem, GemmPlan* plan, GemmShape* shape) noexcept nogil:
    """Plans what does not depend on the device. Returns whether there is a kernel left to choose."""
    cdef GemmProblem padded
    memset(plan, 0, <char*>plan.quantizations - <char*>plan)
    plan.is_empty = element_count(&problem.operands[OUT]) == 0
    if plan.is_empty:
        return False
    if problem.grouping == ALONG_K:
        plan_padding(problem, &plan.padding, &plan.scratch_bytes)
        padded = problem[0]
        use_padded(&padded, &plan.padding, any_scratch())
        problem = &padded
    plan.is_fused = is_worth_fusing(problem)
    plan_quantizations(problem, plan)
    plan_detours(problem, plan)
    if problem.options.best:
        plan.sums_offset = reserve(&plan.scratch_bytes, selection_bytes(problem, plan.is_fused))
        return False
    shape[0] = shape_of(problem, plan.is_fused)
    return True


cdef size_t gemm_scratch_bytes(const GemmProblem* problem) noexcept nogil:
    cdef GemmPlan plan
    cdef GemmShape shape
    if start_plan(problem, &plan, &shape):
        reserve(&plan.scratch_bytes, most_slice_sum_bytes(problem, &shape))
    return plan.scratch_bytes


cdef Status plan_gemm(Device* device, const GemmProblem* problem, GemmPlan* plan, CUstream stream) noexcept nogil:
    cdef const Hardware* hardware
    cdef GemmShape shape
    if not start_plan(problem, plan, &shape):
        return success()
    cdef Status status = find_hardware(device, stream, &hardware)
    if status.code:
        return status
    choose(hardware, &shape, &plan.choice)
    if plan.choice.k_slices > 1:
        plan.sums_offset = reserve(&plan.scratch_bytes, slice_sum_bytes(problem, plan.choice.k_slices))
    return status


cdef Status quantize_operand(
    Device* device, const GemmProblem* problem, const GemmPlan* plan, int role, char* scratch, CUstream stream
) noexcept nogil:
    cdef const Tensor* fixed_scale = NULL
    cdef QuantizeProblem quantization
    if has_fixed_scale(problem, role):
        fixed_scale = &problem.operands[SCALE_A]
    fill_quantization(&quantization, problem, plan, role, scratch)
    return quantize_with_scratch(
        device, &quantization, fixed_scale, scale_pitch(problem, role), role == A, scratch + plan.quantize_offset,
        stream
    )


cdef Status run_through_scratch(
    Device* device, const GemmProblem* problem, const GemmPlan* plan, char* scratch, CUstream stream
) noexcept nogil:
    cdef GemmProblem staged = problem[0]
    cdef Status status = success()
    cdef int role
    if problem.grouping == ALONG_K:
        status = launch_padding(device, problem, &plan.padding, scratch, stream)
        use_padded(&staged, &plan.padding, scratch)
    for role in range(B, A - 1, -1):
        if not status.code and has_own_codes(plan, role):
            status = quantize_operand(device, problem, plan, role, scratch, stream)
        if plan.is_quantized[role]:
            replace_floats(&staged, plan, role, scratch)
    if not status.code:
        status = take_detours(device, &staged, &plan.detours, scratch, stream)
    if not status.code and problem.options.best:
        status = launch_selection(device, &staged, plan.is_fused, scratch + plan.sums_offset, stream)
    elif not status.code and plan.choice.k_slices > 1:
        status = launch_slices(device, &staged, &plan.choice, scratch + plan.sums_offset, stream)
    elif not status.code:
        status = launch_gemm_kernel(device, &staged, &plan.choice, stream)
    return status if status.code else return_results(device, &staged, problem, &plan.detours, stream)


cdef Status launch_gemm(
    Device* device, const GemmProblem* problem, const GemmPlan* plan, void* scratch, CUstream stream
) noexcept nogil:
    if plan.is_empty:
        return success()
    if plan.scratch_bytes == 0:
        return launch_gemm_kernel(device, problem, &plan.choice, stream)
    cdef Arena arena
    cdef Status status = open_arena(&arena, device, plan.scratch_bytes, scratch, stream)
    if not status.code:
        status = run_through_scratch(device, problem, plan, arena.memory, stream)
    return close_arena(&arena, device, status, stream)


cdef tuple describe_repacking(const GemmProblem* problem, const GemmPlan* plan):
    cdef int role
    steps = describe_padding(problem) if problem.grouping == ALONG_K else []
    for role in range(ROLE_COUNT):
        name = operand(role).name.decode()
        if role in (A, B) and plan.is_quantized[role]:
            steps.append(f"{name}: it is quantized" if has_own_codes(plan, role) else "b: it shares the codes of a")
        if has_detour(&plan.detours, role):
            steps.append(f"{name}: {plan.detours.reasons[role].decode()}")
    return tuple(steps)


cdef object describe_gemm(const GemmProblem* problem, const GemmPlan* plan, int ordinal):
    if plan.is_empty:
        return Plan(backend="cuda", device=f"cuda:{ordinal}", kernel="none", promotes=True)
    cdef const Variant* variant = &variants[plan.choice.variant]
    cdef Tensor out = problem.operands[OUT]
    if has_detour(&plan.detours, OUT):
        out = staged_layout(problem, OUT)
    cdef int store = MASKED_STORE if plan.choice.k_slices > 1 else pick_store(problem, &out, &plan.choice)
    return Plan(
        backend="cuda",
        device=f"cuda:{ordinal}",
        kernel=variant.name.decode(),
        promotes=variant.promotes,
        split_k=plan.choice.split_k * plan.choice.k_slices,
        grid=plan.choice.clusters * cluster_size(&plan.choice),
        cluster=cluster_size(&plan.choice),
        stages=plan.choice.stages,
        store=("tma", "shifted", "packed", "masked")[store],
        repacking=describe_repacking(problem, plan),
        scratch_bytes=plan.scratch_bytes,
    )
