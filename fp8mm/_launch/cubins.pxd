from fp8mm._base.params cimport ROW_KINDS
from fp8mm._cuda.abi cimport CUfunction
from fp8mm._cuda.devices cimport Device
from fp8mm._cuda.loader cimport Status
from fp8mm._planner.catalog cimport MAX_VARIANTS


cdef enum Quantizer:
    QUANTIZE_ROWS
    QUANTIZE_BLOCKS
    NORMALIZE_ROWS
    NORMALIZE_BLOCKS
    ROW_QUANTIZERS  # The four above are for THIN_ROWS. Those for each further RowKind come this many places on.
    QUANTIZE_COLUMNS = ROW_KINDS * ROW_QUANTIZERS
    QUANTIZE_BOTH_WAYS
    QUANTIZE_SQUARES
    QUANTIZER_COUNT


# These are the kernels that one context has loaded.
cdef struct Kernels:
    CUfunction gemm[MAX_VARIANTS]
    CUfunction quantizers[QUANTIZER_COUNT][3][2]  # The other indices are the input type from BFLOAT16, and the format.
    CUfunction dequantize, dequantize_runs, sum_slices, repack_rows, repack_columns, repack_elements, idle
    CUfunction cut_groups, copy_groups
    CUfunction find_group_maxima[3]  # The index is the input type from BFLOAT16.
    CUfunction quantize_groups[3]
    CUfunction select_best, select_single
    CUfunction mark_lost_rows, moe_count
    CUfunction moe_scatter[2][3]  # The indices are whether it quantizes by blocks, and the input type from BFLOAT16.
    CUfunction moe_combine[3]


# The first call in a context loads every kernel, since a later load might synchronize.
cdef Status load_kernels(Device* device, const Kernels** kernels) noexcept nogil
