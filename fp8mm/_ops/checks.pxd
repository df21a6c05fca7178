from fp8mm._arrays.views cimport View
from fp8mm._base.tensor cimport DType
from fp8mm._ops.blocks cimport Block
from fp8mm._ops.request cimport Packing, Request

cdef int check_type(const Request* request, int role) except -1
cdef int settle_result(Request* request, object out_dtype, DType default_dtype) except -1
cdef int check_gemm(Request* request, object format, object out_dtype, DType default_dtype) except -1
cdef int check_addend(const Request* request, const View* addend) except -1
cdef int check_quantize(const View* x, object axis, const View* rms_weight) except -2
cdef int check_quantize_block(const View* x, Block block, int reduced, DType format, const View* rms_weight) except -1
cdef int check_dequantize(View* data, const View* scale, Packing* packing, object format) except -1
cdef int check_transferable(const View* x) except -1
