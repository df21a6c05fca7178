// A warp's part of a tile, and where it lies in the result.
#pragma once

#include "floats.cuh"
#include "gemm/config.cuh"
#include "gemm/storage.cuh"

namespace gemm {

template <class Config>
struct WarpTile {
  const GemmParams& params;
  const TileFactors<Config>& factors;
  const Tile tile;
  const int first_row, first_column;  // of the MMA

  DEVICE WarpTile(const GemmParams& params, const TileFactors<Config>& factors, int tile_warp)
      : params(params),
        factors(factors),
        tile(factors.tile),
        first_row(Config::first_row(tile_warp) + tile_warp % 4 * SLAB_ROWS),
        first_column(Config::first_column(tile_warp)) {}

  DEVICE int out_group() const { return Ragged<Config>(params).out_group(tile.group); }

  DEVICE char* out_address(int m, int n) const {
    return const_cast<char*>(address_of(params.operands[OUT], out_group(), m, n));
  }

  // TMA clips at the edge of the array, but knows nothing of the edge of a group. Groups of columns never use it.
  DEVICE bool can_store_by_tma(int m) const {
    return (params.store == TMA_STORE) & (!Ragged<Config>(params).cuts_rows() | (m + SLAB_ROWS <= tile.row_end));
  }
};

}  // namespace gemm
