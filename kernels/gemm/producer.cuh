// The producer warp: walks the tiles, announces each to the other warps, and loads its operands.
#pragma once

#include "gemm/storage.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"

namespace gemm {

// This block's part of an operand tile. Blocks that need the same tile each load a slice and multicast it.
struct OperandSlice {
  int first_row;
  u16 ranks;
  bool is_shared;

  template <class Config>
  static DEVICE OperandSlice of_a(const GemmParams& params, const ClusterPlace& place) {
    u32 ranks = 0;
    ROLLED
    for (int n = 0; n < 1 << params.log_cluster_n; ++n) ranks |= 1 << (n << params.log_cluster_m);
    return {place.n * (Config::kTileM >> params.log_cluster_n), static_cast<u16>(ranks << (place.first_rank + place.m)),
            params.log_cluster_n > 0};
  }

  template <class Config>
  static DEVICE OperandSlice of_b(const GemmParams& params, const ClusterPlace& place) {
    const u32 ranks = (1 << (1 << params.log_cluster_m)) - 1;
    return {place.m * (Config::kTileN >> params.log_cluster_m),
            static_cast<u16>(ranks << (place.first_rank + (place.n << params.log_cluster_m))),
            params.log_cluster_m > 0};
  }

  DEVICE void load(u32 tile_address, const TensorMap& map, ptx::Box tile, u32 barrier, u64 policy) const {
    const u32 target = tile_address + first_row * BLOCK_K;
    const ptx::Box box{tile.column, tile.row + first_row, tile.group};
    if (is_shared) {
      ptx::tma_multicast(target, map, box, barrier, ranks, policy);
    } else {
      ptx::tma_load(target, map, box, barrier, policy);
    }
  }
};

// L2 is the point of coherence, so this is safe even while the previous kernel is writing b.
template <class Config>
DEVICE void prefetch_first_weights(const GemmParams& params, const ClusterPlace& place) {
  const Tile tile = Scheduler<Config>(params, place).uniform_tile();
  const int row = tile.n + OperandSlice::of_b<Config>(params, place).first_row;
  ROLLED
  for (int block = 0; block < min(params.prefetch_blocks, tile.k_blocks); ++block) {
    ptx::tma_prefetch_to_l2(params.b_map,
                            {(tile.first_block + block) * BLOCK_K, row, tile.group * params.b_group_step});
  }
}

template <class Config>
DEVICE void warp_produce(const GemmParams& params, Storage<Config>& storage, const ClusterPlace& place) {
  const OperandSlice a = OperandSlice::of_a<Config>(params, place), b = OperandSlice::of_b<Config>(params, place);
  const u32 first_stage = storage.first_stage(params);
  Scheduler<Config> scheduler(params, place);
  Pipeline announcements(storage.announcement_barriers);
  Pipeline operands(storage.operand_barriers, params.stages);  // moves only in the elected lane

  // Without offsets to read, the first tile is worked out while the previous kernel finishes.
  if (params.offsets) ptx::wait_for_previous_kernel();
  for (bool is_first = true;; is_first = false) {
    const Tile tile = scheduler.warp_next();
    announcements.wait_empty();
    if (ptx::lane_index() == 0) storage.announcements[announcements.stage()] = tile;
    announcements.warp_commit();
    announcements.advance();
    if (is_first) ptx::wait_for_previous_kernel();
    if (tile.k_blocks == Tile::kNone) break;

    const int release_block = scheduler.is_drained() ? max(tile.k_blocks - params.release_lead, 0) : -1;
    if (ptx::warp_elect()) {
      ROLLED
      for (int block = 0; block < tile.k_blocks; ++block, operands.advance()) {
        const u32 stage = first_stage + operands.stage() * Config::kStageBytes, full = operands.full_barrier();
        const int k = (tile.first_block + block) * BLOCK_K;
        operands.wait_empty();
        ptx::barrier_arrive_expecting(full, Config::kStageBytes);
        b.load(stage + Config::kABytes, params.b_map, {k, tile.n, tile.group * params.b_group_step}, full,
               params.b_policy);
        a.load(stage, params.a_map, {k, tile.m, tile.group * params.a_group_step}, full, EVICT_NORMAL);
        if (block == release_block) ptx::let_next_kernel_start();
      }
    }
    __syncwarp();
  }
  ptx::let_next_kernel_start();

  // The other blocks of the plane still signal our barriers: stay until they have released every stage.
  if (place.plane_size > 1 && ptx::warp_elect()) {
    ROLLED
    for (int stage = 0; stage < params.stages; ++stage, operands.advance()) operands.wait_empty();
  }
}

}  // namespace gemm
