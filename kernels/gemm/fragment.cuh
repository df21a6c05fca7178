// Sixteen of the MMA's rows by `Columns` of its columns, in one warp's registers, on their way from sums to results.
#pragma once

#include "epilogue_math.cuh"
#include "gemm/warp_tile.cuh"
#include "ptx/global.cuh"

namespace gemm {

// An absent bias is minus zero, so adding it changes nothing, and straight-line code may do that to save the branch.
enum class Bias { kIfGiven, kAlways, kNever };

template <class Config, int Columns>
class Fragment {
 public:
  static constexpr int kValues = Columns / 2;

  int m, n;           // This is its corner in the result.
  int width;          // It spans this many of the result's columns.
  int rows, columns;  // This much of it lies inside the result.
  float values[kValues] = {};

  // It starts at `column` of the warp's row block `block`. Only `length` of its columns need belong to the warp.
  DEVICE Fragment(const WarpTile<Config>& part, int block, int column, int length = Columns)
      : part_(part),
        params_(part.params),
        down_(part.first_row + block * Config::kRowBlockStride),
        across_(part.first_column + column) {
    m = part.tile.m + (Config::kSwapped ? across_ : down_);
    n = (part.tile.n + (Config::kSwapped ? down_ : across_)) >> params_.gated;
    width = (Config::kSwapped ? SLAB_ROWS : length) >> params_.gated;
    rows = min(Config::kSwapped ? length : SLAB_ROWS, part.tile.row_end - m);
    columns = min(width, part.tile.column_end - n);
  }

  // Sets the values to sum * scale_b * scale_a + bias. `with_sums(use)` calls `use(sums, count)`, so a caller that must
  // branch to reach its registers gets the first product for that price.
  template <Bias Adds = Bias::kIfGiven, class WithSums>
  DEVICE void scale(WithSums with_sums) {
    const TileFactors<Config>& factors = part_.factors;
    if constexpr (!Config::kScalesBlocks)
      combine<Config::kSwapped>(factors.scale_b, [](float, float scale) { return scale; });
    with_sums([&](const float* sums, int count) {
      UNROLL
      for (int i = 0; i < kValues; ++i) {
        const float sum = i < count ? sums[Config::place_of_sum(i)] : 0;
        values[i] = Config::kScalesBlocks || i >= count ? sum : times(sum, values[i]);
      }
    });
    if constexpr (!Config::kScalesBlocks)
      combine<!Config::kSwapped>(factors.scale_a, [](float y, float scale) { return times(y, scale); });
    if (Adds == Bias::kAlways || (Adds == Bias::kIfGiven && has(params_, BIAS)))
      combine<Config::kSwapped>(factors.bias, [](float y, float bias) { return plus(y, bias); });
  }

  // Applies a function to the values of the gate's runs, or to the others.
  template <bool OfGate, class Function>
  DEVICE void apply(Function function) {
    UNROLL
    for (int i = 0; i < kValues; ++i) {
      if (!(i & kToPartner) == OfGate) values[i] = function(values[i]);
    }
  }

  // The products move to where the values of a fragment of half the width would be.
  DEVICE void gate() {
    UNROLL
    for (int i = 0; i < kValues; ++i) {
      if (!(i & kToPartner))
        values[Config::kSwapped ? i : i / 8 * 4 + i % 4] = times(values[i], values[i + kToPartner]);
    }
  }

  // Applies whatever activation, gate and residual the call has.
  DEVICE void finish() {
    activate(params_, [&](auto function) { apply<true>(function); });
    if (params_.gated) {
      gate();
    } else {
      activate(params_, [&](auto function) { apply<false>(function); });
    }
    if (!has(params_, RESIDUAL)) return;
    !Config::kSwapped&& params_.has_paired_residual ? add_paired_residual() : add_strided_residual();
  }

