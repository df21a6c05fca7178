# What was asked, as plain C structs. They are filled in after the checks have passed, so nothing that reads them
# validates again.

from libc.math cimport INFINITY

from fp8mm._base.operands cimport OPERAND_COUNT, RMS_WEIGHT, SCALE_A, A, B
from fp8mm._base.tensor cimport E4M3, DType, Tensor, is_fp8, is_same_array, raise_rank


cdef extern from "enums.h":
    ctypedef enum Activation:
        NO_ACTIVATION
        RELU
        GELU
        GELU_TANH
        SILU

    ctypedef enum Grouping:
        DENSE
        BATCHED
        ALONG_M
        ALONG_N
        ALONG_K

    ctypedef struct Addition:
        const char* addend
        char* total

    bint is_ragged(Grouping grouping) nogil
    bint cuts_result(Grouping grouping) nogil

    enum:
        MAX_EXTENT  # This limits M (all leading dimensions together), N, K, and a quantized axis.
        MAX_GROUPS
        SCALE_BLOCK
        MAX_BEST


cdef enum Accumulation:
    ACCURATE
    FAST
    INVARIANT


cdef struct GemmOptions:
    Activation activation
    bint gated
    Accumulation accumulation
    float amax_limit  # This is infinity where there is no limit.
    float rms_eps
    # Unless this is 0, OUT has only each row's this many largest results, as dense float32, and the dense INDICES has
    # their columns. The problem is then DENSE, and its epilogue has only the scales and the bias.
    int best


cdef extern from "moe_params.h":
    enum:
        MAX_EXPERTS


# If it has DOWN, it is a mixture of experts. The grouping and the options are then those of the first product.
cdef struct GemmProblem:
    Grouping grouping
    int groups
    # With block scales, this many columns (1 or SCALE_BLOCK) share each of b's. Otherwise it is 0. For J blocks of K,
    # SCALE_A is then [..., M, J], or absent if a holds floats, and SCALE_B is [G, J, ceil(N / block_columns)].
    int block_columns
    int down_block_columns  # This is the same for DOWN.
    unsigned given  # This has a bit for each role. The operands of the other roles are not filled in.
    Tensor operands[OPERAND_COUNT]  # Each has the form of its ShapeClass, and broadcasts through zero strides.
    GemmOptions options
    Addition addition  # Only a problem with RMS_WEIGHT may have one.


cdef inline bint has(const GemmProblem* problem, int role) noexcept nogil:
    return problem.given >> role & 1


cdef inline bint quantizes_input(const GemmProblem* problem) noexcept nogil:
    """Whether a holds floats. They are quantized by SCALE_A if that is given, and else row by row."""
    return not is_fp8(problem.operands[A].dtype)


cdef inline DType format_of(const GemmProblem* problem, int role) noexcept nogil:
    """Returns the format in which the tensor cores read A or B."""
    return problem.operands[role].dtype if is_fp8(problem.operands[role].dtype) else E4M3


cdef inline bint shares_codes(const GemmProblem* problem) noexcept nogil:
    """Whether b is the transpose of a floating a, and is quantized alike, so that doing it once serves both."""
    if problem.operands[A].data != problem.operands[B].data or problem.grouping not in (DENSE, BATCHED):
        return False
    cdef Tensor a = problem.operands[A]
    raise_rank(&a, 3)
    return (
        quantizes_input(problem) and is_same_array(&a, &problem.operands[B]) and problem.options.amax_limit == INFINITY
        and not has(problem, SCALE_A) and not has(problem, RMS_WEIGHT) and problem.block_columns != SCALE_BLOCK
    )


# The axes are permuted so that the reduced one is last.
cdef struct QuantizeProblem:
    Tensor x  # [..., K], of rank 1 or more
    Tensor data  # This has x's shape. Its rows are contiguous and evenly spaced.
    float* scale  # There is one for each row, with no gaps, or a single one.
    bint per_tensor
    float amax_limit  # This is infinity where there is no limit.
    bint normalizes  # Each row is divided by its root mean square, and multiplied by rms_weight, first.
    Tensor rms_weight  # [..., K], with a single row
    float rms_eps
    Addition addition  # Only a problem that normalizes may have one.
    # Unless this is 0, each block of this many rows (1 or SCALE_BLOCK) and SCALE_BLOCK of K has a scale. x then has a
    # rank of 2 or more, and the scales are dense, as [..., ceil(rows / block_rows), ceil(K / SCALE_BLOCK)].
    int block_rows
    # Unless this is NULL, the same launches also solve that problem, which is this matrix's along its other axis.
    const QuantizeProblem* other_way


cdef struct DequantizeProblem:
    Tensor data  # This has a rank of 1 or more.
    Tensor scale  # This has data's rank, and broadcasts through zero strides.
    Tensor out
    unsigned blocked_axes  # This has a bit for each axis of data along which SCALE_BLOCK elements share a scale.
