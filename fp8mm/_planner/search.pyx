"""Picks the kernel for a shape: lists the candidates, scores each with the cost model, and remembers the best."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memset

from fp8mm._base.once cimport pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock
from fp8mm._base.params cimport BLOCK_K, EVICT_FIRST, EVICT_NORMAL, GATE_RUN, MAX_STAGES, SLAB_ROWS, SWIZZLE_ROWS
from fp8mm._base.problem cimport ALONG_N, FAST, INVARIANT, cuts_result, is_ragged
from fp8mm._base.tensor cimport ceil_div
from fp8mm._planner.catalog cimport (
    BLOCKWISE, COLUMNWISE, MAX_VARIANTS, PINGPONG, SKINNY, Variant, variant_count, variants
)
from fp8mm._planner.choice cimport (
    CACHED_BYTES, LEAST_SLICE_BLOCKS, MAX_CLUSTER, STREAMING_ROWS, cluster_rows, cluster_size, has_ragged_rows,
    most_k_blocks, most_slices, warp_result_bytes
)
from fp8mm._planner.cost cimport VariantCost, cost_variant, predict_microseconds

cdef enum:
    RESERVED_SHARED_BYTES = 1024  # The driver keeps this much of each block's shared memory.
    MIN_STAGES = 3
    LEAST_STREAMING_STAGES = 6
    BAND_ROWS = 2048  # This makes the tiles of one round about square.
    TALL_BAND_K = 4096  # Up to this K, a band of twice as many rows still stays in L2.
    MEMORY_BOUND_ROWS = 128
    CONCURRENT_ROWS = 512
    CONCURRENT_K = 16384  # Over a longer K, the readers of the same weights drift apart.
    SHORT_K = 1024
    LONG_MICROSECONDS = 120
    CACHE_BITS = 10
    BUFFER_STEP = SWIZZLE_ROWS * BLOCK_K  # Buffers and stages start at multiples of the swizzle's period.

cdef double STREAMING_MICROSECONDS = 2.1  # Loads that memory needs this long for are enough to keep it busy.


cdef struct Search:
    const Hardware* hardware
    const GemmShape* shape
    VariantCost costs[MAX_VARIANTS]
    Choice best
    double best_microseconds
    void (*observe)(const Choice* choice, double microseconds, void* context) noexcept nogil  # It may be NULL.
    void* context


cdef struct CacheEntry:
    int key
    GemmShape shape
    Choice choice


cdef CacheEntry cache[1 << CACHE_BITS]
cdef pthread_mutex_t cache_lock
pthread_mutex_init(&cache_lock, NULL)


cdef inline int64_t most_cluster_tiles(const GemmShape* shape, const Choice* choice) noexcept nogil:
    cdef int64_t begun = min(shape.m, shape.groups + 1)  # The rows past the last offset count as a group.
    if has_ragged_rows(shape):  # A group's first row begins a tile, and after that it takes a whole tile's rows.
        return (begun + (shape.m - begun) // cluster_rows(choice)) * choice.cluster_tiles_n
    cdef int tiles_n = choice.cluster_tiles_n + (shape.grouping == ALONG_N)
    return <int64_t>choice.cluster_tiles_m * tiles_n * shape.groups * choice.k_slices


cdef int even_tile_rows(const GemmShape* shape, const Choice* choice) noexcept nogil:
    """Deals the rows out evenly, so that no block loads many more than another."""
    cdef const Variant* variant = &variants[choice.variant]
    cdef int tiles = choice.cluster_tiles_m << choice.log_cluster_m
    if tiles == 1 and choice.log_cluster_n == 0:
        return shape.m
    if has_ragged_rows(shape):
        return variant.tile_m
    cdef int step = SWIZZLE_ROWS << choice.log_cluster_n if variant.schedule == SKINNY else SLAB_ROWS
    return ceil_div(shape.m, tiles * step) * step


cdef inline uint64_t b_policy(const GemmShape* shape, const Choice* choice) noexcept nogil:
    """Weights that all their readers fetch at about the same time should not push anything else out of L2."""
    if has_ragged_rows(shape):  # Groups vary, so many have a second tile unless the mean is well under one.
        return EVICT_FIRST if shape.m // shape.groups <= cluster_rows(choice) * 3 // 4 else EVICT_NORMAL
    cdef bint is_read_at_once = shape.m <= CONCURRENT_ROWS and shape.k <= CONCURRENT_K
    return EVICT_FIRST if shape.m <= cluster_rows(choice) or is_read_at_once else EVICT_NORMAL


cdef inline uint64_t out_policy(const GemmShape* shape) noexcept nogil:
    """A result that cannot stay in L2 should not push out operands that can."""
    cdef double result = <double>shape.m * (shape.n >> shape.gated) * shape.result_bytes
    return EVICT_FIRST if shape.groups == 1 and shape.k <= TALL_BAND_K and result > 2 * CACHED_BYTES else EVICT_NORMAL


cdef inline int band_rows(const GemmShape* shape) noexcept nogil:
    if has_ragged_rows(shape):  # A group that is just over a band would read all its weights again for a few rows.
        return BAND_ROWS * 3 // 2
    return BAND_ROWS * 2 if shape.k <= TALL_BAND_K else BAND_ROWS


cdef inline bint starts_alone(const GemmShape* shape, const Choice* choice, double microseconds) noexcept nogil:
    """Blocks that start early land wherever an SM falls free, and those that read the same lines then lose about 2%.

    A long launch gains less than that by starting early. Pairs of a dense product are placed together in any case.
    """
    if microseconds < LONG_MICROSECONDS or variants[choice.variant].tile_m <= STREAMING_ROWS:
        return False
    return has_ragged_rows(shape) or choice.log_cluster_m + choice.log_cluster_n == 0


cdef Choice completed(
    const Hardware* hardware, const GemmShape* shape, Choice choice, double microseconds
) noexcept nogil:
    """Adds what the cost model does not look at."""
    cdef int64_t tiles = most_cluster_tiles(shape, &choice)
    cdef int64_t at_once = hardware.clusters_at_once[cluster_size(&choice)] * choice.blocks_per_sm
    choice.clusters = tiles if choice.split_k > 1 else min(tiles, at_once)
    if shape.m > MEMORY_BOUND_ROWS and not cuts_result(shape.grouping):
        # The fewest that need no more rounds. Power is the limit, and SMs that are left out draw none.
        choice.clusters = ceil_div(tiles, ceil_div(tiles, choice.clusters))
    choice.tile_rows = even_tile_rows(shape, &choice)
    choice.band = min(choice.cluster_tiles_m, band_rows(shape) // cluster_rows(&choice))
    choice.has_settled_offsets, choice.starts_alone = False, starts_alone(shape, &choice, microseconds)
    choice.b_policy, choice.out_policy = b_policy(shape, &choice), out_policy(shape)
    return choice


cdef void weigh(Search* search, const Choice* choice) noexcept nogil:
    cdef const VariantCost* cost = &search.costs[choice.variant]
    cdef double microseconds = predict_microseconds(search.hardware, search.shape, cost, choice)
    cdef Choice whole
    if search.observe != NULL:
        whole = completed(search.hardware, search.shape, choice[0], microseconds)
        search.observe(&whole, microseconds, search.context)
    if microseconds < search.best_microseconds:
        search.best, search.best_microseconds = choice[0], microseconds


cdef inline int fused_input_bytes(const GemmShape* shape, const Choice* choice) noexcept nogil:
    """Leaves room after the row, because the last MMA reads a whole group of lines."""
    return (most_k_blocks(shape, choice) + SWIZZLE_ROWS) * BLOCK_K


cdef int most_useful_stages(const Search* search, const Choice* choice) noexcept nogil:
    """Loads beyond those that keep memory busy only lengthen its queues, where scales and code wait behind them."""
    if variants[choice.variant].tile_m > STREAMING_ROWS:
        return MAX_STAGES
    if choice.cluster_tiles_m << choice.log_cluster_m > 1 and not has_ragged_rows(search.shape):
        return MAX_STAGES  # Most loads find their weights in L2.
    cdef int64_t blocks = most_cluster_tiles(search.shape, choice) * cluster_size(choice)
    blocks = min(blocks, search.hardware.sm_count * choice.blocks_per_sm)
    cdef double wanted = STREAMING_MICROSECONDS * search.hardware.memory_bytes_per_us
    return max(<int>LEAST_STREAMING_STAGES, <int>(wanted / (blocks * choice.tile_columns * BLOCK_K)))


cdef bint weigh_stages(Search* search, Choice* choice, int room, int least_buffer) noexcept nogil:
    """Gives the warp buffers what the stages leave of `room`. Returns whether they still lack room for a whole tile."""
    cdef int left = (room - choice.stages * variants[choice.variant].stage_bytes) // choice.warp_buffers
    cdef int wanted = max(least_buffer, ceil_div(warp_result_bytes(search.shape, choice), BUFFER_STEP) * BUFFER_STEP)
    if choice.stages < MIN_STAGES:
        return False
    choice.warp_buffer_bytes = min(wanted, left // BUFFER_STEP * BUFFER_STEP)
    weigh(search, choice)
    return choice.warp_buffer_bytes < wanted


cdef void try_stages(Search* search, Choice* choice) noexcept nogil:
    """Divides shared memory between the stages and the warp buffers, which hold split sums and then results."""
    cdef const Variant* variant = &variants[choice.variant]
    cdef int inbox = ceil_div((choice.split_k - 1) * variant.warp_sum_bytes, BUFFER_STEP) * BUFFER_STEP
    cdef int least = max(inbox, SLAB_ROWS * variant.strip_columns * 2 if variant.warp_result_bytes else 0)
    cdef int room = (search.hardware.shared_bytes_per_block + RESERVED_SHARED_BYTES) // choice.blocks_per_sm
    choice.input_bytes = fused_input_bytes(search.shape, choice) if search.shape.is_fused else 0
    choice.warp_buffers = ceil_div(variant.consumer_warps, choice.split_k)
    room -= RESERVED_SHARED_BYTES + variant.header_bytes + choice.input_bytes
    cdef int fitting = min((room - choice.warp_buffers * least) // variant.stage_bytes, <int>MAX_STAGES)
    choice.stages = min(fitting, most_useful_stages(search, choice))
    choice.spare_bytes = (fitting - choice.stages) * variant.stage_bytes
    room -= choice.spare_bytes
    # Floats take long to drain, and a short K drains often, so a stage may be worth less than room for the results.
    if weigh_stages(search, choice, room, least) and (search.shape.result_bytes == 4 or search.shape.k <= SHORT_K):
        choice.stages -= 1
        weigh_stages(search, choice, room, least)


cdef bint try_occupancies(Search* search, Choice* choice) noexcept nogil:
    """Returns whether the clusters all run at once, with an SM for each block."""
    cdef int at_once = search.hardware.typical_clusters_at_once[cluster_size(choice)], blocks
    cdef bint fits = most_cluster_tiles(search.shape, choice) <= at_once
    # K is divided only to fill the GPU, never to overfill it.
    if not fits and choice.split_k * choice.k_slices > 1:
        return False
    # Sharing SMs is unsteady, since some then get two blocks while others idle. It must not come of cutting M up.
    cdef bint is_short = has_ragged_rows(search.shape) or search.shape.m <= variants[choice.variant].tile_m
    for blocks in range(1, (variants[choice.variant].blocks_per_sm if is_short and not fits else 1) + 1):
        choice.blocks_per_sm = blocks
        try_stages(search, choice)
    return fits


cdef inline bint may_split(const GemmShape* shape, const Variant* variant) noexcept nogil:
    """A row's bits must not depend on its place in its group. Only under the skinny schedule are all added alike."""
    if has_ragged_rows(shape):
        return shape.accumulation != INVARIANT and variant.schedule == SKINNY
    return shape.accumulation != INVARIANT and not is_ragged(shape.grouping) and variant.schedule != PINGPONG


