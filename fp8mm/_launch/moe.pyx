"""Plans and runs a mixture of experts: the scatter, two grouped products, and the weighted sum."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from fp8mm._base.operands cimport (
    DOWN, EXPERT_IDS, EXPERT_WEIGHTS, OFFSETS, OPERAND_COUNT, OUT, RESIDUAL, SCALE_A, SCALE_B, SCALE_DOWN, A, B,
    follows_rows
)
from fp8mm._base.params cimport OperandParams
from fp8mm._base.problem cimport ALONG_M, MAX_EXPERTS, NO_ACTIVATION, SCALE_BLOCK, has
from fp8mm._base.tensor cimport (
    BFLOAT16, E4M3, FLOAT32, INT32, PITCH_BYTES, DType, Tensor, ceil_div, element_bytes, element_count, insert_axis,
    make_dense
)
from fp8mm._cuda.loader cimport success
from fp8mm._launch.arena cimport Arena, any_scratch, close_arena, open_arena, reserve
from fp8mm._launch.cubins cimport Kernels, load_kernels
from fp8mm._launch.detours cimport add_detour, return_results, take_detours, why_uneven
from fp8mm._launch.rows cimport has_contiguous_rows, operand_params, packed_bytes, packed_like, row_count, row_length
from fp8mm._launch.staging cimport gemm_scratch_bytes, launch_gemm, plan_gemm
from fp8mm._launch.submit cimport Geometry, launch_kernel


cdef extern from "moe_params.h":
    enum:
        ROUTING_CHUNKS
        FEW_SLOTS
        SCATTER_THREADS
        SCATTER_SLOTS
        COMBINE_THREADS

    ctypedef struct MoeParams:
        OperandParams x, ids, weights, residual, out
        int* rows
        int* offsets
        int* lower_ids
        char* codes
        float* scales
        const char* results
        long long code_pitch, result_pitch
        int tokens, top, experts, width, chunk_slots, slots_per_block, blocks_per_token


cdef enum:
    WARP = 32


cdef inline int64_t slot_count(const GemmProblem* problem) noexcept nogil:
    return element_count(&problem.operands[EXPERT_IDS])


cdef Tensor dense_matrix(int64_t rows, int64_t columns, DType dtype, char* data) noexcept nogil:
    cdef Tensor matrix
    matrix.data, matrix.value, matrix.dtype, matrix.rank = data, 0, dtype, 2
    matrix.shape[0], matrix.shape[1] = rows, columns
    make_dense(&matrix)
    return matrix


cdef Tensor packed_matrix(int64_t rows, int64_t columns, DType dtype, char* data) noexcept nogil:
    cdef Tensor model = dense_matrix(rows, columns, dtype, NULL)
    return packed_like(&model, data)


cdef void fill_products(
    GemmProblem* products, const GemmProblem* problem, const MoePlan* plan, char* scratch
) noexcept nogil:
    """The second product is given floats, which it quantizes on the way."""
    cdef const Tensor* down = &problem.operands[DOWN]
    cdef int64_t slots = slot_count(problem), experts = down.shape[0], width = down.shape[1], inner = down.shape[2]
    cdef int64_t scales_per_row = ceil_div(width, SCALE_BLOCK) if problem.block_columns else 1
    cdef Tensor offsets = dense_matrix(experts, 1, INT32, scratch + plan.offsets)
    # Hidden values may pass float16's range. They are quantized next, so bfloat16's precision is enough.
    cdef DType hidden_dtype = FLOAT32 if problem.operands[A].dtype == FLOAT32 else BFLOAT16
    # So may the results, until they are weighted.
    cdef DType result_dtype = FLOAT32 if problem.operands[OUT].dtype == FLOAT32 else BFLOAT16
    cdef GemmProblem* product
    cdef int index
    insert_axis(&offsets, 2)
    for index in range(2):
        product = &products[index]
        product.grouping, product.groups = ALONG_M, experts
        product.block_columns = problem.down_block_columns if index else problem.block_columns
        product.given, product.options = 1 << A | 1 << B | 1 << SCALE_B | 1 << OFFSETS | 1 << OUT, problem.options
        product.operands[B] = problem.operands[DOWN if index else B]
        product.operands[SCALE_B] = problem.operands[SCALE_DOWN if index else SCALE_B]
        product.operands[OFFSETS] = offsets
    products[0].given |= 1 << SCALE_A
    products[0].operands[A] = packed_matrix(slots, width, E4M3, scratch + plan.codes)
    products[0].operands[SCALE_A] = dense_matrix(slots, scales_per_row, FLOAT32, scratch + plan.scales)
    products[0].operands[OUT] = packed_matrix(slots, inner, hidden_dtype, scratch + plan.hidden)
    products[1].operands[A] = products[0].operands[OUT]
    products[1].operands[OUT] = packed_matrix(slots, width, result_dtype, scratch + plan.results)
    products[1].options.activation, products[1].options.gated = NO_ACTIVATION, False


cdef void plan_detours(const GemmProblem* problem, MoePlan* plan) noexcept nogil:
    """The kernels need evenly spaced tokens, and those of x must also be contiguous."""
    cdef const char* reason
    cdef int role
    for role in range(OPERAND_COUNT):
        if not has(problem, role) or not follows_rows(role):
            continue
        reason = why_uneven(problem, role)
        if role == A and not has_contiguous_rows(&problem.operands[A]):
            reason = "its rows are not contiguous"
        if reason != NULL:
            add_detour(&plan.detours, problem, role, reason, &plan.scratch_bytes)


cdef bint start_plan(const GemmProblem* problem, MoePlan* plan, GemmProblem* products) noexcept nogil:
    """Lays out all but the products' own scratch memory. Returns whether there is anything to launch."""
    cdef int64_t experts = problem.operands[DOWN].shape[0]
    memset(plan, 0, <char*>plan.products - <char*>plan)
    if element_count(&problem.operands[OUT]) == 0:
        return False
    fill_products(products, problem, plan, any_scratch())
    # The results take the place of the first product's input, which is no longer needed by then.
    plan.codes = reserve(&plan.scratch_bytes, packed_bytes(&products[0].operands[A]))
    plan.scales = reserve(&plan.scratch_bytes, packed_bytes(&products[0].operands[SCALE_A]))
    cdef size_t result_bytes = 0
    plan.results = reserve(&result_bytes, packed_bytes(&products[1].operands[OUT]))
    plan.scratch_bytes = max(plan.scratch_bytes, result_bytes)
    plan.hidden = reserve(&plan.scratch_bytes, packed_bytes(&products[0].operands[OUT]))
    plan.rows = reserve(&plan.scratch_bytes, slot_count(problem) * sizeof(int))
    plan.offsets = reserve(&plan.scratch_bytes, experts * sizeof(int))
    if slot_count(problem) > FEW_SLOTS:
        plan.lower_ids = reserve(&plan.scratch_bytes, (experts + 1) * ROUTING_CHUNKS * sizeof(int))
    plan_detours(problem, plan)
    return True


