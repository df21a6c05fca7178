// The producer warp: walks the tiles, announces each to the other warps, and loads its operands.
#pragma once

#include "gemm/opening.cuh"
#include "gemm/prefetch.cuh"
#include "gemm/storage.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"

namespace gemm {

// The next kernel may start once this many blocks of K are left to load. It then prefetches as memory would fall idle.
constexpr int kReleaseLead = 4;

// The two blocks of a plane need the same tile of one operand. Each loads half of it, for both.
enum class Shared { kNeither, kA, kB };

// All lanes run the loops, and one issues each load: the compiler then keeps the operands in uniform registers.
template <class Config>
class Loader {
 public:
  DEVICE Loader(const GemmParams& params, Storage<Config>& storage, const ClusterPlace& place)
      : params_(params),
        operands_(storage.operand_barriers, params.choice.stages),
        first_stage_(storage.first_stage(params)),
        half_(place.m + place.n),
        pair_(0b11 << place.first_rank) {}

  DEVICE void warp_load(const Tile& tile, int release_block) {
    if (params_.choice.log_cluster_m + params_.choice.log_cluster_n == 0) {
      load_blocks<Shared::kNeither>(tile, release_block);
    } else if (params_.choice.log_cluster_m) {
      load_blocks<Shared::kB>(tile, release_block);
    } else {
      load_blocks<Shared::kA>(tile, release_block);
    }
  }

  DEVICE void warp_wait_until_released() {
    ROLLED
    for (int stage = 0; stage < params_.choice.stages; ++stage, operands_.advance()) operands_.wait_empty();
  }

 private:
  // This is the part of an operand's tile that the block loads itself.
  template <bool IsShared>
  class Share {
   public:
    // The tile starts at `corner` of the operand and at `offset` of a stage, and has `rows` inside the operand.
    DEVICE Share(const OperandMaps& maps, ptx::Box corner, bool is_gated, u32 offset, int rows, int box_rows, int half)
        : first_(IsShared ? half * box_rows : 0),
          is_empty_(rows <= first_),
          map_(rows - first_ < box_rows ? maps.edge : maps.whole),
          offset_(offset + first_ * BLOCK_K),
          box_({corner.column, corner.row + first_, corner.group}, is_gated) {}

    DEVICE bool is_empty() const { return is_empty_; }
    DEVICE void advance() { box_.column += BLOCK_K; }

    DEVICE void load(u32 stage, u32 barrier, u16 pair, u64 policy) const {
      if constexpr (IsShared) {
        ptx::tma_multicast(stage + offset_, map_, box_, barrier, pair, policy);
      } else {
        ptx::tma_load(stage + offset_, map_, box_, barrier, policy);
      }
    }

   private:
    const int first_;
    const bool is_empty_;
    const TensorMap& map_;
    const u32 offset_;
    ptx::OperandBox box_;
  };

  // Each instruction of this loop waits for the one before it. A few branches would make it slower than a small tile's
  // MMAs, so everything is worked out before it.
  template <Shared Operand>
  DEVICE void load_blocks(const Tile& tile, int release_block) {
    constexpr bool kSharesA = Operand == Shared::kA, kSharesB = Operand == Shared::kB;
    constexpr bool kIsAlone = Operand == Shared::kNeither;  // Only a block of a pair can lie outside an operand.
    const int a_box = params_.choice.tile_rows >> kSharesA, b_box = Config::tile_columns(params_) >> kSharesB;
    const Ragged<Config> ragged(params_);
    const int a_rows = ragged.a_rows(tile.m, tile.row_end, a_box),
              b_rows = ragged.b_rows(tile.n, tile.column_end, b_box), k = tile.first_block * BLOCK_K;
    Share<kSharesA> a(params_.a_maps, {k, tile.m, tile.group * params_.a_group_step}, false, 0, a_rows, a_box, half_);
    Share<kSharesB> b(params_.b_maps, {k, tile.n, tile.group * params_.b_group_step}, params_.gated, Config::kABytes,
                      b_rows, b_box, half_);
    ROLLED
    for (int block = 0; block < tile.k_blocks; ++block, operands_.advance(), a.advance(), b.advance()) {
      const u32 stage = first_stage_ + operands_.stage() * Config::kStageBytes, barrier = operands_.full_barrier();
      operands_.wait_empty();
      if (ptx::warp_elect()) {
        ptx::barrier_arrive_expecting(barrier, (a_rows + b_rows) * BLOCK_K);
        if (kIsAlone || !b.is_empty()) b.load(stage, barrier, pair_, params_.choice.b_policy);
        if (!Config::kFused && (kIsAlone || !a.is_empty())) a.load(stage, barrier, pair_, EVICT_NORMAL);
      }
      if (block == release_block) ptx::let_next_kernel_start();
    }
  }

  const GemmParams& params_;
  Pipeline<MAX_STAGES> operands_;
  const u32 first_stage_;
  const int half_;  // of a shared tile, that this block loads
  const u16 pair_;
};

template <class Config>
DEVICE void warp_produce(const GemmParams& params, Storage<Config>& storage, const ClusterPlace& place,
                         const Opening<Config>& opening) {
  Loader<Config> loader(params, storage, place);
  Scheduler<Config> scheduler(params, place);
  Pipeline announcements(storage.announcement_barriers);
  const auto announce = [&](const Tile& tile) {
    announcements.wait_empty();
    if (ptx::lane_index() == 0) storage.announcements[announcements.stage()] = tile;
    announcements.warp_commit();
    announcements.advance();
  };

  // Unless it may still write the offsets, the first tile is worked out while the previous kernel finishes.
  if (Ragged<Config>(params).reads_offsets() && !params.choice.has_settled_offsets) ptx::wait_for_previous_kernel();
  for (bool is_first = true;; is_first = false) {
    const Tile tile = scheduler.warp_next();
    const int release_block = scheduler.is_drained() ? max(tile.k_blocks - kReleaseLead, 0) : -1;
    if (is_first) opening.producer_wait();
    // The skinny schedule waits for memory, so it has time to spare. The others would lose what they gain.
    if (is_first && Config::kSwapped) announce(Tile::rehearsal(params));
    announce(tile);
    if (is_first && params.choice.has_settled_offsets) warp_prefetch_weights<Config>(params, place, tile);
    if (is_first) ptx::wait_for_previous_kernel();
    if (tile.k_blocks == Tile::kNone) break;
    loader.warp_load(tile, release_block);
  }
  ptx::let_next_kernel_start();

  // The other block of the plane still signals our barriers.
  if (place.plane_size > 1) loader.warp_wait_until_released();
}

}  // namespace gemm
