// Answers every question about the axis that groups cut. The mainloop asks none: it sees only tiles.
#pragma once

#include "params.h"
#include "ptx/common.cuh"

namespace gemm {

template <class Config>
class Ragged {
 public:
  DEVICE explicit Ragged(const GemmParams& params) : params_(params) {}

  DEVICE bool reads_offsets() const { return is_ragged(params_.grouping); }
  DEVICE bool cuts_rows() const { return params_.grouping == ALONG_M; }
  DEVICE bool cuts_columns() const { return params_.grouping == ALONG_N; }
  DEVICE bool cuts_result() const { return ::cuts_result(params_.grouping); }

  DEVICE int out_group(int group) const { return cuts_result() ? 0 : group; }

  // The next three are for groups that cut the result, of which one has `length` rows or columns. They count cluster
  // tiles, and the planner never pairs blocks along the ragged axis.
  DEVICE int extent() const { return cuts_rows() ? params_.m : params_.n; }
  DEVICE u32 tiles_down(int length) const {
    return cuts_rows() ? ceil_div(length, Config::kTileM) : params_.choice.cluster_tiles_m;
  }
  DEVICE u32 tiles_across(int length) const {
    return cuts_rows() ? params_.choice.cluster_tiles_n : ceil_div(length, Config::kTileN);
  }

  // Along K, groups.cu has padded each group to whole blocks, and has written offsets that count those.
  DEVICE int blocks_before(int group) const {
    return group > 0 ? reinterpret_cast<const int*>(params_.operands[OFFSETS].data)[group - 1] : 0;
  }

  // These return how many rows of each operand the producer loads for a tile that starts at `first`.
  DEVICE int a_rows(int first, int row_end, int box_rows) const {
    const int rows = Config::kFused ? 0 : max(row_end - first, 0);
    return cuts_rows() ? in_boxes(rows, box_rows) : rows;
  }
  DEVICE int b_rows(int first, int column_end, int box_rows) const {
    if (cuts_columns()) return in_boxes(min(column_end - first, Config::kTileN), box_rows);
    return min(max(params_.n - first, 0), Config::tile_columns(params_));
  }

 private:
  // Groups end anywhere, so no one edge would fit them all. Theirs is half a box, and the rows are rounded up.
  static DEVICE int in_boxes(int rows, int box_rows) {
    const int first = rows > box_rows ? box_rows : 0, edge = (box_rows + 1) / 2;
    return first + (rows - first > edge ? box_rows : edge);
  }

  const GemmParams& params_;
};

}  // namespace gemm
