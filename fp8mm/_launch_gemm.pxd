from fp8mm._choice cimport Choice
from fp8mm._cuda cimport CUstream
from fp8mm._device cimport Device
from fp8mm._driver cimport Status
from fp8mm._params cimport Store
from fp8mm._problem cimport GemmProblem, Tensor


cdef const char* UNEVEN_ROWS  # one reason why an array is repacked

# For operands as [..., rows, K]. The number of leading axes that count matrices, not rows, is `matrix_axes`.
cdef const char* why_tma_cannot_address(const Tensor* tensor, int matrix_axes) noexcept nogil
cdef Store pick_store(const GemmProblem* problem, const Tensor* out, const Choice* choice) noexcept nogil
# `weights` stands for b, as [G, N, K]. TMA can address it and a, unless a is fused, and all rows are evenly spaced.
cdef Status launch_gemm_kernel(
    Device* device, const GemmProblem* problem, const Tensor* weights, const Choice* choice, CUstream stream
) noexcept nogil
