// The epilogue of a selecting variant. It stores no results, but puts those that beat their row's floor on a shortlist.
#pragma once

#include "gemm/fragment.cuh"
#include "shortlist.cuh"

namespace gemm {

// These are a thread's scores in the upper or lower `Half` of a block of sixteen rows.
template <class Config, int Half>
class RowScores {
 public:
  using Block = float[Config::kWarpgroupColumns / 2];

  // The block's corner is at `m` and `n`. This asks for room on the list, but does not wait for the answer.
  DEVICE RowScores(const WarpTile<Config>& part, const Block& block, int m, int n)
      : block_(block),
        row_(m + ptx::lane_index() / 4 + 8 * Half),
        first_column_(n + ptx::lane_index() % 4 * 2),
        floor_(part.factors.floors[row_ - part.tile.m]) {
    const Shortlist& list = part.params.shortlist;
    const u32 inside = columns_inside(part.params.n);
    // A score that equals the floor's wins only from an earlier column. Nothing beats an earlier NaN.
    const bool loses_ties = keys::tie_breaker(first_column_ * list.column_step) < static_cast<u32>(floor_);
    const u32 rank = (floor_ >> 32) + loses_ties;
    float least = keys::score_of_rank(rank);
    if (list.best == 1) least = fmaxf(least, quad_maximum(inside));
    contenders_ = not_below(least) & (row_ >= part.tile.row_end || (loses_ties && rank == 0) ? 0 : inside);
    next_ = contenders_ && list.capacity ? atomicAdd(list.counts + row_, __popc(contenders_)) : 0;
  }

  DEVICE void submit(const Shortlist& list) {
    ROLLED
    for (; contenders_; contenders_ &= contenders_ - 1, ++next_) {
      const int index = __ffs(contenders_) - 1;
      const u64 key = keys::of(score_at(index), (first_column_ + index / 2 * 8 + index % 2) * list.column_step);
      if (next_ < list.capacity) {
        candidates_of(list, row_)[next_] = key;
      } else if (key > floor_) {
        insert_leader(list, row_, key);
      }
    }
  }

 private:
  static constexpr int kCount = Config::kWarpgroupColumns / 4;
  static_assert(!Config::kSwapped && kCount == 32);

  DEVICE float score(int index) const { return block_[Config::place_of_sum(index / 2 * 4 + 2 * Half + index % 2)]; }

  // Returns a bit for each score, as the next function does.
  DEVICE u32 columns_inside(int n) const {
    const int room = max(n - first_column_, 0), count = room / 8 * 2 + min(room % 8, 2);
    return count < kCount ? (1u << count) - 1 : ~0u;
  }

  // NaN is below nothing, and everything passes a limit of NaN.
  DEVICE u32 not_below(float least) const {
    u32 bits = 0;
    UNROLL
    for (int i = 0; i < kCount; ++i) ptx::set_bit_unless_less(bits, 1u << i, score(i), least);
    return bits;
  }

  // Four lanes share the row. This passes over NaN.
  DEVICE float quad_maximum(u32 inside) const {
    float maximum = __uint_as_float(~0u);
    if (inside == ~0u) {
      UNROLL
      for (int i = 0; i < kCount; i += 2) maximum = fmaxf(maximum, fmaxf(score(i), score(i + 1)));
    } else {
      UNROLL
      for (int i = 0; i < kCount; ++i) maximum = inside >> i & 1 ? fmaxf(maximum, score(i)) : maximum;
    }
    maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 1));
    return fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 2));
  }

  // Registers cannot be indexed at run time, so each bit of the index halves them.
  template <int First = 0, int Count = kCount>
  DEVICE float score_at(int index) const {
    if constexpr (Count == 1) {
      return score(First);
    } else {
      return ptx::choose(index & Count / 2, score_at<First + Count / 2, Count / 2>(index),
                         score_at<First, Count / 2>(index));
    }
  }

  const Block& block_;
  const int row_, first_column_;
  const u64& floor_;
  u32 contenders_, next_;
};

// This goes a piece at a time, so that the scales need few registers.
template <class Config>
DEVICE void scale_in_place(const WarpTile<Config>& part, float* sums, int block) {
  using Piece = Fragment<Config, 64>;
  UNROLL
  for (int first = 0; first < Config::kWarpgroupColumns / 2; first += Piece::kValues) {
    Piece piece(part, block, 2 * first);
    piece.scale([&](auto use) { use(sums + first, Piece::kValues); });
    UNROLL
    for (int i = 0; i < Piece::kValues; ++i) sums[first + Config::place_of_sum(i)] = piece.values[i];
  }
}

template <class Config>
DEVICE void warp_select(const WarpTile<Config>& part, typename Config::Sums& sums) {
  UNROLL
  for (int block = 0; block < Config::kRowBlocks; ++block) {
    const int m = part.tile.m + part.first_row + block * Config::kRowBlockStride, n = part.tile.n + part.first_column;
    if (m >= part.tile.row_end) return;
    scale_in_place(part, sums[block], block);
    RowScores<Config, 0> upper(part, sums[block], m, n);
    RowScores<Config, 1> lower(part, sums[block], m, n);
    upper.submit(part.params.shortlist);
    lower.submit(part.params.shortlist);
    __syncwarp();
  }
}

}  // namespace gemm
