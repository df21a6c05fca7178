"""Describes arrays to TMA, and says which ones it cannot address."""

from libc.stdint cimport int64_t, uint32_t, uint64_t

cimport fp8mm._cuda.abi as cu
from fp8mm._base.params cimport BLOCK_K, GATE_RUN, SLAB_ROWS
from fp8mm._base.tensor cimport PITCH_BYTES, element_bytes, padded_pitch
from fp8mm._cuda.loader cimport cuda, status_of
from fp8mm._launch.rows cimport find_matrices, has_aligned_rows, has_contiguous_rows, row_length

cdef enum:
    MAX_MAP_RANK = 5

cdef int64_t MAX_TMA_STRIDE = 1LL << 40
UNEVEN_ROWS = "its rows are not evenly spaced"


cdef const char* why_tma_cannot_address(const Tensor* tensor, int matrix_axes) noexcept nogil:
    cdef Matrices matrices
    if not has_contiguous_rows(tensor):
        return "K is not its contiguous axis"
    if not has_aligned_rows(tensor, PITCH_BYTES):
        return "its base or pitch is not a multiple of 16 bytes"
    if not find_matrices(tensor, matrix_axes, &matrices):
        return UNEVEN_ROWS
    if matrices.matrix_stride < 0 or (matrices.rows > 1 and matrices.row_stride < row_length(tensor)):
        return "it is reversed, or its rows overlap"
    if max(matrices.row_stride, matrices.matrix_stride) >= MAX_TMA_STRIDE:
        return "a stride is 2**40 bytes or more"
    return NULL


cdef struct Dimensions:
    int rank
    uint64_t shape[MAX_MAP_RANK]
    uint64_t strides[MAX_MAP_RANK]  # These are in bytes, and TMA is not given the first.
    uint32_t box[MAX_MAP_RANK]


cdef inline void add_dimension(Dimensions* dimensions, uint64_t length, uint64_t stride, uint32_t box) noexcept nogil:
    cdef int axis = dimensions.rank
    dimensions.shape[axis], dimensions.strides[axis], dimensions.box[axis] = length, stride, box
    dimensions.rank += 1


cdef enum Rows:
    RESULT_ROWS
    PLAIN_ROWS  # These have the dimensions of GATED_ROWS, with one half and one run.
    GATED_ROWS  # Runs of rows come from the two halves of each matrix in turn.


cdef Status encode(
    TensorMap* map, const Tensor* tensor, const Matrices* matrices, int box_columns, int box_rows, Rows rows
) noexcept nogil:
    """A swizzle spans a box's row."""
    cdef int size = element_bytes(tensor.dtype), swizzle = box_columns * size
    cdef uint64_t pitch = matrices.row_stride or padded_pitch(row_length(tensor) * size)
    cdef uint32_t[MAX_MAP_RANK] steps = [1, 1, 1, 1, 1]
    cdef Dimensions dimensions
    dimensions.rank = 0
    add_dimension(&dimensions, row_length(tensor), size, box_columns)
    if rows == GATED_ROWS:
        add_dimension(&dimensions, GATE_RUN, pitch, GATE_RUN)
        add_dimension(&dimensions, 2, matrices.rows // 2 * pitch, 2)
        add_dimension(&dimensions, matrices.rows // (2 * GATE_RUN), GATE_RUN * pitch, box_rows // (2 * GATE_RUN))
    else:
        add_dimension(&dimensions, matrices.rows, pitch, box_rows)
    if rows == PLAIN_ROWS:
        add_dimension(&dimensions, 1, pitch, 1)
        add_dimension(&dimensions, 1, pitch, 1)
    add_dimension(&dimensions, matrices.count if matrices.matrix_stride else 1, matrices.matrix_stride or pitch, 1)
    cdef int code = cuda.cuTensorMapEncodeTiled(
        <cu.CUtensorMap*>map,
        cu.CU_TENSOR_MAP_DATA_TYPE_UINT8 if size == 1
        else cu.CU_TENSOR_MAP_DATA_TYPE_UINT16 if size == 2
        else cu.CU_TENSOR_MAP_DATA_TYPE_UINT32,
        dimensions.rank,
        tensor.data,
        dimensions.shape,
        &dimensions.strides[1],
        dimensions.box,
        steps,
        cu.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CU_TENSOR_MAP_SWIZZLE_128B if swizzle == 128
        else cu.CU_TENSOR_MAP_SWIZZLE_64B if swizzle == 64
        else cu.CU_TENSOR_MAP_SWIZZLE_32B if swizzle == 32
        else cu.CU_TENSOR_MAP_SWIZZLE_NONE,
        cu.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return status_of(code, "cuTensorMapEncodeTiled")


cdef Status encode_operand(
    OperandMaps* maps, const Tensor* tensor, const Matrices* matrices, int box_rows, int edge_rows, bint gated
) noexcept nogil:
    cdef Rows rows = GATED_ROWS if gated else PLAIN_ROWS
    cdef Status status = encode(&maps.whole, tensor, matrices, BLOCK_K, box_rows, rows)
    if status.code or edge_rows == 0:
        maps.edge = maps.whole  # It is unused, but it is prefetched.
        return status
    return encode(&maps.edge, tensor, matrices, BLOCK_K, edge_rows, rows)


cdef Status encode_result(TensorMap* map, const Tensor* out, const Matrices* matrices, int box_columns) noexcept nogil:
    return encode(map, out, matrices, box_columns, SLAB_ROWS, RESULT_ROWS)
