# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Checks that scales and biases have shapes that fit their data."""

from libc.math cimport isfinite
from libc.stdint cimport int64_t

from fp8mm._arrays.frameworks cimport Framework, framework_of
from fp8mm._arrays.views cimport NUMBER, clear_view, is_number, shape_of, view_layout
from fp8mm._base.operands cimport SCALE_A, SCALE_B, A, B, scale_role
from fp8mm._base.problem cimport ALONG_K, SCALE_BLOCK
from fp8mm._base.tensor cimport E5M2, OTHER_DTYPE, Tensor, extents_broadcast, extents_match, is_fp8
from fp8mm._ops.array_checks cimport check_floating, check_fp8, has_shape, is_scalar, refuse_shape, shape_text
from fp8mm._ops.blocks cimport grid_of, is_grid_of
from fp8mm._ops.options cimport format_name, parse_block, spell_block
from fp8mm._ops.request cimport LINEAR, Packing, column_count, depth_axis, grouping_of, is_given, stacked


cdef str grid_shape(const View* data, Block block):
    cdef Tensor grid = grid_of(&data.tensor, block)
    return str(shape_of(&grid))


cdef str block_scale_advice(const View* scale, const View* data, str grids):
    """Recognizes a scale whose last two axes would cut the data's into blocks, of any size and in either order."""
    if scale.tensor.rank < 2 or data.tensor.rank < 2:
        return ""
    given, extents = shape_of(&scale.tensor)[-2:], shape_of(&data.tensor)[-2:]
    if min(given) == 0 or (min(given) == 1 and max(given) in extents):
        return ""
    rows, columns = [1 << (max(extent - 1, 0) // count).bit_length() for extent, count in zip(extents, given)]
    return f" As a block scale it would stand for blocks of {rows}x{columns}. {grids}"


cdef int check_fixed_scale(const View* scale, str fix) except -1:
    """Checks a scale that values are divided by, on their way to FP8."""
    cdef float value = scale.tensor.value
    if not is_scalar(scale):
        raise ValueError(f"{shape_text(scale)}; it must be a scalar. {fix}")
    if scale.form == NUMBER and not (isfinite(value) and isfinite(<float>(<float>1 / value))):
        raise ValueError(f"{scale.name} is {value} in float32; it and its reciprocal must be finite.")
    return 0


cdef bint fits_rows(const View* scale, const Tensor* a) noexcept:
    cdef int rows_rank = a.rank - 1
    cdef const Tensor* given = &scale.tensor
    if given.rank == rows_rank + 1 and given.shape[rows_rank] == 1:
        return extents_broadcast(given, a, rows_rank)
    return is_scalar(scale) or (given.rank == rows_rank and extents_match(given, a, rows_rank))


cdef int refuse_row_scale(const View* scale, const View* a) except -1:
    rows = shape_of(&a.tensor)[:-1]
    fix = block_scale_advice(scale, a, f"For blocks of 1x128 it must be {grid_shape(a, Block(1, SCALE_BLOCK))}.")
    fix = fix or " Quantize a along its last axis, and reshape its scale along with it."
    return refuse_shape(scale, a, f"a scalar, {rows} or {(*rows, 1)}", fix)


cdef bint has_columns(const Tensor* given, const Tensor* b, int64_t columns) noexcept:
    """Whether the shape is [..., columns] or [..., 1, columns], with b's batch axes."""
    cdef int batch = max(b.rank - 2, 0)
    if given.rank == batch + 1:
        return given.shape[batch] == columns and extents_match(given, b, batch)
    if given.rank == batch + 2:
        return given.shape[batch] == 1 and given.shape[batch + 1] == columns and extents_broadcast(given, b, batch)
    return False


cdef str column_shapes(const Request* request):
    cdef Tensor b = stacked(request, B)
    batch, columns = shape_of(&b)[:-2], column_count(request)
    return f"{(*batch, columns)} or {(*batch, 1, columns)}"


cdef int check_bias(const View* bias, const Request* request) except -1:
    if has_columns(&bias.tensor, &request.views[B].tensor, column_count(request)):
        return 0
    cdef Tensor stack = stacked(request, B)
    if has_columns(&bias.tensor, &stack, column_count(request)):
        return 0
    fix = " Give one value for each column of the result."
    return refuse_shape(bias, &request.views[B], column_shapes(request), fix)


cdef bint fits_columns(const View* scale, const Tensor* b, const Request* request) noexcept:
    cdef int64_t columns = column_count(request)
    if request.entry != LINEAR:
        return has_columns(&scale.tensor, b, columns) or is_scalar(scale) or has_columns(&scale.tensor, b, 1)
    if has_shape(scale, 2, columns, 1) or has_shape(scale, 1, columns) or is_scalar(scale):
        return True
    # Beside a square weight, [1, N] could be a scale for each K.
    return has_shape(scale, 2, 1, columns) and b.shape[1] != columns


cdef Block block_of(const Request* request, int role, int width) noexcept:
    """Returns the block that spans SCALE_BLOCK of K, and `width` of the operand's other axis."""
    if depth_axis(request, role) == request.views[role].tensor.rank - 1:
        return Block(width, SCALE_BLOCK)
    return Block(SCALE_BLOCK, width)


cdef int refuse_column_scale(const View* scale, const Request* request) except -1:
    cdef const View* b = &request.views[B]
    batch, columns = shape_of(&b.tensor)[:-2], column_count(request)
    if request.entry == LINEAR:
        allowed = f"a scalar, ({columns},) or ({columns}, 1)"
        fix = " Quantize weight along its last axis, and do not transpose the scale."
    elif batch:
        allowed = f"a scalar, {(*batch, 1)}, {(*batch, 1, 1)}, {column_shapes(request)}"
        fix = " If b is transposed weights, transpose the last two axes of the scale too."
    else:
        allowed = f"a scalar, {column_shapes(request)}"
        fix = " If b is w.T, pass scale.T too. If you quantized b itself, quantize it with axis=0."
    grids = (
        f"For blocks of 128x128 it must be {grid_shape(b, block_of(request, B, SCALE_BLOCK))}, and for 128 of K in "
        f"each column {grid_shape(b, block_of(request, B, 1))}."
    )
    return refuse_shape(scale, b, allowed, block_scale_advice(scale, b, grids) or fix)


cdef inline bint broadcasts(const View* scale, const View* data) noexcept:
    cdef int rank = data.tensor.rank
    return is_scalar(scale) or (scale.tensor.rank == rank and extents_broadcast(&scale.tensor, &data.tensor, rank))


cdef int refuse_scale_of(const View* data, const View* scale, str grids) except -1:
    fix = block_scale_advice(scale, data, grids) or " Keep the reduced axis, with size 1, as fp8mm.quantize does."
    return refuse_shape(scale, data, "a scalar, or of the same rank with each size equal or 1", fix)


cdef int check_scale_of(const View* data, const View* scale, Block block) except -1:
    """Checks the scale of a Quantized, which states its block."""
    if not block.rows:
        if not broadcasts(scale, data):
            refuse_scale_of(data, scale, "If it is one, give Quantized its block: (1, 128) or (128, 128).")
    elif data.tensor.rank < 1 + (block.rows > 1):  # One row of blocks of 1x128 is a vector.
        raise ValueError(f"{shape_text(data)}; with block={spell_block(block)} it needs two axes. Reshape it.")
    elif not is_grid_of(&scale.tensor, &data.tensor, block):
        refuse_shape(scale, data, f"{grid_shape(data, block)} with block={spell_block(block)}", "")
    return 0


cdef Block find_block(const View* data, const View* scale) except *:
    """Tells the block of bare arrays from their shapes. A scale that broadcasts has none."""
    cdef Block block
    if broadcasts(scale, data):
        return Block(0, 0)
    for block in Block(SCALE_BLOCK, SCALE_BLOCK), Block(1, SCALE_BLOCK), Block(SCALE_BLOCK, 1):
        if data.tensor.rank > 1 and is_grid_of(&scale.tensor, &data.tensor, block):
            return block
    refuse_scale_of(data, scale, "Only blocks of 1x128, 128x1 and 128x128 are supported.")


cdef int check_packed_scale(const Request* request, int role) except -1:
    """A product scales its sums, so it cannot use a Quantized whose scale changes within one."""
    cdef const View* data = &request.views[role]
    cdef const View* scale = &request.views[scale_role(role)]
    cdef Block block = request.packings[role].block
    cdef int axis = depth_axis(request, role)
    cdef bint is_last = axis == data.tensor.rank - 1
    check_scale_of(data, scale, block)
    if block.rows and (block.columns if is_last else block.rows) != SCALE_BLOCK:
        raise ValueError(
            f"{data.name} was quantized along the wrong axis: its block is {spell_block(block)}, but a block must span "
            f"128 of K, which is axis {axis}. Quantize it with K as the last axis, and then transpose it if need be."
        )
    if block.rows or is_scalar(scale) or scale.tensor.shape[axis] == 1:
        return 0
    fix = "" if is_last else ", or if it holds weights [N, K], transpose it"
    raise ValueError(
        f"{data.name} was quantized along the wrong axis: it has shape {shape_of(&data.tensor)} and its scale has "
        f"shape {shape_of(&scale.tensor)}, but the scale must be the same all along K, which is axis {axis}. Quantize "
        f"it with axis={axis - data.tensor.rank}{fix}."
    )


cdef inline bint fits_lines(const Request* request, int role, const Tensor* data) noexcept:
    cdef const View* scale = &request.views[scale_role(role)]
    return fits_rows(scale, data) if role == A else fits_columns(scale, data, request)


cdef bint may_be_rowwise(const Request* request, int role) noexcept:
    if request.packings[role].is_known:
        return not request.packings[role].block.rows
    if not is_fp8(request.views[role].tensor.dtype) or fits_lines(request, role, &request.views[role].tensor):
        return True
    cdef Tensor stack = stacked(request, role)
    return fits_lines(request, role, &stack)


cdef int block_width(const Request* request, int role) noexcept:
    """Returns how many rows of a, or columns of b, share a block scale. It is 0 if the operand cannot have one."""
    cdef const Tensor* data = &request.views[role].tensor
    cdef const Tensor* scale = &request.views[scale_role(role)].tensor
    cdef const Packing* packing = &request.packings[role]
    if packing.is_known:
        return min(packing.block.rows, packing.block.columns)
    if not is_fp8(data.dtype):
        return not is_given(request, scale_role(role))
    if role == B and is_grid_of(scale, data, block_of(request, B, SCALE_BLOCK)):
        return SCALE_BLOCK
    return is_grid_of(scale, data, block_of(request, role, 1))


cdef int refuse_one_sided_blocks(const Request* request, int role) except -1:
    """`role` is the operand that has no block scale."""
    cdef const View* data = &request.views[role]
    cdef const View* scale = &request.views[scale_role(role)]
    cdef const View* other_scale = &request.views[SCALE_B if role == A else SCALE_A]
    if request.packings[role].is_known:
        fix = f"Quantize {data.name} with block={(1, 128) if role == A else (128, 128)}, or pass it as floats."
    elif not is_fp8(data.tensor.dtype):
        fix = f"Leave {scale.name} out, and {data.name} is quantized by blocks on the way."
    else:
        fix = f"{shape_text(scale)}, and would have to be {grid_shape(data, block_of(request, role, 1))}"
        fix += "." if role == A else f" or {grid_shape(data, block_of(request, B, SCALE_BLOCK))}."
    raise ValueError(
        f"{other_scale.name} of shape {shape_of(&other_scale.tensor)} is a block scale, but {data.name} has none. A "
        f"product takes block scales on both sides or on neither. {fix}"
    )


cdef int refuse_scale_along_k(const Request* request, int role) except -1:
    cdef const View* data = &request.views[role]
    cdef const View* scale = &request.views[scale_role(role)]
    cdef Tensor stack = stacked(request, role)
    if block_width(request, role):
        raise ValueError(
            f"{shape_text(scale)}, which makes it a block scale, but groups along K take no block scales, since they "
            f"may cut a block. Pass {data.name} as floats, which are quantized group by group."
        )
    groups, lines = stack.shape[0], stack.shape[1] if role == A else column_count(request)
    return refuse_shape(scale, data, f"{(groups, lines)} for {groups} groups, or ({lines},) or a scalar for all", "")


cdef int check_block_scales(Request* request) except -1:
    cdef int role
    if grouping_of(request) == ALONG_K:
        refuse_scale_along_k(request, B if may_be_rowwise(request, A) else A)
    if not may_be_rowwise(request, A) and not block_width(request, A):
        refuse_row_scale(&request.views[SCALE_A], &request.views[A])
    if not may_be_rowwise(request, B) and not block_width(request, B):
        refuse_column_scale(&request.views[SCALE_B], request)
    for role in range(B + 1):
        if not block_width(request, role):
            refuse_one_sided_blocks(request, role)
        if request.views[role].tensor.dtype == E5M2:
            raise TypeError(f"{request.views[role].name} is e5m2; with block scales both operands must be e4m3.")
    if block_width(request, A) != 1:
        raise ValueError(
            f"{request.views[A].name} has block (128, 128), which only the second operand may have. Quantize it with "
            "block=(1, 128), or swap and transpose the operands."
        )
    request.block_columns = block_width(request, B)
    return 0


cdef int check_one_meaning(const Request* request) except -1:
    """Refuses a bare scale of b whose shape fits two readings that give different products."""
    cdef const View* b = &request.views[B]
    cdef const View* scale = &request.views[SCALE_B]
    cdef int64_t half = column_count(request) // 2
    if request.packings[B].is_known:
        return 0
    if request.block_columns == SCALE_BLOCK and request.options.gated and half % SCALE_BLOCK > SCALE_BLOCK // 2:
        raise ValueError(
            f"{shape_text(scale)}, which has two meanings: its blocks of 128x128 may run through both halves of "
            f"{b.name}, or start anew at {half}, as when the gate was quantized apart. For the first, pass "
            f"fp8mm.Quantized(data, scale, block=(128, 128)). For the second, repeat each half's scales to one for "
            f"each of its {half} outputs, and join those."
        )
    if (
        request.entry == LINEAR and not request.block_columns and scale.tensor.rank == 2
        and scale.tensor.shape[1] > 1 and block_width(request, A) and block_width(request, B)
    ):
        raise ValueError(
            f"{shape_text(scale)}, which has two meanings: a scale for each row of {b.name}, or for each of its blocks "
            f"of 128x128. For rows, pass {scale.name}.T. For blocks, pass fp8mm.Quantized({b.name}, {scale.name}, "
            "block=(128, 128))."
        )
    return 0


cdef int check_scales(Request* request) except -1:
    """Also settles whether they are block scales. With one block of K, they are read as rows and columns."""
    if request.packings[A].is_known:
        check_packed_scale(request, A)
    elif is_given(request, SCALE_A) and not is_fp8(request.views[A].tensor.dtype):
        check_fixed_scale(&request.views[SCALE_A], "Leave it out to give each row its own scale.")
    if request.packings[B].is_known:
        check_packed_scale(request, B)
    request.block_columns = 0
    if not (may_be_rowwise(request, A) and may_be_rowwise(request, B)):
        check_block_scales(request)
    return check_one_meaning(request)


cdef int describe(View* view, const char* name, object array) except -1:
    """Fills in only the type and the shape where the array states them, since it may have no memory yet."""
    cdef Framework framework = framework_of(array)
    clear_view(view, name, False)
    if framework is None:
        kind = "None" if array is None else f"a {type(array).__name__}"
        raise TypeError(f"{name} is {kind}; it must be an array of PyTorch, CuPy, JAX or NumPy, or have __dlpack__.")
    if hasattr(array, "dtype") and hasattr(array, "shape"):
        view_layout(view, array.dtype, array.shape, None)
        if view.tensor.dtype != OTHER_DTYPE:
            return 0
    framework.read(array, view, NULL)
    return 0


def check_pair(data, scale, format, block):
    """Checks the arguments of Quantized, and returns its format and its block."""
    cdef View data_view, scale_view
    cdef Block parsed = parse_block(block)
    describe(&data_view, "data", data)
    check_fp8(&data_view, format)
    if is_number(scale):
        clear_view(&scale_view, "scale", False)
        scale_view.form = NUMBER
    else:
        describe(&scale_view, "scale", scale)
        check_floating(&scale_view)
    check_scale_of(&data_view, &scale_view, parsed)
    return format_name(data_view.tensor.dtype), spell_block(parsed)
