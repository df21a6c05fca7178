# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Each operation's checks of types and shapes. Only check_out looks at addresses, and none at values."""

from libc.stdint cimport int64_t

from fp8mm._arrays.views cimport ABSENT, HOST, dtype_name, shape_of, view_dtype_name
from fp8mm._base.operands cimport (
    FLOATS, INTEGERS, OFFSETS, OUT, OUT_SCALE, PER_COLUMN, PER_DEPTH, PER_RESULT, RESULTS, RMS_WEIGHT, ROLE_COUNT,
    SCALE_B, SINGLE, A, B, ShapeClass, Types, operand, scale_role
)
from fp8mm._base.problem cimport MAX_EXTENT, MAX_GROUPS
from fp8mm._base.tensor cimport (
    E4M3, E5M2, FLOAT32, FLOAT64, INT32, INT64, OTHER_DTYPE, PITCH_BYTES, UINT8, Tensor, element_bytes, element_count,
    extents_match, is_dense, is_fp8, leading_count, move_axis_last
)
from fp8mm._ops.array_checks cimport (
    cast_advice, check_floating, check_fp8, check_limit, check_same_shape, has_shape, is_output_type, refuse_shape,
    shape_text
)
from fp8mm._ops.group_checks cimport check_groups
from fp8mm._ops.options cimport format_name, parse_format, parse_out_dtype, spell_block
from fp8mm._ops.overlap cimport check_out
from fp8mm._ops.quantization cimport ALL_AXES
from fp8mm._ops.request cimport LINEAR, MOE, column_count, depth_axis, is_given, is_plain, result_layout
from fp8mm._ops.scale_checks cimport check_bias, check_fixed_scale, check_scale_of, check_scales, find_block

import operator


cdef inline bint is_floating(const View* view) noexcept:
    return is_output_type(view.tensor.dtype) or view.tensor.dtype == FLOAT64


cdef int refuse_missing_scale(const View* data, const View* scale) except -1:
    raise TypeError(
        f"{scale.name} is None; it must be a number, or an array, since {data.name} holds FP8 codes. Pass the whole "
        f"result of fp8mm.quantize as {data.name}, or pass {scale.name}=1.0 if the codes are not scaled."
    )


cdef inline int check_codes(View* view, const Packing* packing, object format) except -1:
    if packing.is_known and view.tensor.dtype != packing.format:
        check_fp8(view, format_name(packing.format))
    return 0 if format is None and is_fp8(view.tensor.dtype) else check_fp8(view, format)


cdef int check_operand_type(Request* request, int role, object format) except -1:
    """An operand is FP8 codes with a scale, or floats without one. Only linear's x is floats that may have a scale."""
    cdef View* view = &request.views[role]
    cdef const View* scale = &request.views[scale_role(role)]
    cdef const Packing* packing = &request.packings[role]
    if not packing.is_known and request.entry == LINEAR and role == A:
        return check_floating(view)
    if not packing.is_known and scale.form == ABSENT and view.tensor.dtype in (INT32, INT64, OTHER_DTYPE):
        if not view_dtype_name(view).startswith("float8"):
            return check_floating(view)  # With no scale, it can only have been meant as floats.
    if packing.is_known or not is_floating(view):
        check_codes(view, packing, format)
        return refuse_missing_scale(view, scale) if scale.form == ABSENT else 0
    if scale.form != ABSENT:
        raise TypeError(
            f"{view.name} has dtype {view_dtype_name(view)}, and {scale.name} is given, but floats take no scale. "
            f"Leave {scale.name} out, or pass the FP8 data that fp8mm.quantize returned with it."
        )
    if format is not None and parse_format(format) != E4M3:
        raise TypeError(
            f"format is {format!r}, but {view.name} holds floats, which become e4m3. Pass "
            f"fp8mm.quantize({view.name}, format={format!r}) in its place."
        )
    return check_floating(view)


cdef inline int need_of_format(const Request* request, int role) noexcept:
    """Of two operands, a single format describes the one for which this is higher, or both."""
    if is_floating(&request.views[role]):
        return 0
    return 2 if request.views[role].tensor.dtype == UINT8 and not request.packings[role].is_known else 1


