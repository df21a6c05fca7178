// Stores 16-bit results under the skinny schedule, straight from registers.
#pragma once

#include "gemm/fragment.cuh"
#include "ptx/global.cuh"
#include "ptx/matrix.cuh"

namespace gemm {

// The sums are transposed. Turned back, four lanes hold eight columns of a row, in each of two matrices.
template <class Config, int First, int Rows>
class PackedStore {
 public:
  DEVICE explicit PackedStore(const WarpTile<Config>& part)
      : part_(part), params_(part.params), strip_(part, 0, First) {}

  DEVICE void warp_store(const typename Config::Sums& sums) {
    static_assert(Config::kRowBlocks == 1);
    strip_.scale([&](auto use) { use(sums[0] + First / 2, Rows / 2); });
    if (params_.finish == ACTIVATED_FINISH) {
      with_activation<QuickFunctions>(params_.activation, [&](auto function) {
        strip_.template apply<true>(function);
        params_.gated ? strip_.gate() : strip_.template apply<false>(function);
      });
    } else if (params_.finish == ADDED_FINISH) {
      add_residual();
    }
    u32 matrices[Rows / 4];
    strip_.pack(matrices);
    params_.gated ? store_left(matrices) : store_both(matrices);
  }

 private:
  // Calls `use(i, address, is_inside)` for the lane's row in each pair of matrices, at `column` of the strip.
  template <class Use>
  DEVICE void visit(const OperandParams& operand, int column, Use use) const {
    const int row = ptx::lane_index() / 4, rows = column < strip_.columns ? strip_.rows - row : 0;
    char* address = const_cast<char*>(address_of(operand, part_.out_group(), strip_.m + row, strip_.n + column));
    UNROLL
    for (int i = 0; i < Rows / 8; ++i, address += 8 * operand.row_stride) use(i, address, 8 * i < rows);
  }

  // A 16-bit residual comes the opposite way to the results.
  DEVICE void add_residual() {
    const OperandParams& residual = params_.operands[RESIDUAL];
    u32 matrices[Rows / 4] = {};
    UNROLL
    for (int half = 0; half < 2; ++half) {
      visit(residual, 8 * half + ptx::lane_index() % 4 * 2, [&](int i, const char* address, bool is_inside) {
        ptx::load_if<u32>(is_inside, address, matrices[2 * i + half]);
      });
    }
    UNROLL
    for (u32& matrix : matrices) matrix = ptx::warp_transpose_matrix(matrix);
    const auto add = [&](DType dtype) {
      UNROLL
      for (int i = 0; i < Rows / 2; ++i)
        strip_.values[i] = plus(strip_.values[i], widen(matrices[i / 2] >> i % 2 * 16, dtype));
    };
    residual.dtype == BFLOAT16 ? add(BFLOAT16) : add(FLOAT16);
  }

  // Neighbours trade halves, so that each stores four columns.
  DEVICE void store_both(u32 (&matrices)[Rows / 4]) const {
    const int lane = ptx::lane_index();
    const bool is_odd = lane % 2;
    UNROLL
    for (u32& matrix : matrices) matrix = ptx::warp_transpose_matrix(matrix);
    visit(params_.operands[OUT], lane % 2 * 8 + lane / 2 % 2 * 4, [&](int i, char* address, bool is_inside) {
      const u32 left = matrices[2 * i], right = matrices[2 * i + 1];
      const u32 received = __shfl_xor_sync(kAllLanes, is_odd ? left : right, 1);
      ptx::store_if(is_inside, address, uint2{is_odd ? received : left, is_odd ? right : received});
    });
  }

  DEVICE void store_left(const u32 (&matrices)[Rows / 4]) const {
    visit(params_.operands[OUT], ptx::lane_index() % 4 * 2, [&](int i, char* address, bool is_inside) {
      ptx::store_if(is_inside, address, ptx::warp_transpose_matrix(matrices[2 * i]));
    });
  }

  const WarpTile<Config>& part_;
  const GemmParams& params_;
  Fragment<Config, Rows> strip_;
};

// A strip of more rows would spill.
template <class Config, int First = 0>
DEVICE void warp_store_packed(const WarpTile<Config>& part, const typename Config::Sums& sums) {
  constexpr int kLeft = Config::kWarpgroupColumns - First, kRows = kLeft <= 112 ? kLeft : 104;
  PackedStore<Config, First, kRows>(part).warp_store(sums);
  if constexpr (kRows < kLeft) warp_store_packed<Config, First + kRows>(part, sums);
}

}  // namespace gemm
