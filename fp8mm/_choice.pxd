# What the planner is given and what it decides.

from libc.stdint cimport int64_t

from fp8mm._catalog cimport variants
from fp8mm._params cimport BLOCK_K
from fp8mm._problem cimport Accumulation, DType


cdef enum:
    MAX_CLUSTER = 8  # the portable limit


cdef struct Hardware:
    int sm_count
    int shared_bytes_per_block
    double memory_bytes_per_us
    # By cluster size, at one block per SM. Choices rest on the typical count, which is the same for every chip of a
    # model, so that their results have the same bits. This chip's own count only sizes the grid.
    int typical_clusters_at_once[MAX_CLUSTER + 1]
    int clusters_at_once[MAX_CLUSTER + 1]


# All fields are ints, so that two shapes compare bytewise.
cdef struct GemmShape:
    int m  # of one matrix; with offsets, of all groups together
    int n, k, groups
    bint has_offsets
    DType a_format, b_format  # FLOAT32 for a asks for a fused variant, which takes any floating type
    Accumulation accumulation


cdef struct Choice:
    int variant
    int log_cluster_m, log_cluster_n, split_k
    int blocks_per_sm  # that its shared memory leaves room for
    # The rest follows from those and the shape; kernels/params.h says what each is.
    int tile_rows, cluster_tiles_m, cluster_tiles_n, clusters, band
    int stages, warp_buffers, warp_buffer_bytes, input_bytes
    int prefetch_blocks
    unsigned long long b_policy


cdef inline int64_t ceil_div(int64_t value, int64_t divisor) noexcept nogil:
    return (value + divisor - 1) // divisor


cdef inline int cluster_size(const Choice* choice) noexcept nogil:
    return choice.split_k << (choice.log_cluster_m + choice.log_cluster_n)


cdef inline int cluster_rows(const Choice* choice) noexcept nogil:
    return variants[choice.variant].tile_m << choice.log_cluster_m


cdef inline int most_k_blocks(const GemmShape* shape, const Choice* choice) noexcept nogil:
    """That any one block of a cluster sums."""
    return ceil_div(shape.k, BLOCK_K * choice.split_k)
