"""Checks of the arguments that are not arrays."""

from libc.math cimport INFINITY

from fp8mm._dlpack cimport DL_LEGACY_STREAM
from fp8mm._problem cimport BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32
from fp8mm._views cimport HOST, dtype_code

import sys

# In the order of the enumerations.
cdef tuple ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
cdef tuple ACCUMULATIONS = ("accurate", "fast", "invariant")
cdef tuple FORMATS = ("e4m3", "e5m2")


cdef bint is_number(object value) except -1:
    """Whether this is a real Python or NumPy scalar, which is passed by value."""
    if isinstance(value, (float, int)):
        return not isinstance(value, bool)
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.generic):
        return False
    return value.dtype.kind in "fiu" or dtype_code(value.dtype) == BFLOAT16


cdef int choose(str name, object value, tuple choices) except -1:
    cdef int index
    if value is choices[0]:  # the default, in most calls
        return 0
    if value is None or isinstance(value, str):
        for index in range(len(choices)):
            if value == choices[index]:
                return index
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}.")


cdef Activation parse_activation(object activation) except <Activation>-1:
    return <Activation>choose("activation", activation, ACTIVATIONS)


cdef Accumulation parse_accumulation(object accumulation) except <Accumulation>-1:
    return <Accumulation>choose("accumulation", accumulation, ACCUMULATIONS)


cdef object activation_name(Activation activation):
    return ACTIVATIONS[<int>activation]


cdef object accumulation_name(Accumulation accumulation):
    return ACCUMULATIONS[<int>accumulation]


cdef DType parse_format(object format) except <DType>-1:
    return E5M2 if choose("format", format, FORMATS) else E4M3


cdef DType parse_out_dtype(object out_dtype) except <DType>-1:
    cdef DType dtype = dtype_code(out_dtype)
    if dtype not in (BFLOAT16, FLOAT16, FLOAT32):
        raise TypeError(
            f"out_dtype is {out_dtype!r}; it must be 'bfloat16', 'float16' or 'float32', or a framework's dtype for "
            "one of them."
        )
    return dtype


cdef float parse_amax_limit(object amax_limit) except -1:
    if amax_limit is None:
        return INFINITY
    if not is_number(amax_limit):
        raise TypeError(
            f"amax_limit is a {type(amax_limit).__name__}; it must be a positive number. For a one-element array, pass "
            "amax_limit.item()."
        )
    if not amax_limit > 0:
        raise ValueError(f"amax_limit is {amax_limit!r}; it must be positive. Pass None for no limit.")
    return float(amax_limit)


cdef float parse_input_limit(object amax_limit, object input_scale) except -1:
    if input_scale is not None and amax_limit is not None:
        raise ValueError(
            f"amax_limit is {amax_limit!r}, but it caps a measured scale and input_scale is a fixed one. Pass only one."
        )
    return parse_amax_limit(amax_limit)


def check_linear_options(amax_limit, accumulation) -> None:
    """For a layer, which takes its options long before its first call."""
    parse_amax_limit(amax_limit)
    parse_accumulation(accumulation)


cdef int parse_device(object device) except? -1:
    if device is None:
        return ANY_DEVICE
    text = str(device)  # also reads a torch.device
    if text == "cpu":
        return HOST
    if text == "cuda":
        return ANY_GPU
    kind, _, ordinal = text.partition(":")
    if kind == "cuda" and ordinal.isdecimal() and len(ordinal) < 10:
        return int(ordinal)
    error = ValueError if isinstance(device, str) else TypeError
    raise error(f"device is {device!r}; it must be 'cpu', 'cuda' or a numbered GPU such as 'cuda:1'.")


cdef object stream_handle(object stream):
    if type(stream) is int:
        return stream
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return stream.cuda_stream
    if hasattr(stream, "native_handle"):  # torch.Stream
        return stream.native_handle
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return (protocol() if callable(protocol) else protocol)[1]
    if type(stream).__module__.startswith("cupy.cuda.stream"):
        return getattr(stream, "ptr", None)
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):  # cuda-python
        return int(stream)
    return stream.__index__() if is_number(stream) and hasattr(stream, "__index__") else None


cdef uintptr_t parse_stream(object stream) except? 1:
    """Returns the handle, with 0 for both spellings of the legacy default stream."""
    handle = stream_handle(stream)
    if handle is None:
        raise TypeError(f"stream is a {type(stream).__name__}; it must be an integer handle or a framework's stream.")
    # 1 and 2 name the default streams. Any other handle is an address, and the first page is never mapped.
    if not (0 <= handle <= 2 or 4096 <= handle <= sys.maxsize):
        raise ValueError(f"stream is {handle}, which is no CUDA stream's handle. Pass None for the default stream.")
    return 0 if handle == DL_LEGACY_STREAM else handle
