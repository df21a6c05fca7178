"""Hands a checked problem to the CPU or to the GPU, by way of copies if its arrays are on the host."""

from fp8mm._arrays.storage cimport download, upload, upload_layout
from fp8mm._arrays.views cimport HOST, as_numpy
from fp8mm._base.operands cimport DOWN, OPERAND_COUNT, OUT, ROLE_COUNT, A, B, is_written, operand
from fp8mm._base.problem cimport INVARIANT, Addition, has, shares_codes
from fp8mm._base.tensor cimport Tensor, dense_like, element_count, is_dense, make_dense, raise_rank
from fp8mm._cuda.loader cimport Status, raise_for
from fp8mm._launch.arena cimport SCRATCH_ALIGNMENT, any_scratch
from fp8mm._launch.moe cimport MoePlan, launch_moe, plan_moe
from fp8mm._launch.quantize cimport launch_quantize, quantize_scratch_bytes
from fp8mm._launch.quantize_tiles cimport suits_columns
from fp8mm._launch.staging cimport GemmPlan, describe_gemm, launch_gemm, plan_gemm
from fp8mm._launch.walk cimport launch_copy, launch_dequantize
from fp8mm._ops.options cimport spell_options
from fp8mm._ops.quantization cimport scale_layout

import sys

from fp8mm._plan import Plan


cdef tuple GROUPINGS = ("dense", "batched", "along_m", "along_n", "along_k")  # These are in the order of Grouping.


cdef object on_cpu(str name):
    """Returns a function of the CPU backend, which is imported on first use because it loads NumPy."""
    from fp8mm import _cpu

    function = getattr(_cpu, name)
    # Called from under torch.compile, its NumPy code would be traced, and fail.
    return sys.modules["torch"].compiler.disable(function) if "torch._dynamo" in sys.modules else function


cdef Tensor scales_of(const QuantizeProblem* problem) noexcept:
    cdef Tensor scales = scale_layout(&problem.x, problem.x.rank - 1, problem.block_rows)
    if not problem.block_rows:
        scales.rank = 0 if problem.per_tensor else scales.rank - 1
    scales.data = <char*>problem.scale
    return scales


cdef int cpu_gemm(const GemmProblem* problem) except -1:
    cdef int role
    operands = {
        operand(role).name.decode(): as_numpy(&problem.operands[role])
        for role in range(OPERAND_COUNT) if has(problem, role)
    }
    layout = {"grouping": GROUPINGS[<int>problem.grouping], "block_columns": problem.block_columns}
    if has(problem, DOWN):
        function, layout["down_block_columns"] = "moe", problem.down_block_columns
    else:
        function, layout["shares_codes"] = "multiply", shares_codes(problem)
    on_cpu(function)(**operands, **layout, **spell_options(&problem.options))
    return 0


cdef int stage_input(Call call, Tensor* tensor) except -1:
    """Makes a host tensor describe its copy on the device. A number, or an empty array, needs none."""
    cdef Tensor source = tensor[0]
    tensor[0] = upload_layout(&source, True)
    if source.data == NULL:
        return 0
    call.new_temporary(tensor)
    return upload(call.device, &source, tensor, call.stream)


cdef int stage_output(Call call, Tensor* tensor) except -1:
    make_dense(tensor)
    return call.new_temporary(tensor)


cdef int stage_gemm_inputs(Call call, GemmProblem* problem, unsigned on_host, bint copy) except -1:
    """Without `copy`, each array only gets the layout of its copy, and an address that is its own."""
    cdef bint shares_copy = shares_codes(problem)
    cdef Tensor* tensor
    cdef int role
    for role in range(OPERAND_COUNT):
        tensor = &problem.operands[role]
        if not on_host >> role & 1 or is_written(role):
            continue
        if role == B and shares_copy:
            tensor[0] = problem.operands[A]
            raise_rank(tensor, 3)
        elif copy:
            stage_input(call, tensor)
        else:
            tensor[0] = upload_layout(tensor, True)
            tensor.data = any_scratch() + role * SCRATCH_ALIGNMENT
    return 0


cdef int gpu_moe(Call call, const GemmProblem* problem) except -1:
    cdef MoePlan plan
    cdef Status status
    cdef void* scratch
    with nogil:
        status = plan_moe(call.device, problem, &plan, call.stream)
    raise_for(status)
    _owner = call.new_scratch(plan.scratch_bytes, &scratch)
    with nogil:
        status = launch_moe(call.device, problem, &plan, scratch, call.stream)
    return raise_for(status)


cdef int gpu_gemm(Call call, const GemmProblem* problem) except -1:
    cdef GemmPlan plan
    cdef Status status
    cdef void* scratch
    if has(problem, DOWN):
        return gpu_moe(call, problem)
    with nogil:
        status = plan_gemm(call.device, problem, &plan, call.stream)
        if not status.code and not plan.scratch_bytes:
            status = launch_gemm(call.device, problem, &plan, NULL, call.stream)
    if not status.code and plan.scratch_bytes:
        _owner = call.new_scratch(plan.scratch_bytes, &scratch)
        with nogil:
            status = launch_gemm(call.device, problem, &plan, scratch, call.stream)
    return raise_for(status)


