// Scales a warp's sums and stores them. Warps work alone, so no barrier is wider than a warp.
#pragma once

#include "gemm/select.cuh"
#include "gemm/store_packed.cuh"
#include "gemm/store_pieces.cuh"
#include "gemm/store_strips.cuh"

namespace gemm {

template <class Config>
DEVICE void warp_store(const WarpTile<Config>& part, typename Config::Sums& sums, char* buffer) {
  const bool is_rolled = part.params.finish == ROLLED_FINISH;
  if constexpr (Config::kSelects) {
    warp_select(part, sums);
  } else if constexpr (Config::kSwapped) {
    __builtin_expect(is_rolled, 0) ? warp_store_pieces(part, sums, buffer) : warp_store_packed(part, sums);
  } else {
    warp_wait_for_buffer();
    StripStore<Config> strips(part, buffer);
    if (__builtin_expect(strips.is_bare(), 1)) return strips.warp_store_bare(sums);
    __builtin_expect(is_rolled, 0) ? warp_store_pieces(part, sums, buffer) : strips.warp_store(sums);
  }
}

}  // namespace gemm
