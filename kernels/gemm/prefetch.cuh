// What a block can fetch before its barriers exist, and before the previous kernel has finished.
#pragma once

#include "gemm/scheduler.cuh"
#include "ptx/tma.cuh"

namespace gemm {

// A deeper prefetch delays the first loads by as much as it saves later.
constexpr int kPrefetchBlocks = 3;

// L2 is the point of coherence, so fetching weights into it is safe even while the previous kernel is writing them.
template <class Config>
DEVICE void warp_prefetch_weights(const GemmParams& params, const ClusterPlace& place, const Tile& tile) {
  const int first_row = tile.n + place.m * Config::tile_columns(params) / 2;
  ptx::OperandBox box({tile.first_block * BLOCK_K, first_row, tile.group * params.b_group_step}, params.gated);
  ROLLED
  for (int block = 0; block < min(kPrefetchBlocks, tile.k_blocks); ++block, box.column += BLOCK_K) {
    if (ptx::warp_elect()) ptx::tma_prefetch_to_l2(params.b_maps.whole, box);
  }
}

template <class Config>
DEVICE void warp_prefetch(const GemmParams& params, const ClusterPlace& place) {
  const bool has_operands = params.k_blocks_per_plane > 0, loads_a = has_operands && !Config::kFused;
  if (loads_a && ptx::warp_elect()) ptx::tma_prefetch_map(params.a_maps.whole);
  if (!Ragged<Config>(params).reads_offsets()) {
    warp_prefetch_weights<Config>(params, place, Scheduler<Config>(params, place).uniform_tile());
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
