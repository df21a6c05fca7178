// Lays operands out for groups along K. Each group starts at a block of K and is padded with zeros, so TMA can load it,
// no neighbour's NaN reaches it, and its sums have the bits of a product of its own.
#include "chunks.cuh"
#include "column_tile.cuh"
#include "group_params.h"
#include "offsets.cuh"
#include "ptx/dependent_launch.cuh"

namespace {

DEVICE void warp_write_ends(const GroupCutParams& params) {
  ROLLED
  for (GroupWindow window; window.next_group < params.groups;) {
    window.warp_advance(params.offsets, params.groups, params.k, [](int length) { return ceil_div(length, BLOCK_K); });
    const int group = window.group_of(ptx::lane_index());
    if (group < params.groups) params.ends[group] = window.end, params.block_ends[group] = window.units_end;
  }
}

DEVICE BlockSource find_source(const GroupCutParams& params, int block) {
  int group = 0;
  for (int past = params.groups; group < past;) {
    const int middle = (group + past) / 2;
    params.block_ends[middle] > block ? past = middle : group = middle + 1;
  }
  if (group == params.groups) return {};
  const int index = block - (group ? params.block_ends[group - 1] : 0);
  const int first = (group ? params.ends[group - 1] : 0) + index * BLOCK_K;
  return {first, min(params.ends[group] - first, BLOCK_K), group, index == 0};
}

DEVICE uint4 first_bytes(uint4 chunk, int count) {
  const auto mask = [&](int first) { return __funnelshift_lc(~0u, 0, 8 * max(count - first, 0)); };
  return {chunk.x & mask(0), chunk.y & mask(4), chunk.z & mask(8), chunk.w & mask(12)};
}

// K is the strided axis of x, so its lines are steps of K and its columns are the operand's rows. A thread block takes
// one tile, however uneven the groups are.
template <DType Input>
class GroupQuantizer {
 public:
  DEVICE GroupQuantizer(const GroupLayoutParams& params, u32 tile)
      : params_(params), block_(tile / params.tiles_across), first_row_(tile % params.tiles_across * Tile::kColumns) {}

  // Non-negative floats order like their bits, and a maximum does not depend on the order of its terms.
  DEVICE void find_maxima() {
    if (!load()) return;
    // Four lanes hold the same columns. Each reports a quarter of them.
    const int quarter = ptx::lane_index() / 8;
    float own = 0;
    UNROLL
    for (int i = 0; i < Part::kCount; ++i) {
      float amax = amax_of(Column{parts_, i}, 0);
      amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, 8));
      amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, 16));
      if (i % 4 == quarter) own = amax;
      const int row = own_row() + i - 3 + quarter;
      if (i % 4 == 3 && row < params_.rows) atomicMax(params_.maxima + index_of(row), __float_as_uint(own));
    }
  }

  DEVICE void quantize() {
    __shared__ __align__(16) float multipliers[Tile::kColumns];
    if (!load()) return;
    if (const int row = first_row_ + threadIdx.x; threadIdx.x < Tile::kColumns && row < params_.rows) {
      const Scaling scaling =
          Scaling::of_amax<E4M3>(__uint_as_float(params_.maxima[index_of(row)]), params_.amax_limit);
      multipliers[threadIdx.x] = scaling.multiplier;
      if (source_.starts_group) params_.scales[index_of(row)] = scaling.scale;
    }
    __syncthreads();
    const i64 pitch = i64{params_.blocks} * BLOCK_K;
    char* address = params_.codes + own_row() * pitch + block_ * BLOCK_K + Tile::own_line();
    UNROLL
    for (int i = 0; i < Part::kCount; ++i, address += pitch) {
      if (own_row() + i >= params_.rows) break;
      store_whole_codes<Tile::kLines>(address, codes_of<E4M3>(Column{parts_, i}, multipliers[Tile::own_column() + i]));
    }
  }

 private:
  using Tile = ColumnTile<Input>;
  using Part = typename Tile::Part;
  using Column = typename Tile::Column;
  static_assert(int{TILE_LINES} == BLOCK_K && int{TILE_THREADS} == GROUP_THREADS);

  DEVICE int own_row() const { return first_row_ + Tile::own_column(); }
  DEVICE i64 index_of(int row) const { return i64{source_.group} * params_.rows + row; }

  // Returns whether the block of K is in use.
  DEVICE bool load() {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    source_ = params_.sources[block_];
    const char* address =
        params_.x + (source_.first + Tile::own_line()) * params_.x_pitch + i64{own_row()} * Part::kElementBytes;
    const int count = params_.rows - own_row();
    if (count > 0) Tile::load(parts_, address, params_.x_pitch, source_.count - Tile::own_line(), count);
    return source_.count > 0;
  }

  const GroupLayoutParams& params_;
  const int block_, first_row_;
  BlockSource source_;
  Part parts_[Tile::kLines] = {};
};

}  // namespace

