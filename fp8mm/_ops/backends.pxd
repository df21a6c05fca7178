from fp8mm._arrays.call cimport Call
from fp8mm._base.problem cimport DequantizeProblem, GemmProblem, QuantizeProblem

# Each may change its problem to describe copies of the arrays. `on_host` has a bit for each role whose array is on the
# host. In the last three, the first argument and the results are at the call's home.
cdef int run_gemm(Call call, GemmProblem* problem, unsigned on_host) except -1
cdef object explain_gemm(Call call, GemmProblem* problem, unsigned on_host)
cdef int run_quantize(Call call, QuantizeProblem* problem, bint rms_weight_is_on_host) except -1
cdef int run_quantize_both_ways(Call call, QuantizeProblem* by_rows, QuantizeProblem* by_columns) except -1
cdef int run_dequantize(Call call, DequantizeProblem* problem, bint scale_is_on_host) except -1
