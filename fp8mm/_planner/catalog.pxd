from fp8mm._base.tensor cimport DType


cdef enum:
    MAX_VARIANTS = 128


cdef enum Schedule:
    COOPERATIVE
    PINGPONG
    SKINNY


cdef enum Scales:
    ROWWISE
    BLOCKWISE  # There are scales for each block of K, and SCALE_BLOCK columns share each of b's.
    COLUMNWISE  # This is the same, but each column may have its own.


# This is one compiled GEMM kernel. The sizes are the compiler's own.
cdef struct Variant:
    const char* name
    const char* mainloop  # Variants that differ only in their formats share this name, and run at the same speed.
    Schedule schedule
    Scales scales
    bint promotes
    bint overlaps
    bint has_fast_twin  # Another variant is the same, except that it does not promote.
    bint is_fused  # It quantizes a single row of floats itself.
    bint selects  # It keeps only each row's best results.
    DType a_format, b_format
    int tile_m, tile_n, mma_columns
    int blocks_per_sm  # Its registers allow at most this many.
    int threads, consumer_warps
    int header_bytes, stage_bytes, warp_sum_bytes, warp_result_bytes
    int warpgroup_columns, piece_columns, strip_columns


cdef Variant variants[MAX_VARIANTS]
cdef int variant_count
cdef const char* cubin_folder