cdef int check_operand_types(Request* request, object format) except -1:
    format_a = format_b = format
    if request.entry == LINEAR:
        format_a = None
    elif isinstance(format, (tuple, list)):
        if len(format) != 2:
            raise ValueError(f"format is {format!r}; it must be 'e4m3', 'e5m2', or a pair of them for a and b.")
        format_a, format_b = format
    elif need_of_format(request, A) > need_of_format(request, B):
        format_b = None
    elif need_of_format(request, B) > need_of_format(request, A):
        format_a = None
    check_operand_type(request, A, format_a)
    return check_operand_type(request, B, format_b)


cdef int check_batches_broadcast(const View* a, const View* b) except -1:
    cdef int back
    cdef int64_t first, second
    for back in range(3, min(a.tensor.rank, b.tensor.rank) + 1):
        first, second = a.tensor.shape[a.tensor.rank - back], b.tensor.shape[b.tensor.rank - back]
        if first != second and first != 1 and second != 1:
            raise ValueError(
                f"{shape_text(a)} and {shape_text(b)}; all but their last two axes must broadcast, as in "
                f"numpy.matmul, and {first} is not {second}. For ragged groups use fp8mm.grouped_matmul."
            )
    return 0


cdef int check_ranks(const Request* request) except -1:
    cdef const View* a = &request.views[A]
    cdef const View* b = &request.views[B]
    if a.tensor.rank == 0:
        raise ValueError(f"{shape_text(a)}; it must be [..., M, K] or [K].")
    if request.entry == LINEAR:
        if b.tensor.rank != 2:
            raise ValueError(f"{shape_text(b)}; it must be [N, K]. For a stack of weights use fp8mm.matmul.")
    elif is_given(request, OFFSETS):
        return check_groups(request)
    elif b.tensor.rank == 0:
        raise ValueError(f"{shape_text(b)}; it must be [..., K, N] or [K].")
    elif b.tensor.rank == 1 and request.options.best:
        raise ValueError(f"{shape_text(b)}; it must be [..., K, N], with a column for each candidate.")
    return check_batches_broadcast(a, b)


cdef int check_extents(const Request* request) except -1:
    cdef const View* a = &request.views[A]
    cdef const View* b = &request.views[B]
    cdef int64_t depth = a.tensor.shape[a.tensor.rank - 1]
    cdef int64_t b_depth = b.tensor.shape[depth_axis(request, B)]
    cdef Tensor result
    if depth != b_depth:
        layout = "[N, K]" if request.entry == LINEAR else ["[K]", "[K, N]", "[G, K, N]"][min(b.tensor.rank, 3) - 1]
        is_swapped = b.tensor.rank > 1 and depth == column_count(request)
        fix = f"Transpose {b.name} and its scale." if is_swapped else f"{b.name} is read as {layout}."
        raise ValueError(f"{shape_text(a)} and {shape_text(b)}; K must agree, and is {depth} and {b_depth}. {fix}")
    check_limit(a, "M (all leading dimensions together)", leading_count(&a.tensor, a.tensor.rank - 1), MAX_EXTENT)
    check_limit(a, "K", depth, MAX_EXTENT)
    check_limit(b, "N", column_count(request), MAX_EXTENT)
    if request.options.gated and column_count(request) % 2:
        raise ValueError(f"{shape_text(b)}; with gated=True, N must be even: the gate's columns, then as many more.")
    if request.options.best > column_count(request):
        raise ValueError(f"k is {request.options.best}, but {shape_text(b)}; k must be at most N, its last size.")
    cdef int64_t matrices = leading_count(&b.tensor, b.tensor.rank - 2)
    if not is_plain(request) and matrices != 1:
        result = result_layout(request, FLOAT32)
        matrices = leading_count(&result, result.rank - min(a.tensor.rank, 2))
        check_limit(a, "M times the size of the broadcast batch", leading_count(&result, result.rank - 1), MAX_EXTENT)
    check_limit(b, "the number of matrices in the batch", matrices, MAX_GROUPS)
    if not is_fp8(b.tensor.dtype):
        check_limit(b, "N times its number of matrices", matrices * column_count(request), MAX_EXTENT)
    return 0


