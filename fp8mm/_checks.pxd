from fp8mm._fill cimport GemmViews
from fp8mm._problem cimport DType, Tensor
from fp8mm._views cimport View

cdef int check_gemm(GemmViews* views, object format) except -1
cdef DType choose_out_dtype(const GemmViews* views, object out_dtype, DType default) except <DType>-1
cdef int check_out(const GemmViews* views, const Tensor* expected) except -1
cdef int check_host_offsets(const GemmViews* views) except -1
cdef int check_quantize(const View* x, object axis) except -2
cdef int check_dequantize(View* data, const View* scale, object format) except -1
cdef int check_transferable(const View* x) except -1
