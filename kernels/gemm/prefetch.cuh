// What a block can fetch before its barriers exist, and before the previous kernel has finished.
#pragma once

#include "gemm/scheduler.cuh"
#include "ptx/tma.cuh"

namespace gemm {

// L2 is the point of coherence, so fetching weights into it is safe even while the previous kernel is writing them.
template <class Config>
DEVICE void warp_prefetch(const GemmParams& params, const ClusterPlace& place) {
  if (params.prefetch_blocks > 0) {
    const Tile tile = Scheduler<Config>(params, place).uniform_tile();
    const int row = tile.n + place.m * (Config::kTileN / 2), group = tile.group * params.b_group_step;
    ROLLED
    for (int block = 0; block < min(params.prefetch_blocks, tile.k_blocks); ++block) {
      if (ptx::warp_elect()) ptx::tma_prefetch_to_l2(params.b_map, {(tile.first_block + block) * BLOCK_K, row, group});
    }
  }
  if (!ptx::warp_elect()) return;
  if (params.k_blocks_per_plane > 0) {
    if constexpr (!Config::kFused) ptx::tma_prefetch_map(params.a_map);
    ptx::tma_prefetch_map(params.b_map);
    if (params.log_cluster_m ? params.n % (Config::kTileN / 2) : params.n % Config::kTileN) ptx::tma_prefetch_map(params.b_edge_map);
  }
  if (params.store == TMA_STORE) {
    ptx::tma_prefetch_map(params.out_map);
    if constexpr (Config::kTailColumns > 0) ptx::tma_prefetch_map(params.out_tail_map);
  }
}

}  // namespace gemm
