"""Predicts a GEMM's time from what limits it. bench/fit.py fits the rates.

The limits are the busiest SM (its tensor cores, its loads, their latency), memory, L2 and power. They combine as an
8-norm, a maximum in which two limits that are close slow each other down. Each tile and each launch add to that.
"""

from libc.math cimport ceil, expm1, sqrt
from libc.stdlib cimport free, malloc

from fp8mm._base.params cimport ACTIVATED_FINISH, BLOCK_K, PLAIN_FINISH, ROLLED_FINISH
from fp8mm._base.tensor cimport ceil_div
from fp8mm._planner.catalog cimport COOPERATIVE, MAX_VARIANTS, PINGPONG, SKINNY, Variant, variant_count, variants
from fp8mm._planner.choice cimport (
    CACHED_BYTES, STREAMING_ROWS, cluster_size, has_ragged_rows, most_k_blocks, warp_result_bytes
)

import json
import os

MODEL_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "cost.json")


# Times are in microseconds. "Area" counts a tile's elements in thousands, and "rows" are of BLOCK_K bytes.
cdef struct Rates:
    # These are for one block of K on one SM.
    double mma_per_area, fill_per_row
    double chain, overlapped_chain
    double load_latency
    # These are for one block of K, when every SM is at it.
    double l2_per_a_row, l2_per_b_row, l2_per_cold_b_row, l2_per_raced_b_row, l2_per_lone_row
    double power_per_area, power_per_l2_row
    # These multiply a time at the peak bandwidth of memory.
    double weight_traffic, activation_traffic, result_traffic
    double idle_sms, uneven_sms, first_traffic, shared_a_traffic
    # These are for one tile.
    double tile_latency, epilogue_per_area, skinny_epilogue_per_area, pingpong_epilogue_per_area
    double general_per_area, skinny_general_per_area, activation_per_area, unbuffered_per_kb, per_strip
    # These are for one launch.
    double launch, skinny_launch, late_start, backlog_per_row, drain_per_area
    double shared_a, shared_b, split, split_per_area, split_per_inbox_kb
    double slices, per_slice, slice_traffic
    # These apply only with offsets. The first is the share of a tile's rows that costs time though it is empty.
    double grouped_padding, grouped_unevenness, grouped_tile_latency, grouped_edge, grouped_rereads
    # Some experts are more popular than others. Beyond chance, the sizes of groups deviate by this share.
    double grouped_skew
    # These shares are added to the limit: of a narrowed tile's area, and of a shared SM.
    double narrowed, shared_sm
    # In groups, a pair holds tiles of few rows back, and keeps those of many rows in step.
    double grouped_pair, grouped_alone


cdef Rates rates
# Each factor makes up for what the rates miss about a variant's mainloop.
cdef double corrections[MAX_VARIANTS]


cdef inline double eighth_power(double value) noexcept nogil:
    value *= value
    value *= value
    return value * value


cdef inline double eighth_root(double value) noexcept nogil:
    return sqrt(sqrt(sqrt(value)))


cdef inline double area_of(const Variant* variant) noexcept nogil:
    return variant.tile_m * variant.tile_n * 1e-3


cdef inline double ceiling_integral(double end) noexcept nogil:
    return ceil(end) * (end - (ceil(end) - 1) / 2)


cdef inline double mean_ceiling(double middle, double reach) noexcept nogil:
    """Returns the mean of the ceilings of positive numbers that lie evenly within `reach` of `middle`."""
    reach = min(reach, middle)
    return (ceiling_integral(middle + reach) - ceiling_integral(middle - reach)) / (2 * reach)


cdef inline double chance_of_several(double mean_count) noexcept nogil:
    """With offsets a count is an expectation, and comparing it with 1 would leave the answer to rounding."""
    return min(1.0, mean_count - 1)


cdef inline double row_tiles(const GemmShape* shape, int tile_m, double matrices) noexcept nogil:
    """Counts the tiles down all matrices. With offsets it is an expectation, since only the device knows them."""
    if not has_ragged_rows(shape):
        return ceil_div(shape.m, tile_m) * matrices
    cdef double rows = shape.m / matrices
    cdef double variance = rows + (rates.grouped_skew * rows) ** 2
    return matrices * mean_ceiling(rows / tile_m, sqrt(3 * variance) / tile_m)


