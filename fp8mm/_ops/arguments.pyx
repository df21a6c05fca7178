# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Reads a call's arguments into views."""

from cpython.list cimport PyList_GetItem
from cpython.object cimport PyObject
from libc.float cimport DBL_MAX

from fp8mm._arrays.call cimport ANY_DEVICE, ANY_GPU, begin_call
from fp8mm._arrays.device_array cimport DeviceArray
from fp8mm._arrays.streams cimport is_capturing
from fp8mm._arrays.views cimport NUMBER, clear_view, place_name
from fp8mm._base.operands cimport (
    DOWN, EXPERT_IDS, EXPERT_WEIGHTS, MAY_CROSS, OPERAND_COUNT, OPTIONAL, OUT, REQUIRED, RESIDUAL, ROLE_COUNT, SCALE_B,
    SCALE_DOWN, WRITTEN, A, B, scale_role
)
from fp8mm._base.tensor cimport FLOAT64
from fp8mm._ops.float64 cimport narrow
from fp8mm._ops.options cimport parse_block, parse_format
from fp8mm._ops.request cimport LINEAR, MOE, name_of, role_count, traits_of

from fp8mm._ops import quantized


cdef object Quantized = quantized.Quantized


cdef tuple unpack(Packing* packing, const char* name, object operand, const char* scale_name, object scale):
    """Returns an operand's data and scale, whether or not they came as a Quantized."""
    packing.is_known = type(operand) is Quantized
    if isinstance(operand, tuple):
        raise TypeError(
            f"{name} is a {type(operand).__name__}; it must be an array or a Quantized. If it holds data and a scale, "
            f"pass fp8mm.Quantized(*{name})."
        )
    if not packing.is_known:
        return operand, scale
    if scale is not None:
        raise TypeError(
            f"{scale_name} is given, but {name} is a Quantized, which has its own scale. Leave {scale_name} out, and "
            "pass the later arguments by name."
        )
    packing.format, packing.block = parse_format(operand._format), parse_block(operand._block)
    return operand._data, operand._scale


cdef inline tuple unpack_role(Request* request, int role, object operand, object scale):
    cdef Entry entry = request.entry
    return unpack(&request.packings[role], name_of(entry, role), operand, name_of(entry, scale_role(role)), scale)


cdef tuple unpack_operands(Request* request, tuple operands):
    """`operands` has an argument for each role, in order. The scale of a Quantized moves to its own role."""
    cdef list unpacked = list(operands)
    cdef int role, scale
    for role in range(B + 1):
        scale = scale_role(role)
        unpacked[role], unpacked[scale] = unpack_role(request, role, operands[role], operands[scale])
    return tuple(unpacked)


cdef int check_number(const char* name, object number) except -1:
    if isinstance(number, int) and abs(number) > DBL_MAX:
        raise ValueError(f"{name} is an integer too large for a float; it must be within float32's range of 3.4e38.")
    if number != 0 and <float>float(number) == 0:
        raise ValueError(f"{name} is {number}, which is zero in float32. Scale the data so that it is above 1e-38.")
    return 0


cdef Call read_first(View* view, const char* name, object argument, object device, object stream):
    cdef Call call = begin_call(view, name, argument, device, stream)
    if view.tensor.dtype == FLOAT64:
        narrow(call, view, argument, REQUIRED, NULL)
    return call


cdef int run_beside(Call call, const View* view) except -1:
    """Sends a call on host arrays to the GPU that holds one of its operands."""
    if call.requested not in (ANY_DEVICE, ANY_GPU, view.ordinal):
        raise ValueError(
            f"{view.name} is on {place_name(view.ordinal)}, but device, or another array, has this call run on "
            f"{place_name(call.requested)}. Leave device out, and keep all GPU arrays on one device."
        )
    call.requested = view.ordinal
    return 0


cdef int check_copyable(Call call, const View* view) except -1:
    call.choose_device()
    if is_capturing(call.device, call.stream):
        raise ValueError(
            f"stream is being captured, but {view.name} is on the host, and a graph cannot hold the copy. Move "
            f"{view.name} to the GPU before the capture."
        )
    return 0


