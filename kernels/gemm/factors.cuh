// The factor warp brings each tile's scales and bias into shared memory as float32, during the mainloop.
#pragma once

#include "epilogue_math.cuh"
#include "gemm/block_scales.cuh"
#include "gemm/storage.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/global.cuh"
#include "shortlist.cuh"

namespace gemm {

// Holds `Count` values of a factor, spread over the warp. Those outside the factor are zero, and are not read.
template <int Count>
class FactorRun {
 public:
  static DEVICE FactorRun down_rows(const OperandParams& factor, const Tile& tile, int row_end) {
    const int row = tile.m + ptx::lane_index();
    return FactorRun(factor, address_of(factor, tile.group, row, 0), 32 * factor.row_stride, row_end - row);
  }

  static DEVICE FactorRun across_columns(const GemmParams& params, const OperandParams& factor, const Tile& tile,
                                         bool is_read) {
    const WeightRow row(params, tile.n + ptx::lane_index());
    return FactorRun(factor, address_of(factor, tile.group, 0, row.index), (32 >> params.gated) * factor.column_stride,
                     is_read ? row.rows_left * (1 << params.gated) : 0);
  }

  DEVICE void warp_store(float* values) const {
    UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const int index = 32 * i + ptx::lane_index();
      if (index < Count) values[index] = widen(bits_[i], dtype_);
    }
  }

 private:
  // The lane takes every 32nd of the next `room` values, which lie `step` bytes apart from `address` on.
  DEVICE FactorRun(const OperandParams& factor, const char* address, i64 step, int room) : dtype_(factor.dtype) {
    UNROLL
    for (int i = 0; i < kPerLane; ++i) bits_[i] = 32 * i < room ? __float_as_uint(factor.value) : 0;
    if (!factor.data) return;
    const auto load_all = [&](auto stored) {
      UNROLL
      for (int i = 0; i < kPerLane; ++i, address += step)
        ptx::load_if<decltype(stored)>(32 * i < room, address, bits_[i]);
    };
    dtype_ == FLOAT32 ? load_all(u32{}) : load_all(u16{});
  }

  static constexpr int kPerLane = ceil_div(Count, 32);
  u32 bits_[kPerLane];
  DType dtype_;
};

// The epilogue waits for each load of the residual, so it should at least find them in L2.
template <class Config>
DEVICE void warp_prefetch_residual(const GemmParams& params, const Tile& tile) {
  constexpr int kLineBytes = 128;
  const OperandParams& residual = params.operands[RESIDUAL];
  const int size = element_bytes(residual.dtype), n = tile.n >> params.gated;
  if (residual.column_stride != size) return;
  const int bytes = min(Config::kTileN >> params.gated, params.result_columns - n) * size;
  ROLLED
  for (int row = tile.m + ptx::lane_index(); row < tile.row_end; row += 32) {
    const char* start = address_of(residual, tile.group, row, n);
    ROLLED
    for (int offset = 0; offset < bytes; offset += kLineBytes) ptx::prefetch_to_l2(start + offset);
  }
}

// A floor that L1 has kept for a while is only lower than it could be.
template <class Config>
DEVICE void warp_load_floors(const GemmParams& params, const Tile& tile, TileFactors<Config>& factors) {
  ROLLED
  for (int row = ptx::lane_index(); row < tile.row_end - tile.m; row += 32)
    ptx::copy_pair(ptx::shared_address(&factors.floors[row]), floor_of(params.shortlist, tile.m + row));
  ptx::wait_for_copies();
}

// `on_tile(tile)` comes first, because the tile's factors must wait for the previous tile's epilogue.
template <class Config, class Callback>
DEVICE void warp_load_tile_factors(const GemmParams& params, Storage<Config>& storage, Callback on_tile) {
  using Rows = FactorRun<Config::kTileM>;
  using Columns = FactorRun<Config::kTileN>;
  Pipeline announcements(storage.announcement_barriers);
  Pipeline slots(storage.factor_barriers);
  ptx::wait_for_previous_kernel();
  if (ptx::lane_index() < Config::kTeams)
    storage.factors[ptx::lane_index()].result_multiplier = result_multiplier(params);
  for (;; announcements.advance(), slots.advance()) {
    announcements.wait_full();
    const Tile& tile = storage.announcements[announcements.stage()];
    if (tile.k_blocks == Tile::kNone) return;
    on_tile(tile);

    TileFactors<Config>& factors = storage.factors[slots.stage()];
    const Columns bias = Columns::across_columns(params, params.operands[BIAS], tile, tile.group != params.groups);
    if constexpr (Config::kScalesBlocks) {
      slots.wait_empty();
    } else {
      const bool is_read = tile.k_blocks > 0;  // An empty sum is zero whatever the scales hold.
      const Rows scale_a =
          Rows::down_rows(params.operands[SCALE_A], tile, is_read && !Config::kFused ? tile.row_end : 0);
      const Columns scale_b = Columns::across_columns(params, params.operands[SCALE_B], tile, is_read);
      slots.wait_empty();
      if constexpr (!Config::kFused) scale_a.warp_store(factors.scale_a);
      scale_b.warp_store(factors.scale_b);
    }
    bias.warp_store(factors.bias);
    if constexpr (Config::kSelects) warp_load_floors(params, tile, factors);
    if (ptx::lane_index() == 0) factors.tile = tile;
    slots.warp_commit();
    if (!Config::kSelects && has(params, RESIDUAL)) warp_prefetch_residual<Config>(params, tile);
    announcements.warp_release();
  }
}

template <class Config>
DEVICE void warp_load_factors(const GemmParams& params, Storage<Config>& storage) {
  if constexpr (Config::kScalesBlocks) {
    ScaleLoader<Config> scales(params, storage);
    warp_load_tile_factors(params, storage, [&](const Tile& tile) { scales.warp_load(tile); });
  } else {
    warp_load_tile_factors(params, storage, [](const Tile&) {});
  }
}

}  // namespace gemm
