from fp8mm._arrays.views cimport View
from fp8mm._ops.blocks cimport Block
from fp8mm._ops.request cimport Request

cdef int check_fixed_scale(const View* scale, str fix) except -1
cdef int check_bias(const View* bias, const Request* request) except -1
cdef int check_one_meaning(const Request* request) except -1
cdef int check_scales(Request* request) except -1
cdef int check_scale_of(const View* data, const View* scale, Block block) except -1
cdef Block find_block(const View* data, const View* scale) except *