cdef int gpu_gemm_through_copies(Call call, GemmProblem* problem, unsigned on_host) except -1:
    cdef GemmProblem given = problem[0]
    cdef int role
    stage_gemm_inputs(call, problem, on_host, True)
    for role in range(OUT, ROLE_COUNT):
        if on_host >> role & 1:
            stage_output(call, &problem.operands[role])
    gpu_gemm(call, problem)
    for role in range(OUT, ROLE_COUNT):
        if on_host >> role & 1:
            download(call.device, &problem.operands[role], &given.operands[role], call.stream)
    return 0


cdef int add_on_host(GemmProblem* problem) except -1:
    """Leaves a problem whose input is the total."""
    cdef Tensor* x = &problem.operands[A]
    cdef Tensor addend = dense_like(x, x.dtype), total = addend
    addend.data, total.data = <char*>problem.addition.addend, problem.addition.total
    on_cpu("add")(as_numpy(x), as_numpy(&addend), as_numpy(&total))
    x[0], problem.addition = total, Addition(NULL, NULL)
    return 0


cdef int run_gemm(Call call, GemmProblem* problem, unsigned on_host) except -1:
    if problem.addition.addend != NULL and call.home == HOST:
        add_on_host(problem)
    if call.device == NULL:
        return cpu_gemm(problem) if element_count(&problem.operands[OUT]) else 0
    return gpu_gemm_through_copies(call, problem, on_host & problem.given) if on_host else gpu_gemm(call, problem)


cdef object explain_gemm(Call call, GemmProblem* problem, unsigned on_host):
    cdef GemmPlan plan
    cdef Status status
    if call.device == NULL:
        kernel = "reference" if problem.options.accumulation == INVARIANT else "blas"
        return Plan(backend="cpu", device="cpu", kernel=kernel, promotes=True)
    stage_gemm_inputs(call, problem, on_host, False)
    if on_host >> OUT & 1:
        problem.operands[OUT] = dense_like(&problem.operands[OUT], problem.operands[OUT].dtype)
    with nogil:
        status = plan_gemm(call.device, problem, &plan, call.stream)
    raise_for(status)
    return describe_gemm(problem, &plan, call.device.ordinal)


cdef int gpu_quantize(Call call, const QuantizeProblem* problem) except -1:
    cdef Status status
    cdef void* scratch
    _owner = call.new_scratch(quantize_scratch_bytes(problem), &scratch)
    with nogil:
        status = launch_quantize(call.device, problem, scratch, call.stream)
    return raise_for(status)


cdef int gpu_quantize_dense(Call call, QuantizeProblem* problem) except -1:
    """Quantizes into data that is dense in the caller's order of axes, where the reduced one need not be contiguous."""
    cdef Tensor data = problem.data
    cdef Status status
    if is_dense(&data) or element_count(&data) == 0:
        make_dense(&problem.data)
        return gpu_quantize(call, problem)
    stage_output(call, &problem.data)
    gpu_quantize(call, problem)
    with nogil:
        status = launch_copy(call.device, &problem.data, &data, call.stream)
    return raise_for(status)


cdef int run_quantize(Call call, QuantizeProblem* problem, bint rms_weight_is_on_host) except -1:
    if call.device != NULL and rms_weight_is_on_host:
        stage_input(call, &problem.rms_weight)
    if call.home != HOST:
        return gpu_quantize_dense(call, problem) if call.framework.needs_dense_results else gpu_quantize(call, problem)
    cdef Tensor data = problem.data
    cdef Tensor scales = scales_of(problem)
    cdef Tensor device_scales = scales
    if call.device == NULL:
        on_cpu("quantize")(
            as_numpy(&problem.x),
            as_numpy(&data),
            as_numpy(&scales),
            block_rows=problem.block_rows,
            amax_limit=problem.amax_limit,
            rms_weight=as_numpy(&problem.rms_weight) if problem.normalizes else None,
            rms_eps=problem.rms_eps,
        )
        return 0
    stage_input(call, &problem.x)
    stage_output(call, &problem.data)
    stage_output(call, &device_scales)
    problem.scale = <float*>device_scales.data
    gpu_quantize(call, problem)
    download(call.device, &problem.data, &data, call.stream)
    return download(call.device, &device_scales, &scales, call.stream)


cdef int run_quantize_both_ways(Call call, QuantizeProblem* by_rows, QuantizeProblem* by_columns) except -1:
    if call.home == HOST or call.framework.needs_dense_results or not suits_columns(by_columns):
        run_quantize(call, by_rows, False)
    else:
        by_columns.other_way = by_rows
    return run_quantize(call, by_columns, False)


cdef int run_dequantize(Call call, DequantizeProblem* problem, bint scale_is_on_host) except -1:
    cdef Tensor out = problem.out
    cdef Status status
    if call.device == NULL:
        blocked_axes = [axis for axis in range(out.rank) if problem.blocked_axes >> axis & 1]
        on_cpu("dequantize")(as_numpy(&problem.data), as_numpy(&problem.scale), as_numpy(&out), blocked_axes)
        return 0
    if scale_is_on_host:
        stage_input(call, &problem.scale)
    if call.home == HOST:
        stage_input(call, &problem.data)
        stage_output(call, &problem.out)
    with nogil:
        status = launch_dequantize(call.device, problem, call.stream)
    raise_for(status)
    return download(call.device, &problem.out, &out, call.stream) if call.home == HOST else 0
