// The consumers' mainloop: multiplies a tile's stages as they arrive, and hands them back.
#pragma once

#include "gemm/block_scales.cuh"
#include "gemm/config.cuh"
#include "gemm/storage.cuh"

namespace gemm {

template <class Config>
class Mainloop {
 public:
  using Sums = typename Config::Sums;

  DEVICE Mainloop(const GemmParams& params, Storage<Config>& storage, const ClusterPlace& place, int tile_warp)
      : operands_(storage.operand_barriers, params.choice.stages),
        promotion_(storage, tile_warp),
        rows_(storage.first_stage(params) + kRowsOffset + Config::first_row(tile_warp) * BLOCK_K),
        columns_(Config::kFused
                     ? ptx::shared_address(storage.input(params))
                     : storage.first_stage(params) + kColumnsOffset + Config::first_column(tile_warp) * BLOCK_K) {
    // Every block of the plane writes into our stages, so lane i releases them to block i.
    is_releaser_ = ptx::lane_index() < place.plane_size;
    const u32 barrier = operands_.empty_barrier();
    to_peer_ = ptx::address_in_block(barrier, place.first_rank + (is_releaser_ ? ptx::lane_index() : 0)) - barrier;
  }

  // The tile has `rows` from the warpgroup's first one on. `on_issued` runs once its last MMA is under way.
  template <class Callback>
  DEVICE void warpgroup_multiply(Sums& sums, int k_blocks, int rows, Callback on_issued) {
    input_offset_ = 0;
    if constexpr (Config::kSkipsEmptyBlocks) {
      if (__builtin_expect(rows <= (Config::kRowBlocks - 1) * Config::kRowBlockStride, 0)) {
        clear(sums);
        return multiply_short<Config::kRowBlocks - 1>(sums, k_blocks, rows);
      }
    }
    if (!kClearsLate || k_blocks == 0) clear(sums);
    if constexpr (Config::kSummation == Summation::kFast) {
      multiply_unpromoted(sums, k_blocks, on_issued);
    } else {
      if constexpr (Config::kSummation == Summation::kOverlapped) {
        ROLLED
        for (; k_blocks >= kRunBlocks; k_blocks -= kRunBlocks) multiply_overlapped(sums);
      }
      multiply_promoted<kPartials>(sums, k_blocks);
      on_issued();
    }
  }

  DEVICE void skip(int k_blocks) { operands_.skip(k_blocks); }

 private:
  using Partial = float[Config::kMmaColumns / 2];
  using Multipliers = typename Promotion<Config>::Multipliers;
  static constexpr int kRowsOffset = Config::kSwapped ? Config::kABytes : 0;
  static constexpr int kColumnsOffset = Config::kSwapped ? 0 : Config::kABytes;
  static constexpr int kPartials = Config::kRowBlocks * Config::kColumnBlocks;
  static constexpr int kRunBlocks = Config::kRunBlocks;

  // The totals are first needed when the first MMA has finished, so they are cleared while it runs. The largest have no
  // registers to spare for that.
  static constexpr bool kClearsLate = Config::kSummation == Summation::kPromoted && sizeof(Sums) < 160 * sizeof(float);

  static DEVICE void clear(Sums& sums) {
    UNROLL
    for (auto& block : sums) {
      UNROLL
      for (float& sum : block) sum = 0;
      ptx::pin_registers(block);
    }
  }

  DEVICE void advance() {
    operands_.advance();
    input_offset_ += BLOCK_K;
  }

  DEVICE void release(u32 empty_barrier) const {
    if (is_releaser_) ptx::barrier_arrive_in_cluster(empty_barrier + to_peer_);
  }

  DEVICE void issue(Partial& target, int index, bool add) const {
    const u32 stage = operands_.stage() * Config::kStageBytes;
    const int row = index / Config::kColumnBlocks * Config::kRowBlockStride;
    const int column = index % Config::kColumnBlocks * Config::kMmaColumns;
    // The swizzle is a function of the address, so a fused input may start at any line. The seven lines after it fill
    // columns that are never stored.
    const ptx::MatrixDescriptor columns = columns_ + (Config::kFused ? input_offset_ : stage);
    ptx::warpgroup_mma_block(target, rows_ + stage + row * BLOCK_K, columns + column * BLOCK_K, add);
  }

  DEVICE void start_partial(Partial& partial, int index) const {
    ptx::pin_registers(partial);
    ptx::warpgroup_fence();
    issue(partial, index, false);
    ptx::warpgroup_commit();
  }

  template <int Pending, int Partials = kPartials>
  DEVICE void promote(Sums& sums, Partial& partial, int index, const Multipliers& scales, u32 empty_barrier) const {
    ptx::warpgroup_wait<Pending>();
    ptx::pin_registers(partial);
    if (index == Partials - 1) release(empty_barrier);
    const int row_block = index / Config::kColumnBlocks,
              first = index % Config::kColumnBlocks * Config::kMmaColumns / 2;
    UNROLL
    for (int i = 0; i < Config::kMmaColumns / 2; ++i) {
      float& total = sums[row_block][Config::place_of_sum(first + i)];
      total = scales.add(partial[i], total, i);
    }
  }

