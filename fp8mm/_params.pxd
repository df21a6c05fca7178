# kernels/params.h, which documents the fields.

from fp8mm._problem cimport MAX_RANK, Activation, DType


cdef extern from "params.h":
    enum:
        BLOCK_K
        SWIZZLE_ROWS
        MAX_STAGES
        RECIPROCAL_BITS
        SLAB_ROWS
        SLAB_COLUMNS
        SLAB_BYTES
        QUANTIZE_THREADS
        QUANTIZE_VECTORS
        WALK_THREADS
        WALK_STEPS
        TRANSPOSE_TILE

    const unsigned long long EVICT_NORMAL
    const unsigned long long EVICT_FIRST

    ctypedef struct TensorMap:
        pass

    ctypedef struct FactorParams:
        const char* data
        long long stride, group_stride
        float value
        DType dtype

    ctypedef enum Store:
        TMA_STORE
        SHIFTED_STORE
        PACKED_STORE
        MASKED_STORE

    ctypedef struct InputParams:
        const char* x
        int k, is_static
        float amax_limit
        DType dtype

    ctypedef struct OperandMaps:
        TensorMap whole, edge

    ctypedef struct GemmParams:
        InputParams input
        OperandMaps a_maps, b_maps
        TensorMap out_map, out_tail_map
        int m, n, groups, tile_rows, k_blocks_per_plane, longer_planes
        int cluster_tiles_m, cluster_tiles_n, band, clusters
        unsigned cluster_tiles, quick_tiles, band_reciprocal
        int log_cluster_m, log_cluster_n, split_k
        int stages, warp_buffers, warp_buffer_bytes
        int prefetch_blocks
        const int* offsets
        long long offsets_stride
        int a_group_step, b_group_step
        unsigned long long b_policy
        FactorParams scale_a, scale_b, bias
        char* out
        long long out_group_stride, out_row_stride, out_column_stride
        DType out_dtype
        Activation activation
        int has_bias
        Store store

    ctypedef enum QuantizeStep:
        SCALE_BY_ROW
        FIND_AMAX
        SCALE_BY_AMAX
        SCALE_BY_FACTOR

    ctypedef struct QuantizeParams:
        const char* x
        char* data
        float* scale
        long long x_pitch, data_pitch, items
        FactorParams given
        int columns, segment_columns, segments
        float amax_limit
        QuantizeStep step

    ctypedef struct WalkOperand:
        char* data
        long long strides[MAX_RANK]

    ctypedef struct WalkParams:
        long long shape[MAX_RANK]
        long long tiles_across, tiles_down, tiles
        WalkOperand source, target, scale
        int rank
        DType source_dtype, target_dtype, scale_dtype
        float scale_value
