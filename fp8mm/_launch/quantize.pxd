from libc.stdint cimport int64_t

from fp8mm._base.problem cimport QuantizeProblem
from fp8mm._base.tensor cimport Tensor
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status

cdef size_t quantize_scratch_bytes(const QuantizeProblem* problem, bint is_static=*) noexcept nogil
# With NULL for scratch, it is taken from the device's pool.
cdef Status launch_quantize(
    Device* device, const QuantizeProblem* problem, void* scratch, CUstream stream
) noexcept nogil
# Quantizes with `static_scale` unless that is NULL, and then writes no scale. The scratch must be there.
# Unless `scale_pitch` is 0, the scale of row m's 1x128 block j goes to `j * scale_pitch + m`.
cdef Status quantize_with_scratch(
    Device* device, const QuantizeProblem* problem, const Tensor* static_scale, int64_t scale_pitch,
    bint feeds_product, char* scratch, CUstream stream
) noexcept nogil