  // The tensor cores work for the other warpgroup while this one adds. That leaves no time for anything else between
  // two MMAs, so scales are read, and the next stage is awaited, while an MMA runs.
  template <int Partials>
  DEVICE void multiply_block(Sums& sums, int in_run, bool is_first, bool is_last, bool ends_run) {
    Partial partial;
    const u32 empty_barrier = operands_.empty_barrier();
    UNROLL
    for (int index = 0; index < Partials; ++index) {
      start_partial(partial, index);
      if (kClearsLate && Partials == kPartials && index == 0 && is_first) clear(sums);
      const Multipliers scales = promotion_.read(in_run, index);
      if (index == Partials - 1) {
        if (ends_run) promotion_.warp_release_run();
        advance();
        if (!is_last) operands_.wait_full();
      }
      promote<0, Partials>(sums, partial, index, scales, empty_barrier);
    }
  }

  template <int Partials>
  DEVICE void multiply_promoted(Sums& sums, int k_blocks) {
    if (k_blocks <= 0) return;
    operands_.wait_full();
    int block = 0;
    if constexpr (Config::kScalesBlocks && Config::kSummation == Summation::kPromoted) {
      ROLLED
      for (; block + kRunBlocks <= k_blocks; block += kRunBlocks) {
        UNROLL
        for (int i = 0; i < kRunBlocks; ++i) {
          const bool ends_run = i == kRunBlocks - 1;
          multiply_block<Partials>(sums, i, i == 0 && block == 0, ends_run && block + kRunBlocks == k_blocks, ends_run);
        }
      }
    }
    // With block scales, less than a run is left.
    ROLLED
    for (; block < k_blocks; ++block)
      multiply_block<Partials>(sums, block % kRunBlocks, block == 0, block + 1 >= k_blocks, block + 1 >= k_blocks);
  }

  // A branch between two MMAs would stall the tensor cores, so each count of row blocks has a loop of its own.
  template <int RowBlocks>
  DEVICE void multiply_short(Sums& sums, int k_blocks, int rows) {
    if constexpr (RowBlocks == 0) {
      pass_stages(k_blocks);
    } else if (rows > (RowBlocks - 1) * Config::kRowBlockStride) {
      multiply_promoted<RowBlocks * Config::kColumnBlocks>(sums, k_blocks);
    } else {
      multiply_short<RowBlocks - 1>(sums, k_blocks, rows);
    }
  }

  // A warpgroup that has no rows must still release its share of every barrier.
  DEVICE void pass_stages(int k_blocks) {
    ROLLED
    for (int block = 0; block < k_blocks; ++block, advance()) {
      if (block % kRunBlocks == 0) promotion_.wait_for_run(), promotion_.warp_release_run();
      operands_.wait_full();
      __syncwarp();  // A lane that came late could otherwise miss the stage's phase.
      release(operands_.empty_barrier());
    }
  }

  DEVICE void multiply_overlapped(Sums& sums) {
    constexpr int kSteps = kRunBlocks * kPartials;
    Partial partials[2];
    Multipliers scales;
    u32 previous = 0;
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int index = step % kPartials;
      if (index == 0) operands_.wait_full();
      start_partial(partials[step % 2], index);
      if (step == 0) promotion_.wait_for_run();
      // The previous block's promotion hides the latency of these loads.
      const auto next = promotion_.load(step / kPartials, index);
      if (step > 0) promote<1>(sums, partials[(step - 1) % 2], (step - 1) % kPartials, scales, previous);
      scales = next.multiplied();
      previous = operands_.empty_barrier();
      if (index == kPartials - 1) advance();
    }
    promotion_.warp_release_run();
    promote<0>(sums, partials[(kSteps - 1) % 2], kPartials - 1, scales, previous);
  }

  template <class Callback>
  DEVICE void multiply_unpromoted(Sums& sums, int k_blocks, Callback on_issued) {
    static_assert(Config::kColumnBlocks == 1);
    UNROLL
    for (auto& block : sums) ptx::pin_registers(block);
    u32 previous = 0;
    ROLLED
    for (int block = 0; block < k_blocks; ++block, advance()) {
      operands_.wait_full();
      ptx::warpgroup_fence();
      UNROLL
      for (int index = 0; index < kPartials; ++index) issue(sums[index], index, true);
      ptx::warpgroup_commit();
      ptx::warpgroup_wait<1>();
      if (block > 0) release(previous);
      previous = operands_.empty_barrier();
    }
    on_issued();
    ptx::warpgroup_wait<0>();
    UNROLL
    for (auto& block : sums) ptx::pin_registers(block);
    if (k_blocks > 0) release(previous);
  }

  Pipeline<MAX_STAGES> operands_;
  Promotion<Config> promotion_;
  ptx::MatrixDescriptor rows_, columns_;
  u32 input_offset_, to_peer_;
  bool is_releaser_;
};

}  // namespace gemm
