// Finds each row's best scores, among all of them or on its shortlist. They are results, or the next pass's floor.
#include "ptx/dependent_launch.cuh"
#include "shortlist.cuh"

namespace {

constexpr int kBatch = 8, kRoom = MAX_BEST + 32 * kBatch, kPerLane = kRoom / 32;

// A warp gathers keys in shared memory, and drops all but the best whenever another batch might not fit.
class Selection {
 public:
  DEVICE Selection(u64* room, int best) : room_(room), best_(best) {}

  // Offers `key_at(index)` below `end`. The warp takes every `sharers`-th batch, from its own on.
  template <class KeyAt>
  DEVICE void warp_offer(int end, int sharer, int sharers, KeyAt key_at) {
    ROLLED
    for (int first = sharer * 32 * kBatch; first < end; first += sharers * 32 * kBatch) {
      u64 batch[kBatch];
      UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] = key_at(min(first + 32 * i + ptx::lane_index(), end - 1));
      if (count_ > kRoom - 32 * kBatch) warp_shrink();
      UNROLL
      for (int i = 0; i < kBatch; ++i) warp_keep(batch[i], first + 32 * i + ptx::lane_index() < end);
    }
  }

  // Leaves the best keys at the start of the room, in any order, and zeros if there were too few.
  DEVICE void warp_finish() {
    if (count_ > best_) warp_shrink();
    for (int index = count_ + ptx::lane_index(); index < best_; index += 32) room_[index] = 0;
    __syncwarp();
  }

 private:
  DEVICE void warp_keep(u64 key, bool is_offered) {
    const bool is_kept = is_offered && key >= least_;
    const u32 keepers = __ballot_sync(kAllLanes, is_kept);
    if (is_kept) room_[count_ + __popc(keepers & (1u << ptx::lane_index()) - 1)] = key;
    count_ += __popc(keepers);
  }

  // Builds the cut bit by bit, from the highest in which keys differ. Keys are distinct, so some cut is exact.
  DEVICE void warp_shrink() {
    __syncwarp();
    u64 held[kPerLane], differing = 0;
    const u64 model = room_[0];
    UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const bool is_held = 32 * i + ptx::lane_index() < count_;
      held[i] = is_held ? room_[32 * i + ptx::lane_index()] : 0;
      differing |= is_held ? held[i] ^ model : 0;
    }
    differing = u64{__reduce_or_sync(kAllLanes, static_cast<u32>(differing >> 32))} << 32 |
                __reduce_or_sync(kAllLanes, static_cast<u32>(differing));
    least_ = model & ~differing;
    ROLLED
    while (differing && count_ > best_) {
      const u64 bit = 1ull << 63 - __clzll(differing);
      differing ^= bit;
      int above = 0;
      UNROLL
      for (u64 key : held) above += key >= (least_ | bit);
      above = __reduce_add_sync(kAllLanes, above);
      if (above >= best_) least_ |= bit, count_ = above;
    }
    __syncwarp();
    count_ = 0;
    UNROLL
    for (u64 key : held) warp_keep(key, true);
  }

  u64* const room_;
  const int best_;
  int count_ = 0;
  u64 least_ = 1;
};

DEVICE void write_result(const SelectParams& params, i64 index, u64 key) {
  params.values[index] = keys::score(key);
  if (params.index_dtype == INT64) {
    reinterpret_cast<i64*>(params.indices)[index] = keys::column(key);
  } else {
    reinterpret_cast<int*>(params.indices)[index] = keys::column(key);
  }
}

// A key's place is the number of keys above it.
DEVICE void write_results(const SelectParams& params, int row, const u64* best, int first, int step) {
  const int count = params.list.best;
  ROLLED
  for (int index = first; index < count; index += step) {
    const u64 key = best[index];
    int place = 0;
    for (int other = 0; other < count; ++other) place += best[other] > key;
    write_result(params, i64{row} * count + place, key);
  }
}

// The next pass sees these scores again, so it is sure to find enough above a floor just below the least of them.
DEVICE void restart_shortlist(const Shortlist& list, int row, const u64* best, int first, int step) {
  if (first >= list.best) return;
  u64 least = best[0];
  for (int other = 1; other < list.best; ++other) least = min(least, best[other]);
  for (int place = first; place < list.best; place += step)
    leaders_of(list, row)[place] = keys::placeholder_below(least);
  if (first == 0) list.counts[row] = 0;
}

}  // namespace

// The threads of blockDim.x share a row. That is one warp, or the whole block.
extern "C" __global__ __launch_bounds__(SELECT_THREADS) void select_best(const __grid_constant__ SelectParams params) {
  __shared__ u64 rooms[SELECT_THREADS / 32][kRoom];
  const Shortlist& list = params.list;
  const int row = blockIdx.x * blockDim.y + threadIdx.y, sharer = threadIdx.x / 32, sharers = blockDim.x / 32;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (row >= params.rows) return;

  Selection selection(rooms[threadIdx.y + sharer], list.best);
  if (params.scores) {
    const float* scores = params.scores + row * params.pitch;
    selection.warp_offer(params.columns, sharer, sharers,
                         [&](int column) { return keys::of(scores[column], column * list.column_step); });
  } else {
    const u64* listed = leaders_of(list, row);
    selection.warp_offer(list.best + min(list.counts[row], list.capacity), sharer, sharers,
                         [&](int index) { return listed[index] & keys::kIsReal ? listed[index] : 0; });
  }
  selection.warp_finish();
  if (sharers > 1) {
    __syncthreads();
    if (sharer == 0) {
      selection.warp_offer((sharers - 1) * list.best, 0, 1,
                           [&](int index) { return rooms[1 + index / list.best][index % list.best]; });
      selection.warp_finish();
    }
    __syncthreads();
  }
  if (params.values) {
    write_results(params, row, rooms[threadIdx.y], threadIdx.x, blockDim.x);
  } else {
    restart_shortlist(list, row, rooms[threadIdx.y], threadIdx.x, blockDim.x);
  }
}

// A single best score is its row's one leader. Without results to write, this clears it.
extern "C" __global__ __launch_bounds__(SELECT_THREADS) void select_single(
    const __grid_constant__ SelectParams params) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (row >= params.rows) return;
  if (params.values) {
    write_result(params, row, *leaders_of(params.list, row));
  } else {
    *leaders_of(params.list, row) = 0;
  }
}
