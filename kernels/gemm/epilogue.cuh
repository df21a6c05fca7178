// Scales a warp's sums and stores them. Warps work alone, so no barrier is wider than a warp.
#pragma once

#include "gemm/store_masked.cuh"
#include "gemm/store_packed.cuh"
#include "gemm/store_strips.cuh"

namespace gemm {

template <class Config>
DEVICE void warp_store(const WarpTile<Config>& part, const typename Config::Sums& sums, char* buffer) {
  warp_wait_for_buffer();
  if (part.params.store == MASKED_STORE) {
    MaskedStore<Config>(part, buffer).warp_store(sums);
  } else if constexpr (Config::kSwapped) {
    warp_store_packed(part, sums);
  } else {
    StripStore<Config>(part, buffer).warp_store(sums);
  }
}

}  // namespace gemm
