// The producer warp: walks the tiles, announces each to the other warps, and loads its operands.
#pragma once

#include "gemm/opening.cuh"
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
    if (params_.choice.log_cluster_m) {
      load_blocks<Shared::kB>(tile, release_block);
    } else if (params_.choice.log_cluster_n) {
      load_blocks<Shared::kA>(tile, release_block);
    } else {
      load_blocks<Shared::kNeither>(tile, release_block);
    }
  }

  DEVICE void warp_wait_until_released() {
    ROLLED
    for (int stage = 0; stage < params_.choice.stages; ++stage, operands_.advance()) operands_.wait_empty();
  }

 private:
  // Loads the box that starts at row `first` of a tile, of whose rows `rows` lie inside the operand.
  template <bool IsShared>
  DEVICE void load(u32 tile_address, const OperandMaps& maps, ptx::Box tile, int rows, int first, int box_rows,
                   bool is_gated, u64 policy) const {
    if (rows <= first) return;
    const TensorMap& map = rows - first < box_rows ? maps.edge : maps.whole;
    const auto issue = [&](auto box) {
      if constexpr (IsShared) {
        ptx::tma_multicast(tile_address + first * BLOCK_K, map, box, operands_.full_barrier(), pair_, policy);
      } else {
        ptx::tma_load(tile_address + first * BLOCK_K, map, box, operands_.full_barrier(), policy);
      }
    };
    const ptx::Box box{tile.column, tile.row + first, tile.group};
    is_gated ? issue(ptx::GatedBox(box)) : issue(box);
  }

  template <Shared Operand>
  DEVICE void load_blocks(const Tile& tile, int release_block) {
    constexpr bool kSharesA = Operand == Shared::kA, kSharesB = Operand == Shared::kB;
    const int a_box = params_.choice.tile_rows >> kSharesA, b_box = Config::tile_columns(params_) >> kSharesB;
    const Ragged<Config> ragged(params_);
    const int a_rows = ragged.a_rows(tile.m, tile.row_end, a_box),
              b_rows = ragged.b_rows(tile.n, tile.column_end, b_box);
    ROLLED
    for (int block = 0; block < tile.k_blocks; ++block, operands_.advance()) {
      const u32 stage = first_stage_ + operands_.stage() * Config::kStageBytes;
      const int k = (tile.first_block + block) * BLOCK_K;
      operands_.wait_empty();
      if (ptx::warp_elect()) {
        ptx::barrier_arrive_expecting(operands_.full_barrier(), (a_rows + b_rows) * BLOCK_K);
        load<kSharesB>(stage + Config::kABytes, params_.b_maps, {k, tile.n, tile.group * params_.b_group_step}, b_rows,
                       kSharesB ? half_ * b_box : 0, b_box, params_.gated, params_.choice.b_policy);
        load<kSharesA>(stage, params_.a_maps, {k, tile.m, tile.group * params_.a_group_step}, a_rows,
                       kSharesA ? half_ * a_box : 0, a_box, false, EVICT_NORMAL);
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

  // Without offsets to read, the first tile is worked out while the previous kernel finishes.
  if (Ragged<Config>(params).reads_offsets()) ptx::wait_for_previous_kernel();
  for (bool is_first = true;; is_first = false) {
    const Tile tile = scheduler.warp_next();
    const int release_block = scheduler.is_drained() ? max(tile.k_blocks - kReleaseLead, 0) : -1;
    if (is_first) opening.producer_wait();
    // The skinny schedule waits for memory, so it has time to spare. The others would lose what they gain.
    if (is_first && Config::kSwapped) announce(Tile::rehearsal(params));
    announce(tile);
    if (is_first) ptx::wait_for_previous_kernel();
    if (tile.k_blocks == Tile::kNone) break;
    loader.warp_load(tile, release_block);
  }
  ptx::let_next_kernel_start();

  // The other block of the plane still signals our barriers.
  if (place.plane_size > 1) loader.warp_wait_until_released();
}

}  // namespace gemm
