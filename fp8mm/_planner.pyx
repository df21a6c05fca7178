"""Picks the kernel for a shape: lists the candidates, scores each with the cost model, and remembers the best."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memset

from fp8mm._catalog cimport SKINNY, PINGPONG, Variant, variant_count, variants
from fp8mm._choice cimport EVICT_FIRST, EVICT_NORMAL, MAX_CLUSTER, ceil_div, cluster_size
from fp8mm._params cimport BLOCK_K, MAX_STAGES, SLAB_BYTES, SWIZZLE_ROWS
from fp8mm._problem cimport FAST, INVARIANT
from fp8mm._sync cimport pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock

cdef enum:
    RESERVED_SHARED_BYTES = 1024  # what the driver keeps of each block's shared memory
    MIN_STAGES = 3
    CACHE_BITS = 10

ctypedef void (*Visitor)(const Choice* choice, double microseconds, void* context) noexcept nogil


cdef struct Best:
    Choice choice
    double microseconds


cdef struct CacheEntry:
    int ordinal
    GemmShape shape
    Choice choice


cdef CacheEntry cache[1 << CACHE_BITS]
cdef pthread_mutex_t cache_lock
pthread_mutex_init(&cache_lock, NULL)


cdef bint fit_shared_memory(const Hardware* hardware, Choice* choice) noexcept nogil:
    cdef const Variant* variant = &variants[choice.variant]
    choice.warp_buffers = ceil_div(variant.consumer_warps, choice.split_k)
    cdef int slabs = 1 if variant.schedule == SKINNY else 2
    slabs = max(slabs if choice.split_k == 1 else 1, ceil_div((choice.split_k - 1) * variant.warp_sum_bytes, SLAB_BYTES))
    choice.warp_buffer_bytes = slabs * SLAB_BYTES
    cdef int room = (hardware.shared_bytes_per_block + RESERVED_SHARED_BYTES) // choice.blocks_per_sm
    room -= RESERVED_SHARED_BYTES + variant.header_bytes + choice.warp_buffers * choice.warp_buffer_bytes
    choice.stages = min(room // variant.stage_bytes, <int>MAX_STAGES)
    return choice.stages >= MIN_STAGES


cdef double lay_out(const Hardware* hardware, const GemmShape* shape, Choice* choice) noexcept nogil:
    cdef const Variant* variant = &variants[choice.variant]
    choice.cluster_tiles_m = ceil_div(shape.m, variant.tile_m << choice.log_cluster_m)
    choice.cluster_tiles_n = ceil_div(shape.n, variant.tile_n << choice.log_cluster_n)
    cdef int64_t tiles = <int64_t>choice.cluster_tiles_m * choice.cluster_tiles_n * shape.groups
    if shape.has_offsets:
        tiles = <int64_t>(choice.cluster_tiles_m + shape.groups) * choice.cluster_tiles_n
    cdef int at_once = hardware.clusters_at_once[cluster_size(choice)] * choice.blocks_per_sm
    if at_once == 0 or (choice.split_k > 1 and tiles > 2 * at_once):
        return INFINITY
    choice.clusters = tiles if choice.split_k > 1 else min(tiles, at_once)
    choice.band = 8
    choice.prefetch_blocks = 0 if shape.has_offsets else 4
    choice.release_lead = 1 << 30
    choice.a_policy = choice.out_policy = EVICT_NORMAL
    choice.b_policy = EVICT_FIRST if choice.cluster_tiles_m == 1 else EVICT_NORMAL
    choice.experiment = 4
    cdef double block = max(variant.tile_m * variant.tile_n * (2.1e-5 if variant.promotes else 2e-5), variant.stage_bytes / 100e3)
    block += 0.1 * (variant.tile_m / <double>(1 << choice.log_cluster_n) + variant.tile_n / <double>(1 << choice.log_cluster_m)) / 800
    cdef double waves = ceil_div(tiles, hardware.clusters_at_once[cluster_size(choice)])
    cdef double busy = waves * (ceil_div(ceil_div(shape.k, BLOCK_K), choice.split_k) * block + 0.5)
    return max(busy, <double>shape.n * shape.k * shape.groups / 3.1e6) + 0.1 * busy + 1.5 + 0.3 * (choice.split_k > 1)


cdef void visit_candidates(const Hardware* hardware, const GemmShape* shape, Visitor visit, void* context) noexcept nogil:
    cdef const Variant* variant
    cdef Choice choice
    cdef double microseconds
    cdef int index, log_m, log_n, split, blocks, most_splits
    for index in range(variant_count):
        variant = &variants[index]
        if variant.a_format != shape.a_format or variant.b_format != shape.b_format:
            continue
        if not variant.promotes and shape.accumulation != FAST:
            continue
        most_splits = max(1, min(<int>MAX_CLUSTER, ceil_div(shape.k, BLOCK_K)))
        if shape.accumulation == INVARIANT or shape.has_offsets or variant.schedule == PINGPONG:
            most_splits = 1
        choice.variant = index
        for log_m in range(1 if shape.has_offsets else 3):
            for log_n in range(3 - log_m):
                if variant.tile_n % (SWIZZLE_ROWS << log_m) or variant.tile_m % (SWIZZLE_ROWS << log_n):
                    continue
                if (log_m and shape.m <= variant.tile_m << (log_m - 1)) or (log_n and shape.n <= variant.tile_n):
                    continue
                choice.log_cluster_m, choice.log_cluster_n = log_m, log_n
                for split in range(1, min(most_splits, MAX_CLUSTER >> (log_m + log_n)) + 1):
                    choice.split_k = split
                    for blocks in range(1, variant.blocks_per_sm + 1):
                        choice.blocks_per_sm = blocks
                        if fit_shared_memory(hardware, &choice):
                            microseconds = lay_out(hardware, shape, &choice)
                            if microseconds < INFINITY:
                                visit(&choice, microseconds, context)


cdef void keep_best(const Choice* choice, double microseconds, void* context) noexcept nogil:
    cdef Best* best = <Best*>context
    if microseconds < best.microseconds:
        best[0] = Best(choice[0], microseconds)


cdef CacheEntry* cache_entry(int ordinal, const GemmShape* shape) noexcept nogil:
    cdef uint64_t mixed = ordinal
    cdef size_t word
    for word in range(sizeof(GemmShape) // sizeof(int)):
        mixed = (mixed ^ (<const unsigned*>shape)[word]) * 0x9E3779B97F4A7C15ULL
    return &cache[mixed >> (64 - CACHE_BITS)]


cdef void remember(int ordinal, const GemmShape* shape, const Choice* choice) noexcept nogil:
    pthread_mutex_lock(&cache_lock)
    cache_entry(ordinal, shape)[0] = CacheEntry(ordinal, shape[0], choice[0])
    pthread_mutex_unlock(&cache_lock)


cdef void choose(int ordinal, const Hardware* hardware, const GemmShape* shape, Choice* choice) noexcept nogil:
    cdef CacheEntry* entry = cache_entry(ordinal, shape)
    pthread_mutex_lock(&cache_lock)
    cdef bint is_known = entry.ordinal == ordinal and memcmp(&entry.shape, shape, sizeof(GemmShape)) == 0
    choice[0] = entry.choice
    pthread_mutex_unlock(&cache_lock)
    if is_known:
        return
    cdef Best best
    best.microseconds = INFINITY
    visit_candidates(hardware, shape, keep_best, &best)
    choice[0] = best.choice
    remember(ordinal, shape, choice)


cdef void append_candidate(const Choice* choice, double microseconds, void* context) noexcept with gil:
    (<list>context).append((microseconds, choice[0]))


def candidates(Hardware hardware, GemmShape shape) -> list:
    """Every (predicted microseconds, choice) that the planner weighs. Structs are dicts here."""
    found = []
    visit_candidates(&hardware, &shape, append_candidate, <void*>found)
    return found


def prefer(int ordinal, GemmShape shape, Choice choice) -> None:
    """Makes the next call of this shape run one of its other candidates, so that the tuner can time it."""
    remember(ordinal, &shape, &choice)


def forget() -> None:
    pthread_mutex_lock(&cache_lock)
    memset(cache, 0, sizeof(cache))
    pthread_mutex_unlock(&cache_lock)