cdef inline void set_tile_columns(const GemmShape* shape, Choice* choice, int columns) noexcept nogil:
    choice.tile_columns, choice.cluster_tiles_n = columns, ceil_div(shape.n, columns << choice.log_cluster_n)


cdef void try_narrower(Search* search, Choice choice) noexcept nogil:
    """A skinny tile may load fewer weights than it has room for, so that the last round too has a tile for each SM."""
    cdef const GemmShape* shape = search.shape
    cdef int64_t at_once = search.hardware.typical_clusters_at_once[cluster_size(&choice)]
    cdef int64_t tiles = most_cluster_tiles(shape, &choice)
    cdef int64_t across = ceil_div(tiles, at_once) * at_once // (tiles // choice.cluster_tiles_n)
    cdef int step = (2 * GATE_RUN if shape.gated else SWIZZLE_ROWS) << choice.log_cluster_m
    cdef int columns = ceil_div(shape.n, across * step << choice.log_cluster_n) * step
    if choice.tile_columns // 2 <= columns < choice.tile_columns:
        set_tile_columns(shape, &choice, columns)
        try_occupancies(search, &choice)


cdef void try_splits(Search* search, Choice* choice) noexcept nogil:
    cdef const GemmShape* shape = search.shape
    cdef int k_blocks = ceil_div(shape.k, BLOCK_K), split
    cdef int most = min(MAX_CLUSTER >> (choice.log_cluster_m + choice.log_cluster_n), k_blocks)
    cdef bint fits
    if not may_split(shape, &variants[choice.variant]):
        most = 1
    for split in range(1, max(1, most) + 1):
        choice.split_k, choice.k_slices = split, 1
        if search.hardware.clusters_at_once[cluster_size(choice)] == 0:
            return
        fits = try_occupancies(search, choice)
        if (fits or split == 1) and variants[choice.variant].schedule == SKINNY and shape.grouping != ALONG_N:
            try_narrower(search, choice[0])
        if not fits:
            return
        if most_slices(shape) > 1:
            choice.k_slices = min(
                search.hardware.typical_clusters_at_once[cluster_size(choice)] // most_cluster_tiles(shape, choice),
                min(most_slices(shape), k_blocks // (split * LEAST_SLICE_BLOCKS)),
            )
            if choice.k_slices > 1:
                try_occupancies(search, choice)


cdef void try_cluster(Search* search, int index, int log_m, int log_n) noexcept nogil:
    cdef Choice choice
    choice.variant, choice.log_cluster_m, choice.log_cluster_n = index, log_m, log_n
    choice.cluster_tiles_m = ceil_div(search.shape.m, cluster_rows(&choice))
    set_tile_columns(search.shape, &choice, variants[index].tile_n)
    try_splits(search, &choice)


cdef void try_clusters(Search* search, int index) noexcept nogil:
    """Only pairs share an operand: clusters of four strand SMs, and rarely win."""
    cdef const Variant* variant = &variants[index]
    cdef const GemmShape* shape = search.shape
    cdef int b_step = 2 * GATE_RUN if shape.gated else SWIZZLE_ROWS
    try_cluster(search, index, 0, 0)
    # Each block of a pair has work, and loads half of the tile that they share.
    if shape.n > variant.tile_n and variant.tile_m % (2 * SWIZZLE_ROWS) == 0 and shape.grouping != ALONG_N:
        try_cluster(search, index, 0, 1)
    if shape.m > variant.tile_m and variant.tile_n % (2 * b_step) == 0 and not has_ragged_rows(shape):
        try_cluster(search, index, 1, 0)


cdef inline bint suits(const Variant* variant, const GemmShape* shape) noexcept nogil:
    """Every kind of product that the checks allow has a promoted variant of at most 16 rows, so one always does."""
    # The twin is faster by less than the model's error, except on groups, whose empty rows it does not skip.
    if shape.accumulation == FAST and variant.has_fast_twin and not has_ragged_rows(shape):
        return False
    return (
        variant.a_format == shape.a_format and variant.b_format == shape.b_format
        and variant.is_fused == shape.is_fused and variant.selects == shape.selects
        and (variant.scales == shape.scales or (variant.scales == COLUMNWISE and shape.scales == BLOCKWISE))
        and (variant.promotes or shape.accumulation == FAST)
        and (variant.tile_m // 2 < max(shape.m, 16) or variant.selects)
    )


cdef void run_search(Search* search) noexcept nogil:
    """Tries the variants in the order of their bounds, until no other can win."""
    cdef int[MAX_VARIANTS] untried
    cdef int count = 0, index, position, lowest
    for index in range(variant_count):
        if suits(&variants[index], search.shape):
            cost_variant(search.hardware, search.shape, index, &search.costs[index])
            untried[count] = index
            count += 1
    search.best_microseconds = INFINITY
    while count:
        lowest = 0
        for position in range(1, count):
            if search.costs[untried[position]].least < search.costs[untried[lowest]].least:
                lowest = position
        if search.costs[untried[lowest]].least >= search.best_microseconds and search.observe == NULL:
            return
        try_clusters(search, untried[lowest])
        count -= 1
        untried[lowest] = untried[count]


cdef CacheEntry* cache_entry(int key, const GemmShape* shape) noexcept nogil:
    cdef uint64_t mixed = key
    cdef size_t word
    for word in range(sizeof(GemmShape) // sizeof(int)):
        mixed = (mixed ^ (<const unsigned*>shape)[word]) * 0x9E3779B97F4A7C15ULL
    return &cache[mixed >> (64 - CACHE_BITS)]


cdef void remember(int key, const GemmShape* shape, const Choice* choice) noexcept nogil:
    pthread_mutex_lock(&cache_lock)
    cache_entry(key, shape)[0] = CacheEntry(key, shape[0], choice[0])
    pthread_mutex_unlock(&cache_lock)


cdef void choose(const Hardware* hardware, const GemmShape* shape, Choice* choice) noexcept nogil:
    cdef CacheEntry* entry = cache_entry(hardware.key, shape)
    pthread_mutex_lock(&cache_lock)
    cdef bint is_known = entry.key == hardware.key and memcmp(&entry.shape, shape, sizeof(GemmShape)) == 0
    choice[0] = entry.choice
    pthread_mutex_unlock(&cache_lock)
    if is_known:
        return
    cdef Search search
    search.hardware, search.shape, search.observe = hardware, shape, NULL
    run_search(&search)
    choice[0] = completed(hardware, shape, search.best, search.best_microseconds)
    remember(hardware.key, shape, choice)


cdef void append_candidate(const Choice* choice, double microseconds, void* context) noexcept with gil:
    (<list>context).append((microseconds, choice[0]))


def candidates(Hardware hardware, GemmShape shape) -> list:
    """Returns every (predicted microseconds, choice) that the planner weighs. Structs are dicts here."""
    found = []
    cdef Search search
    search.hardware, search.shape, search.observe, search.context = &hardware, &shape, append_candidate, <void*>found
    run_search(&search)
    return found


def prefer(int key, GemmShape shape, Choice choice) -> None:
    """Makes the next call of this shape run one of its other candidates, so that the tuner can time it."""
    remember(key, &shape, &choice)


def forget() -> None:
    pthread_mutex_lock(&cache_lock)
    memset(cache, 0, sizeof(cache))
    pthread_mutex_unlock(&cache_lock)
