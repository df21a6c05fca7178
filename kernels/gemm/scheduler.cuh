// Which tiles a block computes, for dense, batched and grouped problems.
#pragma once

#include "gemm/ragged.cuh"
#include "offsets.cuh"
#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"

namespace gemm {

// A cluster is split_k planes, which share K. A plane is one block, or two that share an operand.
struct ClusterPlace {
  int m, n, plane, plane_size, first_rank;

  DEVICE explicit ClusterPlace(const GemmParams& params) {
    const int rank = ptx::cluster_rank(), log_plane_size = params.choice.log_cluster_m + params.choice.log_cluster_n;
    plane = rank >> log_plane_size;
    plane_size = 1 << log_plane_size;
    first_rank = plane << log_plane_size;
    n = (rank - first_rank) >> params.choice.log_cluster_m;
    m = rank & ((1 << params.choice.log_cluster_m) - 1);
  }

  // These give the plane's share of K. A group that is a slice has planes of its own.
  DEVICE int first_block(const GemmParams& params, int group = 0) const {
    const int index = plane + group * params.planes_per_group;
    return index * params.k_blocks_per_plane + min(index, params.longer_planes);
  }
  DEVICE int k_blocks(const GemmParams& params, int group = 0) const {
    return params.k_blocks_per_plane + (plane + group * params.planes_per_group < params.longer_planes);
  }
};

// This is the row of the weight that the tiles hold at a column. Gated tiles take runs from both halves in turn.
struct WeightRow {
  int index;
  int rows_left;  // This counts to the end of its half, and is not positive in the padding.

  DEVICE WeightRow(const GemmParams& params, u32 column) {
    const int in_half = params.gated ? column / (2 * GATE_RUN) * GATE_RUN + column % GATE_RUN : column;
    index = in_half + (params.gated && column & GATE_RUN ? params.result_columns : 0);
    rows_left = params.result_columns - in_half;
  }
};

struct Tile {
  static constexpr int kNone = -1;

  int m, n;
  int row_end;     // of the tile, or of its group if that comes first
  int column_end;  // of the result, of the group's part of it, or of a skinny tile
  int group;       // params.groups for the rows or columns past the last offset, which are zero
  int first_block;
  int k_blocks;  // kNone once the work is done

  // A rehearsal has no rows and no K. Its epilogue writes nothing, but leaves its code in the instruction cache.
  static DEVICE Tile rehearsal(const GemmParams& params) { return {.group = params.groups}; }
};

template <class Config>
class Scheduler {
 public:
  DEVICE Scheduler(const GemmParams& params, const ClusterPlace& place) : params_(params), place_(place) {}

  DEVICE Tile warp_next() {
    const Tile tile = ragged().cuts_result() ? warp_tile_of_part() : tile_of_stack();
    index_ += params_.choice.clusters;
    return tile;
  }

  // Whether warp_next has returned its last tile. Where groups cut the result, that is not known in advance.
  DEVICE bool is_drained() const { return index_ >= params_.cluster_tiles; }

  // Reads no memory, so it may run before the previous kernel has finished.
  DEVICE Tile uniform_tile() const {
    // Every load waits for the first tile, and a division takes longer than all the rest of this.
    if (index_ < params_.quick_tiles) {
      const u32 across = index_ * params_.band_reciprocal >> RECIPROCAL_BITS;
      return tile_at({index_ - across * params_.choice.band, across}, 0);
    }
    if (is_drained()) return {.k_blocks = Tile::kNone};
    const u32 tiles_per_group = params_.choice.cluster_tiles_m * params_.choice.cluster_tiles_n;
    const u32 group = params_.groups > 1 ? index_ / tiles_per_group : 0;
    const u32 index = index_ - group * tiles_per_group;
    return tile_at(locate<false>(index, params_.choice.cluster_tiles_m, params_.choice.cluster_tiles_n), group);
  }

 private:
  struct Position {
    u32 down, across;  // These count cluster tiles.
  };

  DEVICE Ragged<Config> ragged() const { return Ragged<Config>(params_); }

