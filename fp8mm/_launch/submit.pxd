cimport fp8mm._cuda.abi as cu
from fp8mm._base.tensor cimport DType
from fp8mm._cuda.abi cimport CUfunction, CUstream
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status
from fp8mm._launch.cubins cimport Quantizer


cdef struct Geometry:
    unsigned grid_x, grid_y, block_x, block_y
    unsigned cluster, shared_bytes


cdef cu.CUlaunchConfig configure(Geometry geometry, cu.CUlaunchAttribute* attributes, CUstream stream) noexcept nogil
# A dependent kernel may start before the previous one in the stream has finished, and must wait for it itself.
cdef Status launch_kernel(
    Device* device, CUfunction function, Geometry geometry, void* params, CUstream stream, bint is_dependent=*
) noexcept nogil
cdef Status launch_quantizer(
    Device* device, Quantizer quantizer, DType input, DType format, Geometry geometry, void* params, CUstream stream
) noexcept nogil
cdef Status launch_idle(Device* device, int microseconds, CUstream stream) noexcept nogil
