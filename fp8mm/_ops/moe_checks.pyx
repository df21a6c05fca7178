# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Checks the arguments of a mixture of experts."""

from fp8mm._arrays.views cimport dtype_name, shape_of, view_dtype_name
from fp8mm._base.moe cimport EXPERT_IDS, EXPERT_WEIGHTS, MAX_EXPERTS, X, moe_name
from fp8mm._base.problem cimport MAX_EXTENT
from fp8mm._base.tensor cimport (
    E5M2, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType, dense_like, element_count, extents_broadcast, extents_match,
    is_same_array, leading_count
)
from fp8mm._ops.arguments cimport unpack
from fp8mm._ops.array_checks cimport (
    check_floating, check_fp8, check_limit, has_shape, is_output_type, is_scalar, refuse_shape, shape_text
)
from fp8mm._ops.blocks cimport Block, grid_of, is_grid_of
from fp8mm._ops.options cimport format_name, parse_options, parse_out_dtype
from fp8mm._ops.overlap cimport check_disjoint, check_writable

from fp8mm._ops.quantized import Quantized


cdef tuple unpack_weight(Packing* packing, int role, object weight):
    if isinstance(weight, Quantized):
        return unpack(packing, moe_name(role), weight, moe_name(role + 1), None)
    if not isinstance(weight, (tuple, list)) or len(weight) != 2:
        raise TypeError(
            f"{moe_name(role)} is {'None' if weight is None else 'a ' + type(weight).__name__}; it must be a "
            "Quantized, or a pair of FP8 data and its scale. Pass floats through fp8mm.quantize, once."
        )
    packing.is_known = False
    return tuple(weight)


cdef tuple unpack_moe(MoeRequest* request, x, gate_up, down, expert_ids, expert_weights, residual, out):
    """Returns an argument for each role, in order."""
    if isinstance(x, Quantized):
        raise TypeError("x is a Quantized; it must be floats, which are quantized on the way. Pass x.dequantize().")
    first = unpack_weight(&request.packings[0], GATE_UP, gate_up)
    second = unpack_weight(&request.packings[1], DOWN, down)
    return (x, *first, *second, expert_ids, expert_weights, residual, out)


cdef int check_codes(View* weight, const Packing* packing) except -1:
    if packing.is_known:
        return check_fp8(weight, format_name(packing.format))
    if weight.tensor.dtype == UINT8:
        raise TypeError(
            f"{weight.name} has dtype uint8. If it holds FP8 codes, say which with "
            f"fp8mm.Quantized(*{weight.name}, format='e4m3')."
        )
    return check_fp8(weight, None)


cdef int check_types(MoeRequest* request) except -1:
    cdef const View* ids = &request.views[EXPERT_IDS]
    cdef int role
    for role in range(MOE_OUT):
        if role in (GATE_UP, DOWN):
            check_codes(&request.views[role], &request.packings[role == DOWN])
        elif role != EXPERT_IDS and request.views[role].form != ABSENT:
            check_floating(&request.views[role])
    if ids.tensor.dtype not in (INT32, INT64):
        raise TypeError(f"expert_ids has dtype {view_dtype_name(ids)}; it must be int32 or int64. Cast it.")
    return 0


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


cdef int check_same_shape(const View* view, const View* owner) except -1:
    if view.form == ABSENT:
        return 0
    if view.tensor.rank != owner.tensor.rank or not extents_match(&view.tensor, &owner.tensor, owner.tensor.rank):
        raise ValueError(f"{shape_text(view)}; it must have the shape of {owner.name}, {shape_of(&owner.tensor)}.")
    return 0


cdef int check_token_shapes(const MoeRequest* request) except -1:
    cdef const View* x = &request.views[X]
    cdef const View* ids = &request.views[EXPERT_IDS]
    cdef int axes = x.tensor.rank - 1
    if ids.tensor.rank != x.tensor.rank or not extents_match(&ids.tensor, &x.tensor, axes):
        allowed = ", ".join([*map(str, shape_of(&x.tensor)[:axes]), "top"])
        refuse_shape(ids, x, f"[{allowed}]", " Give each token a row of ids, even if top is 1.")
    check_same_shape(&request.views[EXPERT_WEIGHTS], ids)
    check_same_shape(&request.views[MOE_RESIDUAL], x)
    check_same_shape(&request.views[MOE_OUT], x)
    check_limit(x, "the number of tokens", leading_count(&x.tensor, axes), MAX_EXTENT)
    return check_limit(ids, "the number of ids", element_count(&ids.tensor), MAX_EXTENT)


cdef bint scales_rows(const View* scale, const View* weight) noexcept:
    """Whether the scale is a scalar, or [E], [E, N] or [E, N, 1]. Any of those sizes may be 1."""
    cdef int rank = scale.tensor.rank
    if rank > 3 or (rank == 3 and scale.tensor.shape[2] != 1):
        return is_scalar(scale)
    return extents_broadcast(&scale.tensor, &weight.tensor, rank)


cdef int find_block_columns(const View* weight, const View* scale, const Packing* packing) except -1:
    """A Quantized states its block. In a pair, a shape that could be either is read as a scale for each row."""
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


cdef DType choose_out_dtype(const View* x, const View* out, object out_dtype) except <DType>-1:
    if out.form == ABSENT:
        if out_dtype is not None:
            return parse_out_dtype(out_dtype, False)
        return FLOAT32 if x.tensor.dtype == FLOAT64 else x.tensor.dtype
    if not is_output_type(out.tensor.dtype):
        raise TypeError(f"out has dtype {view_dtype_name(out)}; it must be bfloat16, float16 or float32.")
    if out_dtype is not None and parse_out_dtype(out_dtype, False) != out.tensor.dtype:
        raise TypeError(
            f"out_dtype is {out_dtype!r}, but out has dtype {dtype_name(out.tensor.dtype)}. Leave out_dtype out."
        )
    return out.tensor.dtype


cdef int check_out(const MoeRequest* request) except -1:
    """Each element of x and of the residual is read before it is written, so either may be `out` itself."""
    cdef const Tensor* out = &request.views[MOE_OUT].tensor
    cdef int role
    span = check_writable(&request.views[MOE_OUT])
    if span.size == 0:
        return 0
    for role in range(MOE_OUT):
        if not (role in (X, MOE_RESIDUAL) and is_same_array(out, &request.views[role].tensor)):
            check_disjoint(out, span, &request.views[role])
    return 0


cdef int check_moe(MoeRequest* request, activation, accumulation, out_dtype) except -1:
    """Also settles the options and the kinds of scale, and lays the result out in the view of an absent `out`."""
    cdef View* views = request.views
    parse_options(&request.options, activation, True, accumulation)
    check_types(request)
    check_weight_shapes(&views[X], &views[GATE_UP], &views[DOWN])
    check_token_shapes(request)
    request.block_columns[0] = find_block_columns(&views[GATE_UP], &views[GATE_UP_SCALE], &request.packings[0])
    request.block_columns[1] = find_block_columns(&views[DOWN], &views[DOWN_SCALE], &request.packings[1])
    cdef DType dtype = choose_out_dtype(&views[X], &views[MOE_OUT], out_dtype)
    if views[MOE_OUT].form != ABSENT:
        return check_out(request)
    views[MOE_OUT].tensor = dense_like(&views[X].tensor, dtype)
    return 0