cdef size_t moe_scratch_bytes(const GemmProblem* problem) noexcept nogil:
    cdef MoePlan plan
    cdef GemmProblem[2] products
    if start_plan(problem, &plan, products):
        reserve(&plan.scratch_bytes, max(gemm_scratch_bytes(&products[0]), gemm_scratch_bytes(&products[1])))
    return plan.scratch_bytes


cdef Status plan_moe(Device* device, const GemmProblem* problem, MoePlan* plan, CUstream stream) noexcept nogil:
    cdef GemmProblem[2] products
    if not start_plan(problem, plan, products):
        return success()
    cdef Status status = plan_gemm(device, &products[0], &plan.products[0], stream)
    if not status.code:
        status = plan_gemm(device, &products[1], &plan.products[1], stream)
    # The first product waits for the scatter before it lets any later kernel start.
    plan.products[1].choice.has_settled_offsets = not plan.products[0].is_empty
    cdef size_t product_bytes = max(plan.products[0].scratch_bytes, plan.products[1].scratch_bytes)
    plan.product_scratch = reserve(&plan.scratch_bytes, product_bytes)
    return status


cdef MoeParams params_of(
    const GemmProblem* problem, const MoePlan* plan, const GemmProblem* products, char* scratch
) noexcept nogil:
    cdef const Tensor* results = &products[1].operands[OUT]
    cdef MoeParams params
    memset(&params, 0, sizeof(params))
    params.x, params.out = operand_params(&problem.operands[A], 0), operand_params(&problem.operands[OUT], 0)
    params.ids = operand_params(&problem.operands[EXPERT_IDS], 0)
    params.weights = operand_params(&problem.operands[EXPERT_WEIGHTS], 0)
    if has(problem, RESIDUAL):
        params.residual = operand_params(&problem.operands[RESIDUAL], 0)
    params.rows, params.offsets = <int*>(scratch + plan.rows), <int*>(scratch + plan.offsets)
    if slot_count(problem) > FEW_SLOTS:
        params.lower_ids = <int*>(scratch + plan.lower_ids)
        params.chunk_slots = ceil_div(slot_count(problem), ROUTING_CHUNKS)
    params.codes, params.code_pitch = scratch + plan.codes, products[0].operands[A].strides[0]
    params.scales = <float*>(scratch + plan.scales)
    params.results, params.result_pitch = results.data, results.strides[0] * element_bytes(results.dtype)
    params.tokens, params.top = row_count(&problem.operands[A]), row_length(&problem.operands[EXPERT_IDS])
    params.experts, params.width = products[0].groups, row_length(results)
    return params