#define GROUP_KERNEL(name, blocks, Params) \
  extern "C" __global__ __launch_bounds__(GROUP_THREADS, blocks) void name(const __grid_constant__ Params params)

// It runs as a single thread block.
GROUP_KERNEL(cut_groups, 1, GroupCutParams) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (threadIdx.x < 32) warp_write_ends(params);
  __syncthreads();
  for (int block = threadIdx.x; block < params.blocks; block += GROUP_THREADS) {
    params.sources[block] = find_source(params, block);
  }
}

// The rows of x are contiguous FP8 codes. A chunk is loaded whole and then masked, since groups may end in any of them.
GROUP_KERNEL(copy_groups, 5, GroupLayoutParams) {
  constexpr int kBlockChunks = BLOCK_K / 16, kRowChunks = COPIED_BLOCKS * kBlockChunks;
  constexpr int kRowsAtOnce = GROUP_THREADS / kRowChunks, kSteps = COPIED_ROWS / kRowsAtOnce;
  const int block = blockIdx.x % params.tiles_across * COPIED_BLOCKS + threadIdx.x % kRowChunks / kBlockChunks;
  const int first_row = blockIdx.x / params.tiles_across * COPIED_ROWS + threadIdx.x / kRowChunks;
  const int offset = threadIdx.x % kBlockChunks * 16;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (block >= params.blocks) return;
  const BlockSource source = params.sources[block];
  if (source.count == 0) return;

  uint4 chunks[kSteps] = {};
  UNROLL
  for (int step = 0, row = first_row; step < kSteps; ++step, row += kRowsAtOnce) {
    if (row < params.rows && offset < source.count)
      chunks[step] = load_chunk(params.x + row * params.x_pitch, source.first + offset, params.k);
  }
  UNROLL
  for (int step = 0, row = first_row; step < kSteps; ++step, row += kRowsAtOnce) {
    char* const address = params.codes + (i64{row} * params.blocks + block) * BLOCK_K + offset;
    if (row < params.rows) *reinterpret_cast<uint4*>(address) = first_bytes(chunks[step], source.count - offset);
  }
}

// The second pass goes backwards, so that it finds in L2 what the first one read last.
#define QUANTIZE_KERNELS(suffix, input)                                   \
  GROUP_KERNEL(find_group_maxima_##suffix, 4, GroupLayoutParams) {        \
    GroupQuantizer<input>(params, blockIdx.x).find_maxima();              \
  }                                                                       \
  GROUP_KERNEL(quantize_groups_##suffix, 4, GroupLayoutParams) {          \
    GroupQuantizer<input>(params, gridDim.x - 1 - blockIdx.x).quantize(); \
  }

QUANTIZE_KERNELS(bfloat16, BFLOAT16)
QUANTIZE_KERNELS(float16, FLOAT16)
QUANTIZE_KERNELS(float32, FLOAT32)
