"""Launches a loaded kernel."""

cimport fp8mm._cuda.abi as cu
from fp8mm._base.tensor cimport BFLOAT16
from fp8mm._cuda.devices cimport enter_context, leave_context
from fp8mm._cuda.loader cimport cuda, status_of
from fp8mm._launch.cubins cimport Kernels, load_kernels


cdef cu.CUlaunchConfig configure(Geometry geometry, cu.CUlaunchAttribute* attributes, CUstream stream) noexcept nogil:
    """`attributes` needs room for two."""
    attributes[0].id = cu.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attributes[0].value.clusterDim = cu.ClusterDimensions(geometry.cluster, 1, 1)
    return cu.CUlaunchConfig(
        geometry.grid_x, geometry.grid_y, 1, geometry.block_x, geometry.block_y, 1, geometry.shared_bytes, stream,
        attributes, geometry.cluster > 1
    )


cdef Status launch_kernel(
    Device* device, CUfunction function, Geometry geometry, void* params, CUstream stream, bint is_dependent=True
) noexcept nogil:
    cdef cu.CUlaunchAttribute[2] attributes
    cdef cu.CUlaunchConfig config = configure(geometry, attributes, stream)
    attributes[config.numAttrs].id = cu.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attributes[config.numAttrs].value.programmaticStreamSerializationAllowed = 1
    config.numAttrs += is_dependent
    cdef bint pushed
    cdef Status status = enter_context(device, &pushed)
    if not status.code:
        status = status_of(cuda.cuLaunchKernelEx(&config, function, &params, NULL), "cuLaunchKernelEx")
        leave_context(pushed)
    return status


cdef Status launch_quantizer(
    Device* device, Quantizer quantizer, DType input, DType format, Geometry geometry, void* params, CUstream stream
) noexcept nogil:
    cdef const Kernels* kernels
    cdef Status status = load_kernels(device, &kernels)
    if status.code:
        return status
    cdef CUfunction function = kernels.quantizers[<int>quantizer][<int>input - <int>BFLOAT16][<int>format]
    return launch_kernel(device, function, geometry, params, stream)


cdef Status launch_idle(Device* device, int microseconds, CUstream stream) noexcept nogil:
    cdef const Kernels* kernels
    cdef Status status = load_kernels(device, &kernels)
    if status.code:
        return status
    return launch_kernel(device, kernels.idle, Geometry(1, 1, 1, 1, 1, 0), &microseconds, stream, False)