cdef Status launch_scatter(
    Device* device, const Kernels* kernels, MoeParams params, bint by_blocks, CUstream stream
) noexcept nogil:
    cdef Geometry geometry = Geometry(ROUTING_CHUNKS, 1, MAX_EXPERTS, 1, 1, 0)
    cdef Status status = success()
    if params.lower_ids != NULL:
        status = launch_kernel(device, kernels.moe_count, geometry, &params, stream)
    if status.code:
        return status
    # While SMs are idle, quantizing a token again in each is sooner done than writing all its copies from one.
    params.slots_per_block = 1 if 2 * <int64_t>params.tokens * params.top <= device.sm_count else SCATTER_SLOTS
    params.blocks_per_token = ceil_div(params.top, params.slots_per_block)
    geometry.grid_x = params.tokens * params.blocks_per_token + ceil_div(params.experts, SCATTER_THREADS // WARP)
    geometry.block_x = SCATTER_THREADS
    return launch_kernel(
        device, kernels.moe_scatter[by_blocks][<int>params.x.dtype - <int>BFLOAT16], geometry, &params, stream
    )


cdef Status launch_combine(Device* device, const Kernels* kernels, MoeParams params, CUstream stream) noexcept nogil:
    params.blocks_per_token = ceil_div(params.width, COMBINE_THREADS * PITCH_BYTES // element_bytes(params.out.dtype))
    cdef Geometry geometry = Geometry(params.tokens * params.blocks_per_token, 1, COMBINE_THREADS, 1, 1, 0)
    return launch_kernel(device, kernels.moe_combine[<int>params.out.dtype - <int>BFLOAT16], geometry, &params, stream)


cdef Status run_layer(
    Device* device, const GemmProblem* problem, const MoePlan* plan, char* scratch, CUstream stream
) noexcept nogil:
    cdef const Kernels* kernels
    cdef GemmProblem[2] products
    cdef char* product_scratch = scratch + plan.product_scratch
    cdef int index
    fill_products(products, problem, plan, scratch)
    cdef MoeParams params = params_of(problem, plan, products, scratch)
    cdef Status status = load_kernels(device, &kernels)
    if not status.code and params.top:
        status = launch_scatter(device, kernels, params, problem.block_columns != 0, stream)
    for index in range(2):
        if not status.code:
            status = launch_gemm(device, &products[index], &plan.products[index], product_scratch, stream)
    return status if status.code else launch_combine(device, kernels, params, stream)


cdef Status run_through_detours(
    Device* device, const GemmProblem* problem, const MoePlan* plan, char* scratch, CUstream stream
) noexcept nogil:
    if not plan.detours.roles:
        return run_layer(device, problem, plan, scratch, stream)
    cdef GemmProblem staged = problem[0]
    cdef Status status = take_detours(device, &staged, &plan.detours, scratch, stream)
    if not status.code:
        status = run_layer(device, &staged, plan, scratch, stream)
    return status if status.code else return_results(device, &staged, problem, &plan.detours, stream)


cdef Status launch_moe(
    Device* device, const GemmProblem* problem, const MoePlan* plan, void* scratch, CUstream stream
) noexcept nogil:
    if plan.scratch_bytes == 0:  # The result is empty.
        return success()
    cdef Arena arena
    cdef Status status = open_arena(&arena, device, plan.scratch_bytes, scratch, stream)
    if not status.code:
        status = run_through_detours(device, problem, plan, arena.memory, stream)
    return close_arena(&arena, device, status, stream)
