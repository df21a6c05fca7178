# jax.jit takes a weak reference to a function, which only a built-in one allows under this stable ABI.
# cython: binding=False, embedsignature=True, embedsignature.format=clinic
"""The mixture-of-experts layer: reads its arguments, checks them, and hands it to the CPU or to the GPU."""

from fp8mm._arrays.call cimport Call
from fp8mm._arrays.storage cimport download
from fp8mm._arrays.views cimport ABSENT, HOST, View, as_numpy
from fp8mm._base.moe cimport GATE_UP, MOE_OUT, MOE_ROLE_COUNT, X, is_present, moe_name
from fp8mm._base.tensor cimport Tensor, element_count
from fp8mm._cuda.loader cimport Status, raise_for
from fp8mm._launch.moe cimport MoePlan, launch_moe, plan_moe
from fp8mm._ops.arguments cimport is_host_array, read_first, read_next
from fp8mm._ops.backends cimport on_cpu, stage_input, stage_output
from fp8mm._ops.moe_checks cimport MoeRequest, check_moe, fill_moe, moe_traits, unpack_moe
from fp8mm._ops.options cimport spell_options


cdef int cpu_moe(const MoeProblem* problem) except -1:
    cdef int role
    if element_count(&problem.operands[MOE_OUT]):
        arrays = [
            as_numpy(&problem.operands[role]) if is_present(problem, role) else None for role in range(MOE_ROLE_COUNT)
        ]
        block_columns = problem.block_columns[0], problem.block_columns[1]
        on_cpu("moe")(*arrays, block_columns=block_columns, **spell_options(&problem.options))
    return 0


cdef int gpu_moe(Call call, const MoeProblem* problem) except -1:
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


cdef int run_moe(Call call, const MoeRequest* request) except -1:
    cdef const View* out = &request.views[MOE_OUT]
    cdef MoeProblem problem
    cdef int role
    fill_moe(&problem, request)
    if call.device == NULL:
        return cpu_moe(&problem)
    for role in range(MOE_OUT):
        if is_host_array(&request.views[role]):
            stage_input(call, &problem.operands[role])
    if (call.home if out.form == ABSENT else out.ordinal) != HOST:
        return gpu_moe(call, &problem)
    cdef Tensor on_host = problem.operands[MOE_OUT]
    stage_output(call, &problem.operands[MOE_OUT])
    gpu_moe(call, &problem)
    return download(call.device, &problem.operands[MOE_OUT], &on_host, call.stream)


def moe(
    x, gate_up, down, expert_ids, expert_weights, *, activation="silu", residual=None, out_dtype=None, out=None,
    accumulation="accurate", device=None, stream=None,
):
    """Sends each token of `x` [..., H] through the gated MLPs of its experts, and returns their weighted sum.

    gate_up, down: [E, 2I, H] with the gate first, and [E, H, I]. Each is a Quantized or a pair (data, scale), with a
        scale for each row, each expert or each block.
    expert_ids: int32 or int64 [..., top], which is read when the kernels run. An id outside [0, E) adds nothing.
    expert_weights: floats [..., top].
    residual: floats of x's shape, which are added last.
    out_dtype: bfloat16, float16 or float32. By default it is out's type, else x's.
    out: an array to write the result to. It may be x or the residual.
    The other arguments are as in `matmul`.
    """
    cdef MoeRequest request
    cdef int role
    cdef tuple arguments = unpack_moe(&request, x, gate_up, down, expert_ids, expert_weights, residual, out)
    cdef Call call = read_first(&request.views[X], moe_name(X), x, device, stream)
    for role in range(GATE_UP, MOE_ROLE_COUNT):
        read_next(call, &request.views[role], moe_name(role), arguments[role], moe_traits(role))
    check_moe(&request, activation, accumulation, out_dtype)
    call.start()
    try:
        result = call.new_result(&request.views[MOE_OUT].tensor) if out is None else None
        run_moe(call, &request)
    finally:
        call.finish()
    return call.deliver(result, out)
