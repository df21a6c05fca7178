"""Plans and runs a whole GEMM: the copies and quantization that its arrays need, and the kernel between them."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from fp8mm._catalog cimport Variant, variants
from fp8mm._choice cimport GemmShape, cluster_size
from fp8mm._device cimport allocate, release
from fp8mm._driver cimport first_failure, success
from fp8mm._kernels cimport Kernels, load_kernels
from fp8mm._launch_gemm cimport UNEVEN_ROWS, launch_gemm_kernel, pick_store, why_tma_cannot_address
from fp8mm._launch_quantize cimport quantize_scratch_bytes, quantize_with_scratch
from fp8mm._launch_walk cimport launch_copy
from fp8mm._planner cimport choose, take_whole_sms
from fp8mm._problem cimport BATCHED, E4M3, E5M2, FLOAT32, GROUPED, DType, Factor, QuantizeProblem, Tensor, element_bytes
from fp8mm._rows cimport (
    has_aligned_rows,
    merge_axes,
    packed_like,
    packed_size,
    row_count,
    row_length,
    scratch_size,
)
from fp8mm._tensor cimport PITCH_BYTES, element_count, make_dense, swap_axes

from fp8mm._plan import Plan

cdef enum:
    MOST_FUSED_K = 8192


cdef inline bint quantizes(const GemmProblem* problem) noexcept nogil:
    return problem.a.dtype != E4M3 and problem.a.dtype != E5M2


cdef inline bint quantizes_first(const GemmProblem* problem, const GemmPlan* plan) noexcept nogil:
    """In a kernel of its own."""
    return quantizes(problem) and not plan.is_fused


cdef bint is_worth_fusing(const GemmProblem* problem) noexcept nogil:
    """Every block repeats the quantization. That beats a kernel of its own only for a single row that is not long.

    The answer decides the split of K, and so the bits: it must not depend on the layout.
    """
    cdef const Tensor* x = &problem.a
    return (
        row_count(x) == 1 and row_length(x) <= MOST_FUSED_K
        and row_length(x) * element_bytes(x.dtype) % PITCH_BYTES == 0
        and problem.b.dtype == E4M3  # the only weights that a fused variant is compiled for
    )


cdef inline Tensor weight_rows(const GemmProblem* problem) noexcept nogil:
    """b as [G, N, K]. One matrix that all groups share counts once, so that it is repacked once."""
    cdef Tensor rows = problem.b
    swap_axes(&rows, 1, 2)
    if rows.strides[0] == 0:
        rows.shape[0] = 1
    return rows


cdef inline Tensor dense_row_scales(const GemmProblem* problem, DType dtype, char* data) noexcept nogil:
    cdef Tensor scales = problem.a
    scales.data, scales.dtype, scales.rank = data, dtype, problem.a.rank - 1
    make_dense(&scales)
    return scales


cdef inline Detour reserve(GemmPlan* plan, const char* reason, size_t size) noexcept nogil:
    cdef Detour detour = Detour(reason, plan.scratch_bytes)
    plan.scratch_bytes += size
    return detour


cdef void plan_inputs(const GemmProblem* problem, GemmPlan* plan) noexcept nogil:
    cdef int matrix_axes = problem.grouping == BATCHED
    cdef const Tensor* scales = &problem.scale_a.tensor
    cdef int64_t stride
    cdef const char* reason
    cdef QuantizeProblem quantization
    plan.is_fused = quantizes(problem) and is_worth_fusing(problem)
    if plan.is_fused:
        if not has_aligned_rows(&problem.a, PITCH_BYTES):
            plan.a = reserve(plan, "it is strided or unaligned", packed_size(&problem.a, problem.a.dtype))
    elif quantizes(problem):
        plan.a = reserve(plan, "it is quantized", packed_size(&problem.a, E4M3))
        if not problem.input_scaling.is_static:
            plan.scale_a = reserve(plan, "it is computed", scratch_size(row_count(&problem.a) * sizeof(float)))
        quantization.x, quantization.per_tensor = problem.a, False
        plan.quantize_offset = reserve(plan, NULL, quantize_scratch_bytes(&quantization)).offset
    else:
        reason = why_tma_cannot_address(&problem.a, matrix_axes)
        if reason != NULL:
            plan.a = reserve(plan, reason, packed_size(&problem.a, problem.a.dtype))
        if scales.data != NULL and not merge_axes(scales, matrix_axes, scales.rank, &stride):
            plan.scale_a = reserve(plan, UNEVEN_ROWS, scratch_size(element_count(scales) * element_bytes(scales.dtype)))

    cdef Tensor weights = weight_rows(problem)
    reason = why_tma_cannot_address(&weights, 1)
    if reason != NULL:
        plan.b = reserve(plan, reason, packed_size(&weights, weights.dtype))


cdef Status plan_gemm(Device* device, const GemmProblem* problem, GemmPlan* plan) noexcept nogil:
    memset(plan, 0, sizeof(GemmPlan))
    plan.is_empty = element_count(&problem.out) == 0
    if plan.is_empty:
        return success()
    cdef const Kernels* kernels
    cdef Status status = load_kernels(device, &kernels)
    if status.code:
        return status

    cdef bint is_batched = problem.grouping == BATCHED
    cdef int64_t stride
    if row_length(&problem.a):
        plan_inputs(problem, plan)
    if not merge_axes(&problem.out, is_batched, problem.out.rank - 1, &stride):
        plan.out = reserve(plan, UNEVEN_ROWS, packed_size(&problem.out, problem.out.dtype))

    cdef GemmShape shape = GemmShape(
        m=problem.out.shape[1] if is_batched else row_count(&problem.out),
        n=row_length(&problem.out),
        k=row_length(&problem.a),
        groups=problem.b.shape[0],
        has_offsets=problem.grouping == GROUPED,
        a_format=FLOAT32 if plan.is_fused else E4M3 if quantizes(problem) else problem.a.dtype,
        b_format=problem.b.dtype,
        accumulation=problem.accumulation,
    )
    choose(device.ordinal, &kernels.hardware, &shape, &plan.choice)
    if quantizes_first(problem, plan):
        take_whole_sms(&kernels.hardware, &plan.choice)
    return status


cdef Status stage_quantized(
    Device* device, const GemmProblem* problem, const GemmPlan* plan, char* scratch, GemmProblem* staged,
    CUstream stream
) noexcept nogil:
    cdef bint is_static = problem.input_scaling.is_static
    staged.a = packed_like(&problem.a, E4M3, scratch + plan.a.offset)
    cdef char* scales = NULL if is_static else scratch + plan.scale_a.offset
    if not is_static:
        staged.scale_a.tensor = dense_row_scales(problem, FLOAT32, scales)
    cdef QuantizeProblem quantization = QuantizeProblem(
        problem.a, staged.a, <float*>scales, False, problem.input_scaling.amax_limit
    )
    cdef const Factor* given_scale = &problem.input_scaling.static_scale if is_static else NULL
    return quantize_with_scratch(device, &quantization, given_scale, scratch + plan.quantize_offset, stream)


cdef Status stage_rows(
    Device* device, const GemmProblem* problem, const GemmPlan* plan, char* scratch, GemmProblem* staged,
    CUstream stream
) noexcept nogil:
    """Brings a and its scale into layouts that the kernel reads, and points `staged` at them."""
    cdef Status status = success()
    if quantizes_first(problem, plan):
        return stage_quantized(device, problem, plan, scratch, staged, stream)
    if plan.a.reason != NULL:
        staged.a = packed_like(&problem.a, problem.a.dtype, scratch + plan.a.offset)
        status = launch_copy(device, &problem.a, &staged.a, stream)
    if not status.code and plan.scale_a.reason != NULL:
        staged.scale_a.tensor = dense_row_scales(problem, problem.scale_a.tensor.dtype, scratch + plan.scale_a.offset)
        status = launch_copy(device, &problem.scale_a.tensor, &staged.scale_a.tensor, stream)
    return status


cdef Status run_through_scratch(
    Device* device, const GemmProblem* problem, const GemmPlan* plan, char* scratch, CUstream stream
) noexcept nogil:
    cdef GemmProblem staged = problem[0]
    cdef Tensor weights = weight_rows(problem), staged_weights = weights
    cdef Status status = success()
    if plan.b.reason != NULL:
        staged_weights = packed_like(&weights, weights.dtype, scratch + plan.b.offset)
        status = launch_copy(device, &weights, &staged_weights, stream)
    if not status.code and row_length(&problem.a):
        status = stage_rows(device, problem, plan, scratch, &staged, stream)
    if plan.out.reason != NULL:
        staged.out = packed_like(&problem.out, problem.out.dtype, scratch + plan.out.offset)
    if not status.code:
        status = launch_gemm_kernel(device, &staged, &staged_weights, &plan.choice, stream)
    if not status.code and plan.out.reason != NULL:
        status = launch_copy(device, &staged.out, &problem.out, stream)
    return status


cdef Status launch_gemm(
    Device* device, const GemmProblem* problem, const GemmPlan* plan, void* scratch, CUstream stream
) noexcept nogil:
    if plan.is_empty:
        return success()
    cdef Tensor weights
    if plan.scratch_bytes == 0:
        weights = weight_rows(problem)
        return launch_gemm_kernel(device, problem, &weights, &plan.choice, stream)
    if scratch != NULL:
        return run_through_scratch(device, problem, plan, <char*>scratch, stream)
    cdef Status status = allocate(device, plan.scratch_bytes, stream, &scratch)
    if status.code:
        return status
    status = run_through_scratch(device, problem, plan, <char*>scratch, stream)
    return first_failure(status, release(device, scratch, stream))


cdef tuple describe_copy(str name, const char* reason):
    return () if reason == NULL else (f"{name}: {reason.decode()}",)


cdef tuple describe_repacking(const GemmPlan* plan):
    return (
        describe_copy("a", plan.a.reason)
        + describe_copy("b", plan.b.reason)
        + describe_copy("scale_a", plan.scale_a.reason)
        + describe_copy("out", plan.out.reason)
    )


cdef object describe_gemm(const GemmProblem* problem, const GemmPlan* plan, int ordinal):
    if plan.is_empty:
        return Plan(backend="cuda", device=f"cuda:{ordinal}", kernel="none", promotes=True)
    cdef const Variant* variant = &variants[plan.choice.variant]
    cdef Tensor out = problem.out if plan.out.reason == NULL else packed_like(&problem.out, problem.out.dtype, NULL)
    return Plan(
        backend="cuda",
        device=f"cuda:{ordinal}",
        kernel=variant.name.decode(),
        promotes=variant.promotes,
        split_k=plan.choice.split_k,
        grid=plan.choice.clusters * cluster_size(&plan.choice),
        cluster=cluster_size(&plan.choice),
        stages=plan.choice.stages,
        store=("tma", "shifted", "packed", "masked")[pick_store(problem, &out, &plan.choice)],
        repacking=describe_repacking(plan),
        scratch_bytes=plan.scratch_bytes,
    )
