"""Launches quantization: one kernel by rows or by blocks, two by columns, and three for a whole tensor."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from fp8mm._base.params cimport (
    ANY_ROWS, FIND_AMAX, KEPT_ROWS, QUANTIZE_THREADS, QUANTIZE_VECTORS, SCALE_BY_AMAX, SCALE_BY_FACTOR, SCALE_BY_ROW,
    THIN_ROWS, OperandParams, QuantizeParams, RowKind
)
from fp8mm._base.problem cimport SCALE_BLOCK
from fp8mm._base.tensor cimport FLOAT32, DType, ceil_div, element_bytes, element_count
from fp8mm._cuda.loader cimport success
from fp8mm._launch.arena cimport Arena, close_arena, open_arena, reserve
from fp8mm._launch.cubins cimport (
    NORMALIZE_BLOCKS, NORMALIZE_ROWS, QUANTIZE_BLOCKS, QUANTIZE_ROWS, ROW_QUANTIZERS, Quantizer
)
from fp8mm._launch.quantize_tiles cimport column_scratch_bytes, launch_columns, launch_squares, suits_columns
from fp8mm._launch.rows cimport (
    has_contiguous_rows, merge_axes, operand_params, packed_bytes, packed_like, row_count, row_length
)
from fp8mm._launch.submit cimport Geometry, launch_quantizer
from fp8mm._launch.walk cimport launch_copy

cdef enum:
    WARP = 32
    VECTOR_BYTES = 16
    SEGMENT_COLUMNS = 8192  # Rows are cut into such segments where no scale needs a whole one.
    SHORT_ROWS_PER_BLOCK = 4
    WIDEST_BLOCKS_PER_SM = 4  # An SM holds 2048 threads.


cdef bint is_quantized_in_place(const Tensor* x) noexcept nogil:
    cdef int64_t pitch
    return element_count(x) == 0 or (has_contiguous_rows(x) and merge_axes(x, 0, x.rank - 1, &pitch))


cdef inline int64_t segments_per_row(const Tensor* x) noexcept nogil:
    return max(1, ceil_div(row_length(x), SEGMENT_COLUMNS))


cdef size_t plan_scratch(const QuantizeProblem* problem, size_t* maxima_offset) noexcept nogil:
    """Any copy of x comes first. Returns the size of the whole."""
    cdef Tensor copy
    cdef size_t size = 0
    if not is_quantized_in_place(&problem.x):
        copy = packed_like(&problem.x, NULL)
        reserve(&size, packed_bytes(&copy))
    if problem.per_tensor:
        maxima_offset[0] = reserve(&size, (row_count(&problem.x) * segments_per_row(&problem.x) + 1) * sizeof(float))
    return size


cdef size_t quantize_scratch_bytes(const QuantizeProblem* problem, bint is_static=False) noexcept nogil:
    cdef size_t maxima_offset
    if not is_static and suits_columns(problem):
        return column_scratch_bytes(problem)
    return plan_scratch(problem, &maxima_offset)


cdef RowKind kind_of(const QuantizeParams* params, DType input, int64_t vectors_per_thread) noexcept nogil:
    cdef int size = element_bytes(input)
    cdef const OperandParams* weight = &params.rms_weight
    cdef size_t read = <size_t>params.x | params.x_pitch | <size_t>weight.data | <size_t>params.addition.addend
    if (
        (read | <size_t>params.columns * size) % VECTOR_BYTES
        or (<size_t>params.data | params.data_pitch) % (VECTOR_BYTES // size)
        or (weight.data != NULL and (weight.dtype != input or weight.column_stride != size))
        or vectors_per_thread > QUANTIZE_VECTORS
    ):
        return ANY_ROWS
    return KEPT_ROWS if vectors_per_thread > 1 else THIN_ROWS


cdef Status launch_step(
    Device* device, QuantizeParams* params, DType input, DType format, CUstream stream,
    Quantizer quantizer=QUANTIZE_ROWS
) noexcept nogil:
    cdef int64_t vectors = ceil_div(<int64_t>params.segment_columns * element_bytes(input), VECTOR_BYTES)
    # Few rows cannot fill the GPU, and finish soonest when spread over the most threads.
    cdef int per_thread = QUANTIZE_VECTORS if params.items > WIDEST_BLOCKS_PER_SM * device.sm_count else 1
    cdef int threads = min(max(1, ceil_div(vectors, per_thread * WARP)) * WARP, <int>QUANTIZE_THREADS)
    cdef int rows = SHORT_ROWS_PER_BLOCK if threads == WARP else 1
    cdef Geometry geometry = Geometry(max(1, ceil_div(params.items, rows)), 1, threads, rows, 1, 0)
    quantizer = <Quantizer>(quantizer + kind_of(params, input, ceil_div(vectors, threads)) * ROW_QUANTIZERS)
    return launch_quantizer(device, quantizer, input, format, geometry, params, stream)


cdef Status quantize_whole_tensor(
    Device* device, QuantizeParams* params, DType input, DType format, float* maxima, CUstream stream
) noexcept nogil:
    """Finds each segment's amax, then the amax of those, then quantizes."""
    cdef QuantizeParams finding = params[0]
    finding.step = FIND_AMAX
    finding.scale = maxima
    cdef Status status = launch_step(device, &finding, input, format, stream)
    if status.code:
        return status

    finding.x = <char*>maxima
    finding.scale = maxima + params.items
    finding.columns = finding.segment_columns = params.items
    finding.items = finding.segments = 1
    status = launch_step(device, &finding, FLOAT32, format, stream)
    if status.code:
        return status

    params.step = SCALE_BY_AMAX
    params.given = OperandParams(<char*>finding.scale, 0, 0, 0, 0, FLOAT32)
    if params.items == 0:  # An empty tensor still gets its scale.
        params.items, params.columns = 1, 0
    return launch_step(device, params, input, format, stream)


