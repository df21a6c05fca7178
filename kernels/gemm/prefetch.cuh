// What a block can fetch before its barriers exist, and before the previous kernel has finished.
#pragma once

#include "gemm/scheduler.cuh"
#include "ptx/tma.cuh"

namespace gemm {

// L2 is the point of coherence, so fetching weights into it is safe even while the previous kernel is writing them.
template <class Config>
DEVICE void warp_prefetch(const GemmParams& params, const ClusterPlace& place) {
  const bool has_operands = params.k_blocks_per_plane > 0, loads_a = has_operands && !Config::kFused;
  if (loads_a && ptx::warp_elect()) ptx::tma_prefetch_map(params.a_maps.whole);
  if (params.choice.prefetch_blocks > 0) {
    const Tile tile = Scheduler<Config>(params, place).uniform_tile();
    ptx::Box box{tile.first_block * BLOCK_K, tile.n + place.m * Config::tile_columns(params) / 2,
                 tile.group * params.b_group_step};
    ROLLED
    for (int block = 0; block < min(params.choice.prefetch_blocks, tile.k_blocks); ++block, box.column += BLOCK_K) {
      if (!ptx::warp_elect()) continue;
      const TensorMap& map = params.b_maps.whole;
      params.gated ? ptx::tma_prefetch_to_l2(map, ptx::GatedBox(box)) : ptx::tma_prefetch_to_l2(map, box);
    }
  }
  if (!ptx::warp_elect()) return;
  if (loads_a) ptx::tma_prefetch_map(params.a_maps.edge);
  if (has_operands) {
    ptx::tma_prefetch_map(params.b_maps.whole);
    ptx::tma_prefetch_map(params.b_maps.edge);
  }
  if (params.store == TMA_STORE) {
    ptx::tma_prefetch_map(params.out_map);
    if constexpr (Config::kWarpgroupColumns % Config::kStripColumns) ptx::tma_prefetch_map(params.out_tail_map);
  }
}

}  // namespace gemm
