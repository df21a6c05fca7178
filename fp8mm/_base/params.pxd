# Cython's view of kernels/params.h, which documents the fields.

from fp8mm._base.operands cimport ROLE_COUNT
from fp8mm._base.problem cimport Activation, Addition, Grouping
from fp8mm._base.tensor cimport MAX_RANK, DType


cdef extern from "params.h":
    enum:
        BLOCK_K
        SWIZZLE_ROWS
        MAX_STAGES
        RECIPROCAL_BITS
        SLAB_ROWS
        SLAB_PITCH
        GATE_RUN
        SELECT_THREADS
        SLICE_SUM_THREADS
        SLICE_SUM_COLUMNS
        TILE_THREADS
        TILE_LINES
        TILE_LINE_BYTES
        QUANTIZE_THREADS
        QUANTIZE_VECTORS
        WALK_THREADS
        WALK_STEPS
        TRANSPOSE_TILE

    const unsigned long long EVICT_NORMAL
    const unsigned long long EVICT_FIRST

    ctypedef struct TensorMap:
        pass

    ctypedef struct OperandParams:
        const char* data
        long long group_stride, row_stride, column_stride
        float value
        DType dtype

    ctypedef enum Store:
        TMA_STORE
        SHIFTED_STORE
        PACKED_STORE
        MASKED_STORE

    ctypedef enum Finish:
        PLAIN_FINISH
        ACTIVATED_FINISH
        ADDED_FINISH
        ROLLED_FINISH

    ctypedef struct OperandMaps:
        TensorMap whole, edge

    ctypedef struct Choice:
        int variant, log_cluster_m, log_cluster_n, split_k, k_slices, blocks_per_sm
        int tile_rows, tile_columns, cluster_tiles_m, cluster_tiles_n, clusters, band
        int stages, warp_buffers, warp_buffer_bytes, input_bytes, spare_bytes
        bint has_settled_offsets, starts_alone
        unsigned long long b_policy, out_policy

    ctypedef struct Shortlist:
        unsigned long long* keys
        unsigned* counts
        int best, capacity, column_step

    ctypedef struct GemmParams:
        OperandMaps a_maps, b_maps
        TensorMap out_map, out_tail_map
        Choice choice
        Grouping grouping
        int m, k, groups, n, result_columns, k_blocks_per_plane, longer_planes, planes_per_group, log_block_columns
        unsigned cluster_tiles, quick_tiles, band_reciprocal
        int a_group_step, b_group_step
        unsigned given
        Activation activation
        bint gated, has_paired_residual
        Finish finish
        Store store
        float amax_limit
        OperandParams operands[ROLE_COUNT]
        Shortlist shortlist

    ctypedef struct SelectParams:
        Shortlist list
        const float* scores
        long long pitch
        int rows, columns
        float* values
        char* indices
        DType index_dtype

    ctypedef struct SliceSumParams:
        const float* sums
        int slices, m, n, pitch
        unsigned given
        Activation activation
        OperandParams operands[ROLE_COUNT]

    ctypedef enum QuantizeStep:
        SCALE_BY_ROW
        FIND_AMAX
        SCALE_BY_AMAX
        SCALE_BY_FACTOR

    ctypedef enum RowKind:
        THIN_ROWS
        KEPT_ROWS
        ANY_ROWS
        ROW_KINDS

    ctypedef struct QuantizeParams:
        const char* x
        char* data
        float* scale
        long long x_pitch, data_pitch, items, scale_row_step, scale_block_step
        OperandParams given, rms_weight
        Addition addition
        int columns, segment_columns, segments
        float amax_limit, rms_eps
        QuantizeStep step
        bint feeds_product

    ctypedef struct LineQuantizeParams:
        char* data
        float* scale
        unsigned* maxima
        long long pitch

    ctypedef struct TileQuantizeParams:
        const char* x
        char* data
        float* scale
        float* maxima
        long long x_pitch, x_matrix_stride, data_pitch, data_matrix_stride
        int lines, line_length, tiles_across, runs, tiles_per_run
        float amax_limit
        QuantizeStep step
        LineQuantizeParams by_lines

    ctypedef struct WalkOperand:
        char* data
        long long strides[MAX_RANK]
        unsigned blocked_axes

    ctypedef struct WalkParams:
        long long shape[MAX_RANK]
        long long tiles_across, tiles_down, tiles
        WalkOperand source, target, scale, offsets
        int rank
        DType source_dtype, target_dtype, scale_dtype
        float scale_value