cdef int check_rms_weight(const View* weight, const View* x) except -1:
    cdef int64_t depth = x.tensor.shape[x.tensor.rank - 1]
    return 0 if has_shape(weight, 1, depth) else refuse_shape(weight, x, f"({depth},)", "")


cdef int check_type(const Request* request, int role) except -1:
    """Leaves the operands that hold codes to others."""
    cdef const View* view = &request.views[role]
    cdef Types types = operand(role).types
    if types == FLOATS:
        check_floating(view)
    elif types == INTEGERS and view.tensor.dtype not in (INT32, INT64):
        raise TypeError(f"{view.name} has dtype {view_dtype_name(view)}; it must be int32 or int64. Cast it.")
    elif types == RESULTS and not is_output_type(view.tensor.dtype):
        if request.entry == MOE or view.tensor.dtype not in (E4M3, E5M2, UINT8):
            allowed = "bfloat16, float16 or float32" if request.entry == MOE else "bfloat16, float16, float32 or FP8"
            raise TypeError(f"{view.name} has dtype {view_dtype_name(view)}; it must be {allowed}.")
    return 0


cdef int check_shape(const Request* request, int role) except -1:
    """Leaves the scales of a and b to check_scales, which looks at them together, and offsets to check_groups."""
    cdef const View* view = &request.views[role]
    cdef ShapeClass shape_class = operand(role).shape
    cdef Tensor result
    if shape_class == SINGLE:
        check_fixed_scale(view, "For a scale on each row, pass the floating result to fp8mm.quantize.")
    elif shape_class == PER_DEPTH:
        check_rms_weight(view, &request.views[A])
    elif shape_class == PER_COLUMN and role != SCALE_B:
        check_bias(view, request)
    elif shape_class == PER_RESULT:
        result = result_layout(request, FLOAT32)
        if view.tensor.rank != result.rank or not extents_match(&view.tensor, &result, result.rank):
            raise ValueError(f"{shape_text(view)}; it must have the result's shape, {shape_of(&result)}.")
    return 0


cdef int check_gemm(Request* request, object format, object out_dtype, DType default_dtype) except -1:
    """Also gives uint8 operands their FP8 types, and settles the result."""
    cdef int role
    check_operand_types(request, format)
    check_ranks(request)
    check_extents(request)
    for role in range(B + 1, ROLE_COUNT):
        if is_given(request, role):
            check_type(request, role)
            check_shape(request, role)
    check_scales(request)
    return settle_result(request, out_dtype, default_dtype)


cdef int settle_result(Request* request, object out_dtype, DType default_dtype) except -1:
    """Checks `out`, or else lays the result out in its view."""
    cdef DType dtype = choose_out_dtype(request, out_dtype, default_dtype)
    if is_given(request, OUT_SCALE) and not is_fp8(dtype):
        raise ValueError(
            f"out_scale is given, but the result is {dtype_name(dtype)}, and only an FP8 result is scaled. Pass "
            "out_dtype='e4m3' or 'e5m2', or leave out_scale out."
        )
    if is_given(request, OUT):
        request.views[OUT].tensor.dtype = dtype
        return check_out(request)
    request.views[OUT].tensor = result_layout(request, dtype)
    return 0


cdef DType choose_out_dtype(const Request* request, object out_dtype, DType default) except <DType>-1:
    cdef DType given = request.views[OUT].tensor.dtype
    cdef DType asked = OTHER_DTYPE if out_dtype is None else parse_out_dtype(out_dtype, request.entry != MOE)
    if is_given(request, OUT) and given == UINT8:
        if not is_fp8(asked):
            raise TypeError("out has dtype uint8. If it is for FP8 codes, say which with out_dtype='e4m3' or 'e5m2'.")
    elif is_given(request, OUT):
        if out_dtype is not None and asked != given:
            raise TypeError(f"out_dtype is {out_dtype!r}, but out has dtype {dtype_name(given)}. Leave out_dtype out.")
        return given
    if out_dtype is not None:
        return asked
    cdef DType input_dtype = request.views[A].tensor.dtype
    return default if is_fp8(input_dtype) else FLOAT32 if input_dtype == FLOAT64 else input_dtype


