from fp8mm._cuda cimport CUstream
from fp8mm._device cimport Device
from fp8mm._driver cimport Status
from fp8mm._problem cimport DequantizeProblem, Tensor


# The two have the same shape and element size (1, 2 or 4 bytes), and any strides.
cdef Status launch_copy(Device* device, const Tensor* source, const Tensor* target, CUstream stream) noexcept nogil
cdef Status launch_dequantize(Device* device, const DequantizeProblem* problem, CUstream stream) noexcept nogil