cdef Status quantize_with_scratch(
    Device* device, const QuantizeProblem* problem, const Tensor* static_scale, int64_t scale_pitch,
    bint feeds_product, char* scratch, CUstream stream
) noexcept nogil:
    cdef Tensor x = problem.x
    cdef Status status
    if (element_count(&x) if problem.block_rows else row_count(&x)) == 0 and not problem.per_tensor:
        return success()
    if static_scale == NULL and suits_columns(problem):
        return launch_columns(device, problem, scratch, stream)
    if not is_quantized_in_place(&x):
        x = packed_like(&problem.x, scratch)
        status = launch_copy(device, &problem.x, &x, stream)
        if status.code:
            return status
    if problem.block_rows == SCALE_BLOCK:
        return launch_squares(device, problem, &x, stream)

    cdef QuantizeParams params
    cdef int64_t x_pitch = 0, data_pitch = 0
    merge_axes(&x, 0, x.rank - 1, &x_pitch)
    merge_axes(&problem.data, 0, x.rank - 1, &data_pitch)
    memset(&params, 0, sizeof(params))
    params.x, params.x_pitch = x.data, x_pitch
    params.data, params.data_pitch = problem.data.data, data_pitch
    params.scale, params.amax_limit = problem.scale, problem.amax_limit
    params.columns = params.segment_columns = row_length(&x)
    params.segments, params.feeds_product = 1, feeds_product
    params.scale_row_step = 1 if scale_pitch else ceil_div(params.columns, SCALE_BLOCK)
    params.scale_block_step = scale_pitch or 1
    if problem.normalizes:
        params.rms_weight, params.rms_eps = operand_params(&problem.rms_weight, 0), problem.rms_eps
        params.addition = problem.addition
    elif problem.per_tensor or problem.block_rows or static_scale != NULL:
        params.segments = segments_per_row(&x)
        params.segment_columns = min(params.columns, <int>SEGMENT_COLUMNS)
    params.items = row_count(&x) * params.segments

    cdef size_t maxima = 0
    if problem.per_tensor:
        plan_scratch(problem, &maxima)
        return quantize_whole_tensor(device, &params, x.dtype, problem.data.dtype, <float*>(scratch + maxima), stream)
    params.step = SCALE_BY_ROW
    if static_scale != NULL:
        params.step, params.given = SCALE_BY_FACTOR, operand_params(static_scale, 0)
    cdef Quantizer quantizer = QUANTIZE_BLOCKS if problem.block_rows else QUANTIZE_ROWS
    if problem.normalizes:
        quantizer = NORMALIZE_BLOCKS if problem.block_rows else NORMALIZE_ROWS
    return launch_step(device, &params, x.dtype, problem.data.dtype, stream, quantizer)


cdef Status launch_quantize(
    Device* device, const QuantizeProblem* problem, void* scratch, CUstream stream
) noexcept nogil:
    cdef Arena arena
    cdef Status status = open_arena(&arena, device, quantize_scratch_bytes(problem), scratch, stream)
    if not status.code:
        status = quantize_with_scratch(device, problem, NULL, 0, False, arena.memory, stream)
    return close_arena(&arena, device, status, stream)
