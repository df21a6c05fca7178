"""The functions that XLA calls. Those for CUDA take the GIL only to word a driver's failure."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from fp8mm._arrays.call cimport Call
from fp8mm._arrays.views cimport HOST
from fp8mm._base.operands cimport OFFSETS
from fp8mm._base.problem cimport GemmProblem, QuantizeProblem
from fp8mm._base.tensor cimport Tensor
from fp8mm._cuda.abi cimport CUstream
from fp8mm._cuda.devices cimport Device, open_device
from fp8mm._cuda.loader cimport Status, raise_for
from fp8mm._launch.moe cimport MoePlan, launch_moe, plan_moe
from fp8mm._launch.quantize cimport launch_quantize, quantize_scratch_bytes
from fp8mm._launch.staging cimport GemmPlan, launch_gemm, plan_gemm
from fp8mm._ops.backends cimport run_gemm, run_quantize
from fp8mm._ops.batches cimport fill_part, split_batches
from fp8mm._ops.group_checks cimport check_host_offsets
from fp8mm._ops.request cimport Request, is_given
from fp8mm.jax cimport _ffi as xla
from fp8mm.jax._decode cimport (
    Decoder, decode_gemm, decode_moe, decode_quantize, next_result, place_in, start_decoding
)
from fp8mm.jax._ffi cimport XlaCallFrame, XlaError


cdef extern from "<fenv.h>" nogil:
    ctypedef struct fenv_t:
        pass
    const fenv_t* FE_DFL_ENV
    int fegetenv(fenv_t*)
    int fesetenv(const fenv_t*)


cdef bint answer_metadata_query(const XlaCallFrame* frame) noexcept nogil:
    """XLA asks once, on registration, and refuses a version newer than its own or more than a year older."""
    if frame.extension_start == NULL or frame.extension_start.type != xla.XLA_METADATA_QUERY:
        return False
    cdef int minor = xla.XLA_OLDEST_MINOR_VERSION
    if frame.api != NULL:
        minor = min(frame.api.api_version.minor_version, <int>xla.XLA_NEWEST_MINOR_VERSION)
    cdef xla.XlaMetadata* metadata = frame.extension_start.metadata
    metadata.api_version = xla.XlaVersion(sizeof(xla.XlaVersion), NULL, xla.XLA_MAJOR_VERSION, minor)
    metadata.traits = xla.XLA_COMMAND_BUFFER_COMPATIBLE
    return True


cdef XlaError* new_error(const XlaCallFrame* frame, const char* message, int code) noexcept nogil:
    cdef xla.XlaErrorRequest request = xla.XlaErrorRequest(sizeof(xla.XlaErrorRequest), NULL, message, code)
    return frame.api.create_error(&request)


cdef XlaError* error_from_fault(const Decoder* decoder) noexcept nogil:
    return new_error(decoder.frame, decoder.fault, xla.XLA_INVALID_ARGUMENT)


cdef XlaError* error_from_exception(const XlaCallFrame* frame, object error) noexcept:
    cdef bytes message = f"fp8mm: {type(error).__name__}: {error}".encode(errors="replace")
    return new_error(frame, message, xla.XLA_INVALID_ARGUMENT if isinstance(error, ValueError) else xla.XLA_INTERNAL)


cdef XlaError* error_from_status(const XlaCallFrame* frame, Status status) noexcept with gil:
    try:
        raise_for(status)
    except BaseException as error:
        return error_from_exception(frame, error)
    return NULL


cdef inline XlaError* outcome(const XlaCallFrame* frame, Status status) noexcept nogil:
    return error_from_status(frame, status) if status.code else NULL


cdef XlaError* find_place(const XlaCallFrame* frame, Device** device, CUstream* stream) noexcept nogil:
    if frame.api.struct_size < sizeof(xla.XlaApi):
        return new_error(frame, "This JAX does not tell fp8mm which GPU a call runs on. Update JAX.", xla.XLA_INTERNAL)
    cdef xla.XlaStreamRequest which_stream = xla.XlaStreamRequest(sizeof(xla.XlaStreamRequest), NULL, frame.ctx, NULL)
    cdef xla.XlaOrdinalRequest which_gpu = xla.XlaOrdinalRequest(sizeof(xla.XlaOrdinalRequest), NULL, frame.ctx, 0)
    cdef XlaError* error = frame.api.get_stream(&which_stream)
    if error == NULL:
        error = frame.api.get_ordinal(&which_gpu)
    if error != NULL:
        return error
    stream[0] = <CUstream>which_stream.stream
    return outcome(frame, open_device(which_gpu.device_ordinal, device))


cdef XlaError* gemm_on_cuda(const XlaCallFrame* frame) noexcept nogil:
    if answer_metadata_query(frame):
        return NULL
    cdef Decoder decoder = start_decoding(frame, False)
    cdef Request request
    cdef GemmProblem problem
    cdef GemmPlan plan
    cdef Device* device = NULL
    cdef CUstream stream = NULL
    if not decode_gemm(&decoder, &request):
        return error_from_fault(&decoder)
    cdef XlaError* error = find_place(frame, &device, &stream)
    if error != NULL:
        return error
    cdef Tensor scratch = next_result(&decoder)
    cdef Status status
    cdef int64_t part
    for part in range(split_batches(&request)):
        fill_part(&problem, &request, part)
        status = plan_gemm(device, &problem, &plan, stream)
        if not status.code:
            status = launch_gemm(device, &problem, &plan, place_in(&scratch, plan.scratch_bytes), stream)
        if status.code:
            return error_from_status(frame, status)
    return NULL


cdef XlaError* moe_on_cuda(const XlaCallFrame* frame) noexcept nogil:
    if answer_metadata_query(frame):
        return NULL
    cdef Decoder decoder = start_decoding(frame, False)
    cdef GemmProblem problem
    cdef MoePlan plan
    cdef Device* device = NULL
    cdef CUstream stream = NULL
    if not decode_moe(&decoder, &problem):
        return error_from_fault(&decoder)
    cdef XlaError* error = find_place(frame, &device, &stream)
    if error != NULL:
        return error
    cdef Tensor scratch = next_result(&decoder)
    cdef Status status = plan_moe(device, &problem, &plan, stream)
    if not status.code:
        status = launch_moe(device, &problem, &plan, place_in(&scratch, plan.scratch_bytes), stream)
    return outcome(frame, status)


cdef XlaError* quantize_on_cuda(const XlaCallFrame* frame) noexcept nogil:
    if answer_metadata_query(frame):
        return NULL
    cdef Decoder decoder = start_decoding(frame, False)
    cdef QuantizeProblem problem
    cdef Device* device = NULL
    cdef CUstream stream = NULL
    if not decode_quantize(&decoder, &problem):
        return error_from_fault(&decoder)
    cdef XlaError* error = find_place(frame, &device, &stream)
    if error != NULL:
        return error
    cdef Tensor reserved = next_result(&decoder)
    cdef void* scratch = place_in(&reserved, quantize_scratch_bytes(&problem))
    return outcome(frame, launch_quantize(device, &problem, scratch, stream))


cdef Call call_on_cpu():
    cdef Call call = Call.__new__(Call)
    call.home = HOST
    return call


cdef fenv_t keep_subnormals() noexcept:
    """XLA's CPU threads flush them to zero, which would change the bits. Returns the setting to restore."""
    cdef fenv_t previous
    fegetenv(&previous)
    fesetenv(FE_DFL_ENV)
    return previous


