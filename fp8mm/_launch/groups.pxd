from fp8mm._base.problem cimport GemmProblem
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status


# These are offsets in scratch memory. Only floats have maxima and scales, and only some layouts need a copy.
cdef struct PaddedOperand:
    size_t codes, maxima, scales, copy


# The operands of groups along K, once each group has been padded to whole blocks of K.
cdef struct Padding:
    int blocks  # This is enough for any offsets.
    size_t ends, block_ends, sources
    PaddedOperand operands[2]


cdef void plan_padding(const GemmProblem* problem, Padding* padding, size_t* scratch_bytes) noexcept nogil
cdef Status launch_padding(
    Device* device, const GemmProblem* problem, const Padding* padding, char* scratch, CUstream stream
) noexcept nogil
# Makes it the problem that the GEMM kernel takes: FP8 operands, and offsets that count blocks of the padded K.
cdef void use_padded(GemmProblem* problem, const Padding* padding, char* scratch) noexcept nogil
cdef list describe_padding(const GemmProblem* problem)