cdef int check_addend(const Request* request, const View* addend) except -1:
    """The sum is taken while x is normalized, in whole vectors. Without a column of weights, that never happens."""
    cdef const View* x = &request.views[A]
    if not is_given(request, RMS_WEIGHT) or column_count(request) == 0:
        raise ValueError("addend is given, but nothing is normalized. It needs rms_weight, and a weight with rows.")
    if addend.tensor.dtype != x.tensor.dtype or addend.ordinal != x.ordinal:
        raise TypeError(f"addend has dtype {view_dtype_name(addend)}; it must have x's dtype and device.")
    check_same_shape(addend, x)
    cdef int64_t row_bytes = x.tensor.shape[x.tensor.rank - 1] * element_bytes(x.tensor.dtype)
    if element_count(&x.tensor) and (row_bytes % PITCH_BYTES or not is_dense(&addend.tensor)):
        raise ValueError(f"{shape_text(addend)}; it must be contiguous, with rows of a multiple of 16 bytes.")
    return 0


cdef int check_quantize(const View* x, object axis, const View* rms_weight) except -2:
    """Returns the reduced axis, or ALL_AXES."""
    cdef Tensor rows = x.tensor
    cdef int reduced = ALL_AXES
    check_floating(x)
    if axis is not None:
        if isinstance(axis, bool) or not hasattr(axis, "__index__"):
            raise TypeError(f"axis is {axis!r}; it must be an integer, or None for a single scale.")
        axis = operator.index(axis)
        if not -rows.rank <= axis < rows.rank:
            raise ValueError(f"axis is {axis}, but {shape_text(x)}. Name one of its axes, or None for a single scale.")
        reduced = axis + rows.rank if axis < 0 else axis
        move_axis_last(&rows, reduced)
    if rms_weight.form != ABSENT:
        if axis is None or reduced != rows.rank - 1:
            raise ValueError(f"axis is {axis}, but rms_weight normalizes along the last axis. Leave one of them out.")
        check_floating(rms_weight)
        check_rms_weight(rms_weight, x)
    if rows.rank:
        check_limit(x, "the length of a row", rows.shape[rows.rank - 1], MAX_EXTENT)
        check_limit(x, "the number of rows", leading_count(&rows, rows.rank - 1), MAX_EXTENT)
    return reduced


cdef int check_quantize_block(const View* x, Block block, int reduced, DType format, const View* rms_weight) except -1:
    if not block.rows:
        return 0
    if block.columns == 1:
        raise ValueError("block is (128, 1); it must span the last axis. Use quantize(x.mT, block=(1, 128)).mT.")
    if x.tensor.rank < 2:
        raise ValueError(f"{shape_text(x)}; with block={spell_block(block)} it needs two axes. Reshape it.")
    if reduced != x.tensor.rank - 1:
        raise ValueError("axis is given, but block covers the last two axes. Leave one of them out.")
    if format != E4M3:
        raise ValueError("format is 'e5m2', but block scales are only for e4m3. Leave one of them out.")
    if block.rows != 1 and rms_weight.form != ABSENT:
        raise ValueError("rms_weight is given, but it goes only with block=(1, 128), or with no block.")
    return 0


cdef int check_dequantize(View* data, const View* scale, Packing* packing, object format) except -1:
    """Also fills in the block of bare arrays."""
    check_codes(data, packing, format)
    if scale.form == ABSENT:
        refuse_missing_scale(data, scale)
    check_floating(scale)
    # A broadcast view can claim so many that the result's size in bytes would wrap around.
    check_limit(data, "the number of elements", element_count(&data.tensor), <int64_t>MAX_EXTENT * MAX_EXTENT)
    if packing.is_known:
        return check_scale_of(data, scale, packing.block)
    packing.block = find_block(data, scale)
    return 0


cdef int check_transferable(const View* x) except -1:
    if x.tensor.dtype == OTHER_DTYPE or (x.tensor.dtype == FLOAT64 and x.ordinal != HOST):
        raise TypeError(
            f"x has dtype {view_dtype_name(x)}; a DeviceArray holds float8_e4m3fn, float8_e5m2, bfloat16, float16, "
            f"float32, uint8, int32 or int64. {cast_advice(x, 'Cast it.')}"
        )
    return 0