cdef inline void cost_mainloop(
    const Variant* variant, double correction, double share, VariantCost* cost
) noexcept nogil:
    """A typical tile multiplies this share of its rows."""
    cost.mma8 = eighth_power(correction * share * area_of(variant) * rates.mma_per_area)
    cost.fill_per_row = correction * rates.fill_per_row

    # A warpgroup waits for each partial sum before it starts the next.
    cdef double partials = max(1.0, share * variant.warp_sum_bytes / (64.0 * variant.mma_columns))
    cdef double wait = rates.chain if variant.promotes and not variant.overlaps else rates.overlapped_chain
    cost.chain8 = eighth_power(correction * partials * wait)

    cost.power = correction * share * rates.power_per_area * area_of(variant)


cdef inline double busy8(const VariantCost* cost, int tile_columns) noexcept nogil:
    return cost.mma8 + eighth_power((cost.a_rows + tile_columns) * cost.fill_per_row)


cdef inline void cost_memory(const Hardware* hardware, const GemmShape* shape, VariantCost* cost) noexcept nogil:
    cdef double rows = shape.m if has_ragged_rows(shape) else shape.m * cost.matrices
    cdef double per_byte = 1 / hardware.memory_bytes_per_us, weights = cost.matrices * shape.n * shape.k
    cdef bint is_streamed = rows * shape.k > CACHED_BYTES
    cdef double a_bytes = shape.k * (rates.weight_traffic if is_streamed else rates.activation_traffic)
    cdef double others = rows * (a_bytes + rates.result_traffic * shape.result_bytes * (shape.n >> shape.gated))
    cost.streamed_a = per_byte * rows * shape.k * is_streamed
    cost.weights = per_byte * weights
    cost.memory = per_byte * (rates.weight_traffic * weights + others)


cdef void cost_variant(const Hardware* hardware, const GemmShape* shape, int index, VariantCost* cost) noexcept nogil:
    cdef const Variant* variant = &variants[index]
    cost.matrices = -shape.groups * expm1(-<double>shape.m / shape.groups) if has_ragged_rows(shape) else shape.groups
    cdef double tiles_m = row_tiles(shape, variant.tile_m, cost.matrices), share = 1
    cost.a_rows = <double>shape.m / ceil_div(shape.m, variant.tile_m)
    cost.row_tiles = tiles_m
    if has_ragged_rows(shape):
        cost.a_rows = shape.m / tiles_m + variant.tile_m * rates.grouped_padding
        cost.a_rows = min(cost.a_rows, <double>min(shape.m, variant.tile_m))
        if variant.schedule == COOPERATIVE and variant.promotes and not variant.overlaps:
            share = cost.a_rows / variant.tile_m  # These variants skip empty blocks of rows.
    cost_mainloop(variant, corrections[index], share, cost)
    cost_memory(hardware, shape, cost)
    cost.launch = rates.skinny_launch if variant.schedule == SKINNY else rates.launch
    cost.tile = area_of(variant) * (
        rates.skinny_epilogue_per_area if variant.schedule == SKINNY
        else rates.pingpong_epilogue_per_area if variant.schedule == PINGPONG
        else rates.epilogue_per_area
    )
    cdef int strips = ceil_div(variant.warpgroup_columns, variant.strip_columns) if variant.schedule != SKINNY else 0
    cdef int row_blocks = variant.warp_sum_bytes // (64 * variant.warpgroup_columns)
    cost.tile += rates.per_strip * strips * row_blocks
    if has_ragged_rows(shape):  # A group's last rows cannot go out by TMA.
        cost.tile += rates.grouped_edge * strips * cost.matrices / tiles_m

    # The bound spreads the work perfectly, with deep pipelines and clusters that cost nothing.
    cdef double tiles_per_sm = tiles_m * shape.n / variant.tile_n / hardware.sm_count
    cdef double steps8 = eighth_power(tiles_per_sm * ceil_div(shape.k, BLOCK_K))
    cost.least = (
        eighth_root(steps8 * (busy8(cost, variant.tile_n) + eighth_power(cost.power)) + eighth_power(cost.memory))
        + max(1.0, tiles_per_sm) * cost.tile + cost.launch
    )


# This says how a launch spreads its work.
cdef struct Spread:
    double blocks  # There is one for each tile and share of K.
    double load  # This counts blocks for each SM that clusters of this size can use.
    double rounds, k_blocks  # The busiest SM takes this many tiles, each of this many blocks of K.
    double b_rows  # A block loads this many itself.
    double readers  # This many clusters read each weight.
    bint is_uniform  # The tiles are known, and the blocks move in step.


