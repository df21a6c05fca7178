# The one table of the arrays of a product or a mixture of experts. Reading, checking, uploading, repacking, the
# kernel's parameters and XLA's calls are all loops over it. docs/contributing.md has the recipe for adding a row.


cdef extern from "enums.h":
    enum:  # These are the values of Role, as plain integers that index arrays.
        A
        B
        SCALE_A
        SCALE_B
        BIAS
        OFFSETS
        RESIDUAL
        OUT_SCALE
        RMS_WEIGHT
        OUT
        INDICES
        ROLE_COUNT


# A mixture of experts has its tokens as A and its first weight as B, and these as well. No GEMM kernel is given them.
cdef enum:
    DOWN = ROLE_COUNT
    SCALE_DOWN
    EXPERT_IDS
    EXPERT_WEIGHTS
    OPERAND_COUNT


# How an operand's shape follows from the product's. A problem holds each in the form that is given here, where G counts
# the matrices of b, and is 1 if there is only one.
cdef enum ShapeClass:
    LEFT  # [..., M, K]
    RIGHT  # [G, N, K]
    PER_ROW  # [..., M, 1]
    PER_COLUMN  # [G, 1, N]
    PER_GROUP  # [G, 1, 1]
    PER_RESULT  # [..., M, N], with half as many columns when gated, and k when only the best are kept
    PER_SLOT  # [..., M, top]
    PER_DEPTH  # [1, 1, K]
    SINGLE  # [1, 1, 1]


cdef enum Types:
    CODES  # These are FP8, or floats that are quantized on the way.
    FLOATS
    INTEGERS
    RESULTS


cdef enum:  # An operand's traits are a union of these.
    REQUIRED = 0
    OPTIONAL = 1
    SCALAR_ALLOWED = 2  # A number, or an array of one element, may stand for it.
    WRITTEN = 4
    LINEAR_ONLY = 8
    MAY_CROSS = 16  # In this call it may be on the host beside GPU arrays, or the reverse.


cdef struct Operand:
    const char* name
    const char* name_in_linear
    const char* name_in_moe  # This is NULL if moe does not take it.
    ShapeClass shape
    Types types
    int traits


cdef inline Operand operand(int role) noexcept nogil:
    if role == A:
        return Operand("a", "x", "x", LEFT, CODES, REQUIRED)
    if role == B:
        return Operand("b", "weight", "gate_up", RIGHT, CODES, REQUIRED)
    if role == SCALE_A:
        return Operand("scale_a", "input_scale", NULL, PER_ROW, FLOATS, SCALAR_ALLOWED)
    if role == SCALE_B:
        return Operand("scale_b", "weight_scale", "gate_up.scale", PER_COLUMN, FLOATS, SCALAR_ALLOWED)
    if role == BIAS:
        return Operand("bias", "bias", NULL, PER_COLUMN, FLOATS, OPTIONAL)
    if role == OFFSETS:
        return Operand("offsets", "offsets", NULL, PER_GROUP, INTEGERS, OPTIONAL)
    if role == RESIDUAL:
        return Operand("residual", "residual", "residual", PER_RESULT, FLOATS, OPTIONAL)
    if role == OUT_SCALE:
        return Operand("out_scale", "out_scale", NULL, SINGLE, FLOATS, OPTIONAL | SCALAR_ALLOWED)
    if role == RMS_WEIGHT:
        return Operand("rms_weight", "rms_weight", NULL, PER_DEPTH, FLOATS, OPTIONAL | LINEAR_ONLY)
    if role == INDICES:
        return Operand("indices", "indices", NULL, PER_RESULT, INTEGERS, OPTIONAL | WRITTEN)
    if role == DOWN:
        return Operand("down", NULL, "down", RIGHT, CODES, REQUIRED)
    if role == SCALE_DOWN:
        return Operand("scale_down", NULL, "down.scale", PER_COLUMN, FLOATS, SCALAR_ALLOWED)
    if role == EXPERT_IDS:
        return Operand("expert_ids", NULL, "expert_ids", PER_SLOT, INTEGERS, REQUIRED)
    if role == EXPERT_WEIGHTS:
        return Operand("expert_weights", NULL, "expert_weights", PER_SLOT, FLOATS, REQUIRED)
    return Operand("out", "out", "out", PER_RESULT, RESULTS, OPTIONAL | WRITTEN)


cdef inline int scale_role(int role) noexcept nogil:
    """Returns the role of the scale of A or B."""
    return SCALE_A if role == A else SCALE_B


cdef inline bint follows_rows(int role) noexcept nogil:
    """Whether the operand's leading axes are those of a. Otherwise its first axis counts the matrices of b."""
    return operand(role).shape in (LEFT, PER_ROW, PER_RESULT, PER_SLOT)


cdef inline bint is_written(int role) noexcept nogil:
    return operand(role).traits & WRITTEN != 0
