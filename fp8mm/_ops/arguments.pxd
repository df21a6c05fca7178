from fp8mm._arrays.call cimport Call
from fp8mm._arrays.views cimport ARRAY, HOST, View
from fp8mm._ops.request cimport Entry, Packing, Request


cdef inline bint is_host_array(const View* view) noexcept:
    return view.form == ARRAY and view.ordinal == HOST


cdef tuple unpack(Packing* packing, const char* name, object operand, const char* scale_name, object scale)
cdef tuple unpack_operands(Request* request, tuple operands)
cdef int check_number(const char* name, object number) except -1
cdef Call read_first(View* view, const char* name, object argument, object device, object stream)
# Given the view of the first argument, it notices float64 that is that array's transpose.
cdef int read_next(Call call, View* view, const char* name, object argument, int traits, const View* first=*) except -1
cdef Call read_operands(
    Request* request, Entry entry, a, b, scale_a, scale_b, bias, offsets, residual, out_scale, rms_weight, out, device,
    stream
)
cdef list unpack_moe(Request* request, x, gate_up, down, expert_ids, expert_weights, residual, out)
cdef Call read_moe(Request* request, list unpacked, object device, object stream)
