# What was asked, as plain C structs: the checks fill them in, the planner and the launchers read them.
# Everything here has passed the checks, so nothing below them validates again.

from libc.stdint cimport int64_t


cdef extern from "enums.h":
    ctypedef enum DType:
        E4M3
        E5M2
        BFLOAT16
        FLOAT16
        FLOAT32
        FLOAT64
        UINT8
        INT32
        OTHER_DTYPE

    ctypedef enum Activation:
        NO_ACTIVATION
        RELU
        GELU
        GELU_TANH
        SILU

    ctypedef enum Grouping:
        DENSE
        BATCHED
        GROUPED

    int element_bytes(DType dtype) nogil

    enum:
        MAX_RANK
        MAX_EXTENT  # of M (all leading dimensions together), N, K, and a quantized axis
        MAX_GROUPS


cdef enum Accumulation:
    ACCURATE
    FAST
    INVARIANT


cdef struct Tensor:
    char* data
    DType dtype
    int rank
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]  # in elements; may be zero or negative


# A scale or a bias. With tensor.data NULL it is `value` everywhere; an array broadcasts through zero strides.
cdef struct Factor:
    Tensor tensor
    float value


cdef struct InputScaling:
    bint is_static
    Factor static_scale  # a scalar, read only if is_static
    float amax_limit  # infinity for none


cdef struct GemmProblem:
    Grouping grouping
    Tensor a  # [..., M, K], rank 2 or more; BATCHED: [G, M, K]. A floating type asks for quantization (linear).
    Tensor b  # [G, K, N]; DENSE: G = 1
    Tensor out  # a's shape with N for K. While planning, data may be NULL: a fresh, aligned allocation.
    Factor scale_a  # a's shape without K; unused when a is quantized on the way
    Factor scale_b  # [G, N]
    bint has_bias
    Factor bias  # [G, N]
    Tensor offsets  # GROUPED: int32 [G]
    InputScaling input_scaling  # used when a is quantized on the way
    Activation activation
    Accumulation accumulation


# The axes are permuted so that the reduced one is last.
cdef struct QuantizeProblem:
    Tensor x  # [..., K], rank 1 or more
    Tensor data  # x's shape; its last stride is 1 and its leading dimensions collapse to one row pitch
    float* scale  # dense: one per row, or a single one
    bint per_tensor
    float amax_limit  # infinity for none


cdef struct DequantizeProblem:
    Tensor data  # rank 1 or more
    Factor scale  # data's shape
    Tensor out  # data's shape
