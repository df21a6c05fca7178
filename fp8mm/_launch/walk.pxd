from fp8mm._base.problem cimport DequantizeProblem
from fp8mm._base.tensor cimport Tensor
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status

# The two have the same shape and element size (1, 2 or 4 bytes), and any strides.
cdef Status launch_copy(Device* device, const Tensor* source, const Tensor* target, CUstream stream) noexcept nogil
# The offsets are int64 of that shape too, and count the bytes that are added to the address of each source element.
cdef Status launch_gather(
    Device* device, const Tensor* source, const Tensor* offsets, const Tensor* target, CUstream stream
) noexcept nogil
# `copy` is the float32 copy of `wide`, and is not empty.
cdef Status mark_lost_rows(Device* device, const Tensor* wide, const Tensor* copy, CUstream stream) noexcept nogil
cdef Status launch_dequantize(Device* device, const DequantizeProblem* problem, CUstream stream) noexcept nogil