  DEVICE Tile tile_at(Position position, int group) const {
    return tile_at(position, group, 0, params_.m, params_.choice.tile_rows);
  }

  DEVICE Tile tile_at(Position position, int group, int row_begin, int row_end, int tile_rows) const {
    const int m = row_begin + ((position.down << params_.choice.log_cluster_m) + place_.m) * tile_rows;
    const int columns = Config::tile_columns(params_);
    const int n = ((position.across << params_.choice.log_cluster_n) + place_.n) * columns;
    return {.m = m,
            .n = n,
            .row_end = min(row_end, m + tile_rows),
            .column_end =
                Config::kSwapped ? min(params_.result_columns, (n + columns) >> params_.gated) : params_.result_columns,
            .group = group,
            .first_block = place_.first_block(params_, group),
            .k_blocks = place_.k_blocks(params_, group)};
  }

  // Bands of M are swept along N, back and forth, so that concurrent tiles and the next band find operands in L2.
  // A group's last tile is the short one. With `Rotates`, it does not fall to the same SMs in every round.
  template <bool Rotates>
  DEVICE Position locate(u32 index, u32 tiles_m, u32 tiles_n) const {
    const u32 band_height = params_.choice.band;
    const u32 band = tiles_m > band_height ? index / (band_height * tiles_n) : 0;
    const u32 top = band * band_height, height = min(band_height, tiles_m - top), in_band = index - top * tiles_n;
    const u32 step = height > 1 ? in_band / height : in_band;
    u32 down = in_band - step * height;
    if (Rotates && height > 1) down = (down + (index_ - down) / params_.choice.clusters) % height;
    return {top + down, band % 2 ? tiles_n - 1 - step : step};
  }

  // Tiles of about one height keep in step, so that the later reader of a weight still finds it in L2.
  DEVICE int even_tile_rows(int rows, u32 tiles_m) const {
    if (!Config::kSkipsEmptyBlocks || tiles_m == 1) return params_.choice.tile_rows;
    return (ceil_div(rows, ptx::kMmaRows) + tiles_m - 1) / tiles_m * ptx::kMmaRows;
  }

  // Each group has a matrix of results.
  DEVICE Tile tile_of_stack() const {
    Tile tile = uniform_tile();
    if (ragged().reads_offsets() && tile.k_blocks != Tile::kNone) {
      tile.first_block = ragged().blocks_before(tile.group);
      tile.k_blocks = ragged().blocks_before(tile.group + 1) - tile.first_block;
    }
    return tile;
  }

  // Each group has some rows, or some columns, of the result.
  DEVICE Tile warp_tile_of_part() {
    const auto tiles_in = [&](int length) { return ragged().tiles_down(length) * ragged().tiles_across(length); };
    u32 later_groups;
    while (!(later_groups = __ballot_sync(kAllLanes, index_ < window_.units_end))) {
      if (window_.next_group > params_.groups) return {.k_blocks = Tile::kNone};
      window_.warp_advance(params_.operands[OFFSETS], params_.groups, ragged().extent(), tiles_in, index_);
    }
    const int lane = __ffs(later_groups) - 1, group = window_.group_of(lane);
    const int begin = __shfl_sync(kAllLanes, window_.begin, lane), end = __shfl_sync(kAllLanes, window_.end, lane);
    const u32 tiles_m = ragged().tiles_down(end - begin), tiles_n = ragged().tiles_across(end - begin);
    const u32 first_tile = __shfl_sync(kAllLanes, window_.units_end, lane) - tiles_m * tiles_n;
    const Position position = locate<Config::kSkipsEmptyBlocks>(index_ - first_tile, tiles_m, tiles_n);
    Tile tile;
    if (ragged().cuts_rows()) {
      tile = tile_at(position, group, begin, end, even_tile_rows(end - begin, tiles_m));
    } else {
      tile = tile_at(position, group);
      tile.n += begin, tile.column_end = end;
    }
    if (group == params_.groups) tile.k_blocks = 0;
    return tile;
  }

  const GemmParams& params_;
  const ClusterPlace& place_;
  u32 index_ = ptx::cluster_index();
  GroupWindow window_;
};

}  // namespace gemm
