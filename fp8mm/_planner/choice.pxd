# What the planner is given. What it decides is a Choice, which kernels/params.h defines.

from fp8mm._base.params cimport BLOCK_K, Choice, Finish
from fp8mm._base.problem cimport ALONG_M, INVARIANT, Accumulation, Grouping, is_ragged
from fp8mm._base.tensor cimport DType, ceil_div
from fp8mm._planner.catalog cimport Scales, variants


cdef enum:
    MAX_CLUSTER = 8  # This is the portable limit.
    CACHED_BYTES = 24_000_000  # An array that is larger than this does not stay in L2.
    STREAMING_ROWS = 64  # Tiles of up to this many rows wait for memory, and not for the tensor cores.
    LEAST_SLICED_K = 16384
    LEAST_SLICED_ASPECT = 8  # K is sliced only if it is this many times M and N.
    LEAST_SLICE_BLOCKS = 4
    MOST_SLICED_SUMS = 1 << 23


cdef struct Hardware:
    int key  # This names it in the cache of choices. That of a whole GPU is its ordinal.
    int sm_count
    int shared_bytes_per_block
    double memory_bytes_per_us
    # These go by cluster size, at one block per SM. Choices rest on the typical count, which all chips of a model
    # share, so that their results have the same bits. This chip's own count only sizes the grid.
    int typical_clusters_at_once[MAX_CLUSTER + 1]
    int clusters_at_once[MAX_CLUSTER + 1]


# All fields are ints, so that two shapes compare bytewise.
cdef struct GemmShape:
    int m  # These are the rows of one matrix, or those of all groups along M together.
    int n, k  # Where groups cut one of these, it is the mean over the groups.
    int groups
    Grouping grouping  # A dense product counts as a batch of one.
    DType a_format, b_format
    bint is_fused  # The GEMM kernel is to quantize a itself.
    Accumulation accumulation
    Scales scales
    Finish finish
    bint selects  # Only each row's best results are kept.
    bint gated
    int result_bytes  # This is the size of one element.


cdef inline bint has_ragged_rows(const GemmShape* shape) noexcept nogil:
    """The cost model takes groups along the other axes for a batch."""
    return shape.grouping == ALONG_M


cdef inline int cluster_size(const Choice* choice) noexcept nogil:
    return choice.split_k << (choice.log_cluster_m + choice.log_cluster_n)


cdef inline int cluster_rows(const Choice* choice) noexcept nogil:
    return variants[choice.variant].tile_m << choice.log_cluster_m


cdef inline int most_k_blocks(const GemmShape* shape, const Choice* choice) noexcept nogil:
    """Returns the most blocks of K that one thread block of a cluster sums."""
    return ceil_div(shape.k, BLOCK_K * choice.split_k * choice.k_slices)


cdef inline int most_slices(const GemmShape* shape) noexcept nogil:
    """Slices of K need scratch memory and a second kernel, so they are kept for few results with a long K."""
    if (
        shape.k < LEAST_SLICED_K or shape.k // LEAST_SLICED_ASPECT < max(shape.m, shape.n)
        or shape.groups > 1 or is_ragged(shape.grouping) or shape.gated or shape.accumulation == INVARIANT
    ):
        return 1
    return max(1, min(shape.k // (BLOCK_K * LEAST_SLICE_BLOCKS), MOST_SLICED_SUMS // shape.m // shape.n))


cdef inline int warp_result_bytes(const GemmShape* shape, const Choice* choice) noexcept nogil:
    """Returns what one warp stages for one tile."""
    return variants[choice.variant].warp_result_bytes * (4 if choice.k_slices > 1 else shape.result_bytes) // (
        2 << shape.gated
    )
