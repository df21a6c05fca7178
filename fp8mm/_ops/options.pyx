"""Checks of the arguments that are not arrays."""

from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport INFINITY

from fp8mm._arrays.views cimport dtype_code, is_number
from fp8mm._base.operands cimport RMS_WEIGHT, SCALE_A, A
from fp8mm._base.problem cimport ACCURATE, FAST, MAX_BEST, SCALE_BLOCK, Accumulation, Activation
from fp8mm._base.tensor cimport BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, OTHER_DTYPE, is_fp8
from fp8mm._ops.request cimport is_given

import operator

# These are in the order of the C enumerations.
cdef tuple ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
cdef tuple ACCUMULATIONS = ("accurate", "fast", "invariant")
cdef tuple FORMATS = ("e4m3", "e5m2")

cdef tuple BLOCKS = ((1, SCALE_BLOCK), (SCALE_BLOCK, 1), (SCALE_BLOCK, SCALE_BLOCK))

DEFAULT_RMS_EPS = 1e-6


cdef int choose(str name, object value, tuple choices) except -1:
    cdef int index
    if value is choices[0]:  # Most calls pass the default.
        return 0
    if value is None or isinstance(value, str):
        for index in range(len(choices)):
            if value == choices[index]:
                return index
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}.")


cdef DType parse_format(object format) except <DType>-1:
    return E5M2 if choose("format", format, FORMATS) else E4M3


cdef str format_name(DType dtype):
    return FORMATS[dtype == E5M2]


cdef Block parse_block(object block) except *:
    if block is None:
        return Block(0, 0)
    if not isinstance(block, (tuple, list)):
        raise TypeError(f"block is {block!r}; it must be a pair such as (1, 128) or (128, 128), or None.")
    if tuple(block) not in BLOCKS:
        raise ValueError(
            f"block is {block!r}; it must be (1, 128) or (128, 128), or (128, 1) for a transpose. Data in blocks of "
            "another size must be multiplied by its scales, and quantized again."
        )
    return Block(int(block[0]), int(block[1]))


cdef tuple spell_block(Block block):
    return (block.rows, block.columns) if block.rows else None


cdef DType parse_out_dtype(object out_dtype, bint may_be_fp8) except <DType>-1:
    cdef DType dtype = dtype_code(out_dtype)
    if may_be_fp8 and dtype == OTHER_DTYPE and isinstance(out_dtype, str) and out_dtype in FORMATS:
        return parse_format(out_dtype)
    if dtype not in (BFLOAT16, FLOAT16, FLOAT32) and not (may_be_fp8 and is_fp8(dtype)):
        narrow = "'e4m3', 'e5m2', " if may_be_fp8 else ""
        raise TypeError(
            f"out_dtype is {out_dtype!r}; it must be {narrow}'bfloat16', 'float16' or 'float32', or a framework's "
            "dtype for one of them."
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
    if isinstance(amax_limit, int) and amax_limit > DBL_MAX:
        raise ValueError("amax_limit is too large for a float. Pass None for no limit.")
    return float(amax_limit)


cdef float parse_rms_eps(object rms_eps, bint has_rms_weight) except -1:
    if type(rms_eps) is float and <double>rms_eps == DEFAULT_RMS_EPS:  # Most calls pass the default.
        return DEFAULT_RMS_EPS
    if not is_number(rms_eps):
        raise TypeError(f"rms_eps is a {type(rms_eps).__name__}; it must be a number.")
    if not 0 <= rms_eps <= FLT_MAX:
        raise ValueError(f"rms_eps is {rms_eps!r}; it must be finite, and not negative.")
    if not has_rms_weight and rms_eps != DEFAULT_RMS_EPS:
        raise ValueError(f"rms_eps is {rms_eps!r}, but nothing is normalized without rms_weight. Pass that too.")
    return float(rms_eps)


cdef int parse_options(GemmOptions* options, activation, gated, accumulation) except -1:
    """Leaves the other options at their defaults."""
    if gated is not False and gated is not True:
        raise TypeError(f"gated is {gated!r}; it must be True or False.")
    options.activation = <Activation>choose("activation", activation, ACTIVATIONS)
    options.gated = gated is True
    options.accumulation = <Accumulation>choose("accumulation", accumulation, ACCUMULATIONS)
    options.amax_limit, options.rms_eps, options.best = INFINITY, DEFAULT_RMS_EPS, 0
    return 0


cdef int parse_best(GemmOptions* options, k, accumulation) except -1:
    """Fills in all the options of matmul_topk, which has no kernels that leave their sums unpromoted."""
    parse_options(options, None, False, accumulation)
    if options.accumulation == FAST:
        options.accumulation = ACCURATE
    if isinstance(k, bool) or not hasattr(k, "__index__") or getattr(k, "ndim", 0):
        raise TypeError(f"k is a {type(k).__name__}; it must be an integer. It comes after b, and before the scales.")
    k = operator.index(k)
    if not 1 <= k <= MAX_BEST:
        fix = " For more, sort the result of fp8mm.matmul." if k > 0 else ""
        raise ValueError(f"k is {k}; it must be from 1 to {<int>MAX_BEST}.{fix}")
    options.best = k
    return 0


cdef int parse_input_options(Request* request, amax_limit, rms_eps) except -1:
    """Adds the options with which linear quantizes its input."""
    if request.packings[A].is_known and (amax_limit is not None or is_given(request, RMS_WEIGHT)):
        name = "rms_weight" if amax_limit is None else "amax_limit"
        raise ValueError(f"{name} is given, but x is quantized already. Pass it to fp8mm.quantize instead.")
    if amax_limit is not None and is_given(request, SCALE_A):
        raise ValueError(
            f"amax_limit is {amax_limit!r}, but it caps a measured scale and input_scale is a fixed one. Pass only one."
        )
    request.options.amax_limit = parse_amax_limit(amax_limit)
    request.options.rms_eps = parse_rms_eps(rms_eps, is_given(request, RMS_WEIGHT))
    return 0


cdef dict spell_options(const GemmOptions* options):
    """Returns the options as a caller would give them."""
    cdef dict spelled = options[0]
    spelled["activation"] = ACTIVATIONS[<int>options.activation]
    spelled["accumulation"] = ACCUMULATIONS[<int>options.accumulation]
    return spelled


def check_linear_options(amax_limit, accumulation) -> None:
    """Checks the options of a layer, which takes them long before its first call."""
    cdef GemmOptions options
    parse_options(&options, None, False, accumulation)
    parse_amax_limit(amax_limit)
