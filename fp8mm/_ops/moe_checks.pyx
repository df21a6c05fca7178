# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Checks the arguments of a mixture of experts."""

from libc.stdint cimport int64_t

from fp8mm._arrays.views cimport View, shape_of, view_dtype_name
from fp8mm._base.operands cimport (
    DOWN, EXPERT_IDS, EXPERT_WEIGHTS, OPERAND_COUNT, OUT, RESIDUAL, SCALE_B, SCALE_DOWN, A, B
)
from fp8mm._base.problem cimport MAX_EXPERTS, MAX_EXTENT, SCALE_BLOCK
from fp8mm._base.tensor cimport (
    E5M2, FLOAT32, UINT8, Tensor, element_count, extents_broadcast, extents_match, leading_count
)
from fp8mm._ops.array_checks cimport (
    check_floating, check_fp8, check_limit, check_same_shape, has_shape, is_scalar, refuse_shape, shape_text
)
from fp8mm._ops.blocks cimport Block, grid_of, is_grid_of
from fp8mm._ops.checks cimport check_type, settle_result
from fp8mm._ops.options cimport format_name, parse_options
from fp8mm._ops.request cimport Packing, is_given
from fp8mm._ops.scale_checks cimport check_one_meaning


cdef int check_codes(View* weight, const Packing* packing) except -1:
    if packing.is_known:
        return check_fp8(weight, format_name(packing.format))
    if weight.tensor.dtype == UINT8:
        raise TypeError(
            f"{weight.name} has dtype {view_dtype_name(weight)}. If it holds FP8 codes, say which with "
            f"fp8mm.Quantized(*{weight.name}, format='e4m3')."
        )
    return check_fp8(weight, None)


cdef int check_weight_shapes(const View* x, const View* gate_up, const View* down) except -1:
    cdef const int64_t* shape = &gate_up.tensor.shape[0]
    if x.tensor.rank == 0:
        raise ValueError(f"{shape_text(x)}; it must be [..., H].")
    cdef int64_t width = x.tensor.shape[x.tensor.rank - 1]
    if gate_up.tensor.rank != 3 or shape[2] != width or shape[1] % 2:
        is_swapped = gate_up.tensor.rank == 3 and shape[1] == width != shape[2]
        fix = " Swap its last two axes, and those of its scale." if is_swapped else ""
        refuse_shape(gate_up, x, f"[E, 2I, {width}]: each expert's gate rows, then as many more", fix)
    if not 1 <= shape[0] <= MAX_EXPERTS:
        raise ValueError(f"{shape_text(gate_up)}; it must hold from 1 to {<int>MAX_EXPERTS} experts.")
    if not has_shape(down, 3, shape[0], width, shape[1] // 2):
        refuse_shape(down, gate_up, f"[E, H, I], which is {(shape[0], width, shape[1] // 2)}", "")
    check_limit(x, "H", width, MAX_EXTENT)
    return check_limit(gate_up, "2I", shape[1], MAX_EXTENT)


cdef int check_token_shapes(const Request* request) except -1:
    cdef const View* x = &request.views[A]
    cdef const View* ids = &request.views[EXPERT_IDS]
    cdef int axes = x.tensor.rank - 1
    if ids.tensor.rank != x.tensor.rank or not extents_match(&ids.tensor, &x.tensor, axes):
        allowed = ", ".join([*map(str, shape_of(&x.tensor)[:axes]), "top"])
        refuse_shape(ids, x, f"[{allowed}]", " Give each token a row of ids, even if top is 1.")
    check_same_shape(&request.views[EXPERT_WEIGHTS], ids)
    check_same_shape(&request.views[RESIDUAL], x)
    check_same_shape(&request.views[OUT], x)
    check_limit(x, "the number of tokens", leading_count(&x.tensor, axes), MAX_EXTENT)
    return check_limit(ids, "the number of ids", element_count(&ids.tensor), MAX_EXTENT)


cdef bint scales_rows(const View* scale, const View* weight) noexcept:
    """Whether the scale is a scalar, or [E], [E, N] or [E, N, 1]. Any of those sizes may be 1."""
    cdef int rank = scale.tensor.rank
    if rank > 3 or (rank == 3 and scale.tensor.shape[2] != 1):
        return is_scalar(scale)
    return extents_broadcast(&scale.tensor, &weight.tensor, rank)


cdef int find_block_columns(const View* weight, const View* scale, const Packing* packing) except -1:
    """A Quantized states its block. In a pair, a shape that could be either gives each element the same scale."""
    cdef Block block
    cdef int rows
    if (not packing.is_known or not packing.block.rows) and scales_rows(scale, weight):
        return 0
    for rows in SCALE_BLOCK, 1:
        block = Block(rows, SCALE_BLOCK)
        if packing.is_known and (packing.block.rows, packing.block.columns) != (block.rows, block.columns):
            continue
        if is_grid_of(&scale.tensor, &weight.tensor, block):
            if weight.tensor.dtype == E5M2:
                raise TypeError(f"{weight.name} is e5m2; with block scales it must be e4m3.")
            return rows
    if packing.is_known:
        raise ValueError(
            f"{weight.name} was quantized along the wrong axis: it has shape {shape_of(&weight.tensor)} and its scale "
            f"has shape {shape_of(&scale.tensor)}. Quantize it along its last axis, or with block=(128, 128)."
        )
    cdef Tensor squares = grid_of(&weight.tensor, Block(SCALE_BLOCK, SCALE_BLOCK))
    cdef Tensor runs = grid_of(&weight.tensor, Block(1, SCALE_BLOCK))
    leading = shape_of(&weight.tensor)[:2]
    allowed = (
        f"a scalar, {leading[:1]} for each expert, {leading} or {(*leading, 1)} for each row, {shape_of(&squares)} for "
        f"blocks of 128x128, or {shape_of(&runs)} for blocks of 1x128"
    )
    return refuse_shape(scale, weight, allowed, "")


cdef int check_moe(Request* request, activation, accumulation, out_dtype) except -1:
    """Also settles the options, the kinds of scale and the result."""
    cdef View* views = request.views
    cdef int role
    parse_options(&request.options, activation, True, accumulation)
    check_floating(&views[A])
    check_codes(&views[B], &request.packings[B])
    check_codes(&views[DOWN], &request.down_packing)
    for role in range(OPERAND_COUNT):
        if is_given(request, role):
            check_type(request, role)
    check_weight_shapes(&views[A], &views[B], &views[DOWN])
    check_token_shapes(request)
    request.block_columns = find_block_columns(&views[B], &views[SCALE_B], &request.packings[B])
    request.down_block_columns = find_block_columns(&views[DOWN], &views[SCALE_DOWN], &request.down_packing)
    check_one_meaning(request)
    return settle_result(request, out_dtype, FLOAT32)