cdef int read_next(
    Call call, View* view, const char* name, object argument, int traits, const View* first=NULL
) except -1:
    """A host array may meet DeviceArrays. It may not meet a framework's GPU arrays, where that is usually a slip."""
    if isinstance(argument, int):
        check_number(name, argument)
    if type(call.first) is DeviceArray or (call.home == HOST and type(argument) is DeviceArray):
        traits |= MAY_CROSS
    call.read(view, name, argument, traits)
    if view.form == NUMBER and view.tensor.value == 0:
        check_number(name, argument)
    if call.home == HOST and view.ordinal != HOST:
        return run_beside(call, view)
    if call.home != HOST and is_host_array(view):
        return check_copyable(call, view)
    return narrow(call, view, argument, traits, first) if view.tensor.dtype == FLOAT64 else 0


cdef inline Call read_roles(Request* request, PyObject** arguments, object device, object stream):
    cdef Entry entry = request.entry
    cdef Call call = read_first(&request.views[A], name_of(entry, A), <object>arguments[A], device, stream)
    cdef int role, traits
    for role in range(B, role_count(entry)):
        traits = traits_of(entry, role)
        if arguments[role] == <PyObject*>None and traits & OPTIONAL:
            clear_view(&request.views[role], name_of(entry, role), traits & WRITTEN)
        else:
            read_next(call, &request.views[role], name_of(entry, role), <object>arguments[role], traits, request.views)
    return call


cdef Call read_operands(
    Request* request, Entry entry, a, b, scale_a, scale_b, bias, offsets, residual, out_scale, rms_weight, out, device,
    stream
):
    """The arguments are in the order of their roles. They are borrowed, since a tuple of them is slow to build."""
    cdef int role
    request.entry, request.b_is_transposed = entry, entry == LINEAR
    request.packings[A].is_known = request.packings[B].is_known = False
    cdef (PyObject*)[ROLE_COUNT] arguments = [
        <PyObject*>a, <PyObject*>b, <PyObject*>scale_a, <PyObject*>scale_b, <PyObject*>bias, <PyObject*>offsets,
        <PyObject*>residual, <PyObject*>out_scale, <PyObject*>rms_weight, <PyObject*>out, <PyObject*>None
    ]
    for role in range(B + 1):
        if type(<object>arguments[role]) is Quantized or isinstance(<object>arguments[role], tuple):
            data, scale = unpack_role(request, role, <object>arguments[role], <object>arguments[scale_role(role)])
            # The Quantized, which the caller holds, keeps these two alive.
            arguments[role], arguments[scale_role(role)] = <PyObject*>data, <PyObject*>scale
    return read_roles(request, arguments, device, stream)


cdef tuple unpack_weight(Packing* packing, int role, object weight):
    cdef const char* name = name_of(MOE, role)
    if type(weight) is Quantized:
        return unpack(packing, name, weight, name, None)
    if not isinstance(weight, (tuple, list)) or len(weight) != 2:
        raise TypeError(
            f"{name} is {'None' if weight is None else 'a ' + type(weight).__name__}; it must be a Quantized, or a "
            "pair of FP8 data and its scale. Pass floats through fp8mm.quantize, once."
        )
    packing.is_known = False
    return tuple(weight)


cdef list unpack_moe(Request* request, x, gate_up, down, expert_ids, expert_weights, residual, out):
    """Returns an argument for each role, in order."""
    if type(x) is Quantized:
        raise TypeError("x is a Quantized; it must be floats, which are quantized on the way. Pass x.dequantize().")
    request.entry, request.b_is_transposed, request.packings[A].is_known = MOE, True, False
    cdef list arguments = [None] * <int>OPERAND_COUNT
    arguments[A], arguments[RESIDUAL], arguments[OUT] = x, residual, out
    arguments[B], arguments[SCALE_B] = unpack_weight(&request.packings[B], B, gate_up)
    arguments[DOWN], arguments[SCALE_DOWN] = unpack_weight(&request.down_packing, DOWN, down)
    arguments[EXPERT_IDS], arguments[EXPERT_WEIGHTS] = expert_ids, expert_weights
    return arguments


cdef Call read_moe(Request* request, list unpacked, object device, object stream):
    cdef (PyObject*)[OPERAND_COUNT] arguments
    cdef int role
    for role in range(OPERAND_COUNT):
        arguments[role] = PyList_GetItem(unpacked, role)
    return read_roles(request, arguments, device, stream)