cdef XlaError* gemm_on_cpu(const XlaCallFrame* frame) noexcept with gil:
    if answer_metadata_query(frame):
        return NULL
    cdef Decoder decoder = start_decoding(frame, True)
    cdef Request request
    cdef GemmProblem problem
    if not decode_gemm(&decoder, &request):
        return error_from_fault(&decoder)
    cdef fenv_t xla_setting = keep_subnormals()
    cdef int64_t part
    try:
        if is_given(&request, OFFSETS):
            check_host_offsets(&request)
        for part in range(split_batches(&request)):
            fill_part(&problem, &request, part)
            run_gemm(call_on_cpu(), &problem, problem.given)
    except BaseException as error:
        return error_from_exception(frame, error)
    finally:
        fesetenv(&xla_setting)
    return NULL


cdef XlaError* moe_on_cpu(const XlaCallFrame* frame) noexcept with gil:
    if answer_metadata_query(frame):
        return NULL
    cdef Decoder decoder = start_decoding(frame, True)
    cdef GemmProblem problem
    if not decode_moe(&decoder, &problem):
        return error_from_fault(&decoder)
    cdef fenv_t xla_setting = keep_subnormals()
    try:
        run_gemm(call_on_cpu(), &problem, problem.given)
    except BaseException as error:
        return error_from_exception(frame, error)
    finally:
        fesetenv(&xla_setting)
    return NULL


cdef XlaError* quantize_on_cpu(const XlaCallFrame* frame) noexcept with gil:
    if answer_metadata_query(frame):
        return NULL
    cdef Decoder decoder = start_decoding(frame, True)
    cdef QuantizeProblem problem
    if not decode_quantize(&decoder, &problem):
        return error_from_fault(&decoder)
    cdef fenv_t xla_setting = keep_subnormals()
    try:
        run_quantize(call_on_cpu(), &problem, True)
    except BaseException as error:
        return error_from_exception(frame, error)
    finally:
        fesetenv(&xla_setting)
    return NULL


GEMM_TARGET = "fp8mm_gemm_v1"
MOE_TARGET = "fp8mm_moe_v1"
QUANTIZE_TARGET = "fp8mm_quantize_v1"
HANDLERS = {
    (GEMM_TARGET, "CUDA"): PyCapsule_New(<void*>gemm_on_cuda, NULL, NULL),
    (GEMM_TARGET, "cpu"): PyCapsule_New(<void*>gemm_on_cpu, NULL, NULL),
    (MOE_TARGET, "CUDA"): PyCapsule_New(<void*>moe_on_cuda, NULL, NULL),
    (MOE_TARGET, "cpu"): PyCapsule_New(<void*>moe_on_cpu, NULL, NULL),
    (QUANTIZE_TARGET, "CUDA"): PyCapsule_New(<void*>quantize_on_cuda, NULL, NULL),
    (QUANTIZE_TARGET, "cpu"): PyCapsule_New(<void*>quantize_on_cpu, NULL, NULL),
}