cdef inline Spread spread_of(
    const Hardware* hardware, const GemmShape* shape, const VariantCost* cost, const Choice* choice
) noexcept nogil:
    cdef double tiles_m = cost.row_tiles if has_ragged_rows(shape) else choice.cluster_tiles_m * cost.matrices
    cdef double tiles = tiles_m * choice.cluster_tiles_n * choice.k_slices
    cdef double load = tiles / hardware.typical_clusters_at_once[cluster_size(choice)]
    return Spread(
        blocks=tiles * cluster_size(choice),
        load=load,
        rounds=mean_ceiling(load, load * rates.grouped_unevenness) if has_ragged_rows(shape) else ceil(load),
        k_blocks=most_k_blocks(shape, choice),
        b_rows=choice.tile_columns >> choice.log_cluster_m,
        readers=tiles_m / cost.matrices,
        is_uniform=not has_ragged_rows(shape),
    )


cdef inline double l2_microseconds(const Choice* choice, const Spread* spread, double a_rows) noexcept nogil:
    """Returns the time for one block of K. Blocks that ask for the same lines at once do not all pay alike."""
    cdef double per_a_row = rates.l2_per_a_row if spread.is_uniform else rates.l2_per_b_row
    cdef double microseconds = per_a_row * a_rows + rates.l2_per_b_row * spread.b_rows
    if not choice.log_cluster_m:
        microseconds += chance_of_several(spread.readers) * spread.b_rows * (
            rates.l2_per_cold_b_row / spread.readers + rates.l2_per_raced_b_row * choice.log_cluster_n
        )
    if choice.split_k > 1 and cluster_size(choice) == choice.split_k:
        microseconds += rates.l2_per_lone_row * (a_rows + spread.b_rows * (1 - 1 / spread.readers))
    return microseconds


cdef inline double limit_microseconds(
    const Hardware* hardware, const VariantCost* cost, const Choice* choice, const Spread* spread
) noexcept nogil:
    cdef double tile_latency = rates.tile_latency if spread.is_uniform else rates.grouped_tile_latency
    tile_latency = max(0.0, tile_latency - cost.tile)  # The next tile is prepared during the epilogue.
    cdef double waits8 = cost.chain8 + eighth_power(rates.load_latency / choice.stages)
    if choice.blocks_per_sm > 1:  # Blocks that share an SM hide each other's waits.
        waits8 *= eighth_power(1 - 0.5 * chance_of_several(spread.rounds))
    cdef double a_rows = cost.a_rows * (0.5 if choice.log_cluster_n else 1.0)
    cdef double blocks_per_sm = spread.blocks / hardware.sm_count
    cdef double added = rates.shared_sm * (choice.blocks_per_sm - 1)
    if choice.tile_columns < variants[choice.variant].tile_n:
        added += rates.narrowed * area_of(&variants[choice.variant])
    cdef double memory = cost.memory
    if not spread.is_uniform:
        if variants[choice.variant].tile_m <= STREAMING_ROWS:
            added += rates.grouped_pair * choice.log_cluster_n
        else:
            added += rates.grouped_alone * (1 - choice.log_cluster_n)
        # A group's later tiles may come too late to find its weights in L2.
        memory += cost.weights * rates.grouped_rereads * min(2.0, spread.readers - 1)
    return (1 + added) * eighth_root(
        eighth_power(spread.rounds * spread.k_blocks) * (busy8(cost, choice.tile_columns) + waits8)
        + eighth_power(spread.rounds * tile_latency * (0.5 if choice.blocks_per_sm > 1 else 1))
        + eighth_power(memory * (1 + rates.idle_sms * max(0.0, 1 - blocks_per_sm)))
        + eighth_power(blocks_per_sm * spread.k_blocks) * (
            eighth_power(l2_microseconds(choice, spread, a_rows))
            + eighth_power(cost.power + rates.power_per_l2_row * (a_rows + spread.b_rows))
        )
    )


cdef inline double unevenness(const Spread* spread) noexcept nogil:
    cdef double idle_share = 1 - spread.load / spread.rounds
    return idle_share * idle_share * chance_of_several(spread.rounds)