  DEVICE void add_paired_residual() {
    const OperandParams& residual = params_.operands[RESIDUAL];
    u32 bits[kValues] = {};
    const auto add = [&](int first, int count, auto value_at) {
      UNROLL
      for (int i = first; i < min(first + count, kValues); ++i) values[i] = plus(values[i], value_at(i));
    };
    if (residual.dtype == FLOAT32) {
      UNROLL
      for (int first = 0; first < kValues; first += kLoads) {
        const auto load = [&](int i, const char* address, bool is_inside) {
          ptx::load_if(is_inside, address, bits[i], bits[i + 1]);
        };
        visit<8>(residual, load, first, first + kLoads);
        add(first, kLoads, [&](int i) { return widen(bits[i], FLOAT32); });
      }
      return;
    }
    UNROLL
    for (int first = 0; first < kValues; first += 2 * kLoads) {
      const auto load = [&](int i, const char* address, bool is_inside) {
        ptx::load_if<u32>(is_inside, address, bits[i]);
      };
      visit<4>(residual, load, first, first + 2 * kLoads);
      if (residual.dtype == BFLOAT16) {
        add(first, 2 * kLoads,
            [&](int i) { return __uint_as_float(i % 2 ? bits[i - 1] & 0xFFFF0000 : bits[i] << 16); });
      } else {
        add(first, 2 * kLoads, [&](int i) { return widen(bits[i & ~1] >> i % 2 * 16, FLOAT16); });
      }
    }
  }

  // Rounds the values to 16-bit 8x8 matrices, upper then lower.
  template <DType Type, int Count>
  DEVICE void pack_as(u32 (&matrices)[Count]) const {
    UNROLL
    for (int i = 0; i < Count; ++i) matrices[i] = Packer<Type>{}(values[2 * i], values[2 * i + 1]);
  }

  template <int Count>
  DEVICE void pack(u32 (&matrices)[Count]) const {
    params_.operands[OUT].dtype == BFLOAT16 ? pack_as<BFLOAT16>(matrices) : pack_as<FLOAT16>(matrices);
  }

  // Calls `use(i, address, is_inside)` for the values from `first` to before `end`, with their elements of an operand
  // of the result's shape. With PairBytes, the operand's rows are contiguous, and only the first of each pair is
  // visited.
  template <int PairBytes = 0, class Use>
  DEVICE void visit(const OperandParams& operand, Use use, int first = 0, int end = kValues) const {
    const int down = ptx::lane_index() / 4, across = ptx::lane_index() % 4 * 2;
    const int row = Config::kSwapped ? across : down, column = Config::kSwapped ? down : across;
    char* const corner = const_cast<char*>(address_of(operand, part_.out_group(), m + row, n + column));
    const i64 column_stride = PairBytes ? PairBytes / 2 : operand.column_stride;
    UNROLL
    for (int i = 0; i < kValues; i += PairBytes ? 2 : 1) {
      const int lower = i / 2 % 2 * 8, further = i / 4 * 8 + i % 2;
      const int rows_on = Config::kSwapped ? further : lower, columns_on = Config::kSwapped ? lower : further;
      if (i < first || i >= end) continue;
      use(i, corner + rows_on * operand.row_stride + columns_on * column_stride,
          rows_on < rows - row && columns_on < columns - column);
    }
  }

 private:
  // When gated, a value's partner in the other half lies GATE_RUN further along N, which is this many registers on.
  static constexpr int kToPartner = Config::kSwapped ? 2 : 4;
  // This many registers hold loads of the residual at once.
  static constexpr int kLoads = sizeof(typename Config::Sums) > 128 * sizeof(float) ? 8 : 16;

  // Replaces each value by a function of it and of its factor, which runs down the MMA's rows or across them.
  template <bool RunsDown, class Function>
  DEVICE void combine(const float* factor, Function function) {
    const int lane = ptx::lane_index();
    UNROLL
    for (int i = 0; i < kValues; i += 2) {
      float2 pair;
      if constexpr (RunsDown) {
        pair.x = pair.y = factor[down_ + lane / 4 + i % 4 * 4];
      } else {
        pair = *reinterpret_cast<const float2*>(factor + across_ + i / 4 * 8 + lane % 4 * 2);
      }
      values[i] = function(values[i], pair.x);
      values[i + 1] = function(values[i + 1], pair.y);
    }
  }

  DEVICE void add_strided_residual() {
    const OperandParams& residual = params_.operands[RESIDUAL];
    u32 bits[kValues] = {};
    visit(residual, [&](int i, const char* address, bool is_inside) {
      ptx::load_if<u32>(is_inside && residual.dtype == FLOAT32, address, bits[i]);
      ptx::load_if<u16>(is_inside && residual.dtype != FLOAT32, address, bits[i]);
    });
    UNROLL
    for (int i = 0; i < kValues; ++i) values[i] = plus(values[i], widen(bits[i], residual.dtype));
  }

  const WarpTile<Config>& part_;
  const GemmParams& params_;
  const int down_, across_;  // This is its corner in the tile, in the MMA's terms.
};

}  // namespace gemm