cdef inline double ramp_microseconds(
    const Hardware* hardware, const VariantCost* cost, const Choice* choice, const Spread* spread
) noexcept nogil:
    """Returns what starting and finishing cost, when memory is not kept busy."""
    cdef double filled = min(spread.k_blocks, <double>choice.stages)
    # SMs with more blocks than the others finish late, and readers of the same bytes drift apart.
    cdef double microseconds = cost.weights * rates.uneven_sms * unevenness(spread)
    if choice.cluster_tiles_n > 1:
        microseconds += cost.streamed_a * rates.shared_a_traffic
    # The next kernel's blocks start early, and prefetch, only where this one's leave room.
    cdef double room = hardware.sm_count * choice.blocks_per_sm
    microseconds += rates.late_start * (1 if spread.blocks >= room else max(0.0, 2 - room / spread.blocks))
    cdef double first_bytes = min(spread.blocks, room) * filled * spread.b_rows * BLOCK_K
    microseconds += rates.first_traffic * chance_of_several(spread.readers) * first_bytes / hardware.memory_bytes_per_us
    if variants[choice.variant].schedule == SKINNY:
        microseconds += rates.backlog_per_row * filled * choice.tile_columns
    return microseconds


cdef inline double cluster_microseconds(const Choice* choice, const Spread* spread) noexcept nogil:
    cdef double area = area_of(&variants[choice.variant]), kept = area / choice.split_k
    cdef double microseconds = rates.drain_per_area * kept
    if spread.is_uniform:  # Otherwise a pair forms while its blocks read the offsets.
        microseconds += rates.shared_b * choice.log_cluster_m + rates.shared_a * choice.log_cluster_n
    if choice.split_k > 1:
        microseconds += rates.split + rates.split_per_area * (area - kept)
        microseconds += rates.split_per_inbox_kb * (choice.split_k - 1) * variants[choice.variant].warp_sum_bytes / 1024
    return microseconds


cdef inline double store_microseconds(const GemmShape* shape, const Choice* choice) noexcept nogil:
    """Returns what a tile's epilogue costs beyond a plain one whose results all fit in the warp buffers."""
    cdef const Variant* variant = &variants[choice.variant]
    cdef bint is_masked = shape.finish == ROLLED_FINISH or shape.result_bytes == 4 or choice.k_slices > 1
    cdef double per_area = 0
    if is_masked and variant.schedule == SKINNY:
        per_area = rates.skinny_general_per_area
    elif is_masked or shape.finish != PLAIN_FINISH:
        per_area = rates.general_per_area
    if shape.finish == ACTIVATED_FINISH and choice.k_slices == 1:
        per_area += rates.activation_per_area / (1 << shape.gated)
    cdef int unbuffered = max(0, warp_result_bytes(shape, choice) - choice.warp_buffer_bytes)
    return per_area * area_of(variant) + rates.unbuffered_per_kb * unbuffered / 1024


cdef inline double slice_microseconds(
    const Hardware* hardware, const GemmShape* shape, const Choice* choice
) noexcept nogil:
    cdef double each = rates.per_slice + rates.slice_traffic * 4.0 * shape.m * shape.n / hardware.memory_bytes_per_us
    return rates.slices + each * choice.k_slices if choice.k_slices > 1 else 0


cdef double predict_microseconds(
    const Hardware* hardware, const GemmShape* shape, const VariantCost* cost, const Choice* choice
) noexcept nogil:
    cdef Spread spread = spread_of(hardware, shape, cost, choice)
    return (
        limit_microseconds(hardware, cost, choice, &spread)
        + spread.rounds * (cost.tile + store_microseconds(shape, choice))
        + cost.launch + ramp_microseconds(hardware, cost, choice, &spread)
        + cluster_microseconds(choice, &spread) + slice_microseconds(hardware, shape, choice)
    )


def use_model(model: dict) -> None:
    """Sets the rates and corrections. Choices that the planner remembers stay as they are."""
    global rates
    rates = model["rates"]
    for index in range(variant_count):
        corrections[index] = model["corrections"].get(variants[index].mainloop.decode(), 1.0)


cdef struct Sample:
    Hardware hardware
    GemmShape shape
    Choice choice


cdef class Samples:
    """Holds launches, as dicts of hardware, shape and choice, whose times a fit predicts again and again."""

    cdef Sample* samples
    cdef Py_ssize_t count

    def __cinit__(self, list launches):
        self.samples = <Sample*>malloc(max(1, len(launches)) * sizeof(Sample))
        if self.samples == NULL:
            raise MemoryError()
        for launch in launches:
            self.samples[self.count] = launch
            self.count += 1

    def __dealloc__(self):
        free(self.samples)

    def predict(self) -> list:
        cdef Sample* sample
        cdef VariantCost cost
        predictions = []
        for index in range(self.count):
            sample = &self.samples[index]
            cost_variant(&sample.hardware, &sample.shape, sample.choice.variant, &cost)
            predictions.append(predict_microseconds(&sample.hardware, &sample.shape, &cost, &sample.choice))
        return predictions


with open(MODEL_PATH) as file:
    use_model(json.load(file))
