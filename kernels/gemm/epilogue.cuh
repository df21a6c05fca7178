// Scales a warp's sums and stores them. Warps work alone, slab by slab, so no barrier is wider than a warp.
#pragma once

#include "floats.cuh"
#include "gemm/activation.cuh"
#include "gemm/config.cuh"
#include "gemm/storage.cuh"
#include "ptx/matrix.cuh"
#include "ptx/tma.cuh"

namespace gemm {

// Each step is rounded by itself: the result is defined that way, so nothing may contract into an FMA.
DEVICE float apply_scales(float sum, float scale_a, float scale_b) {
  return __fmul_rn(__fmul_rn(sum, scale_b), scale_a);
}

template <class Config>
class Epilogue {
 public:
  using Sums = typename Config::Sums;

  DEVICE Epilogue(const GemmParams& params, const TileFactors<Config>& factors, char* buffer, int tile_warp)
      : params_(params),
        factors_(factors),
        tile_(factors.tile),
        buffer_(buffer),
        first_row_(Config::first_row(tile_warp) + tile_warp % 4 * SLAB_ROWS),
        first_column_(Config::first_column(tile_warp)) {}

  DEVICE void warp_store(const Sums& sums) const {
    warp_wait_for_buffer<0>();
    if constexpr (Config::kSwapped) {
      if (params_.store == PACKED_STORE) return store_packed(sums);
    } else {
      // TMA clips at the edge of the array, but knows nothing of the edge of a group.
      const int row_end = tile_.m + first_row_ + (Config::kRowBlocks - 1) * ptx::kMmaRows + SLAB_ROWS;
      if (params_.store == TMA_STORE && (!params_.offsets || row_end <= tile_.row_end)) return store_by_tma(sums);
    }
    store_masked(sums);
  }

  template <int Pending>
  static DEVICE void warp_wait_for_buffer() {
    if (ptx::warp_elect()) ptx::tma_store_wait<Pending>();
    __syncwarp();
  }

 private:
  static constexpr int kColumns = Config::kWarpgroupColumns;

  DEVICE int out_group() const { return params_.offsets ? 0 : tile_.group; }

  DEVICE char* out_address(int m, int n) const {
    return params_.out + out_group() * params_.out_group_stride + m * params_.out_row_stride +
           n * params_.out_column_stride;
  }

  // A factor's values for sums 4 * i to 4 * i + 3 of a row block, where it runs down the MMA's rows or across them.
  template <bool RunsDown>
  DEVICE float4 factor_quad(const float* factor, int block, int i) const {
    const int lane = ptx::lane_index();
    if constexpr (RunsDown) {
      const float* top = factor + first_row_ + block * ptx::kMmaRows + lane / 4;
      return {top[0], top[0], top[8], top[8]};
    } else {
      const float2 pair = *reinterpret_cast<const float2*>(factor + first_column_ + 8 * i + lane % 4 * 2);
      return {pair.x, pair.y, pair.x, pair.y};
    }
  }

  // Finishes `Columns` columns as 16-bit 8x8 matrices, upper then lower. It branches per call, not per element.
  template <int Columns>
  DEVICE void finish(u32 (&matrices)[Columns / 4], const Sums& sums, int block, int column) const {
    float4 quads[Columns / 8];
    UNROLL
    for (int i = 0; i < Columns / 8; ++i) {
      const float* sum = &sums[block][column / 2 + 4 * i];
      const float4 a = factor_quad<!Config::kSwapped>(factors_.scale_a, block, column / 8 + i);
      const float4 b = factor_quad<Config::kSwapped>(factors_.scale_b, block, column / 8 + i);
      quads[i] = {apply_scales(sum[0], a.x, b.x), apply_scales(sum[1], a.y, b.y), apply_scales(sum[2], a.z, b.z),
                  apply_scales(sum[3], a.w, b.w)};
    }
    if (params_.has_bias) {
      UNROLL
      for (int i = 0; i < Columns / 8; ++i) {
        const float4 y = quads[i], bias = factor_quad<Config::kSwapped>(factors_.bias, block, column / 8 + i);
        quads[i] = {__fadd_rn(y.x, bias.x), __fadd_rn(y.y, bias.y), __fadd_rn(y.z, bias.z), __fadd_rn(y.w, bias.w)};
      }
    }
    const auto pack_all = [&](auto pack) {
      UNROLL
      for (int i = 0; i < Columns / 8; ++i) {
        matrices[2 * i] = pack(quads[i].x, quads[i].y);
        matrices[2 * i + 1] = pack(quads[i].z, quads[i].w);
      }
    };
    if (params_.out_dtype == BFLOAT16) {
      pack_all([](float low, float high) { return ptx::pack_bfloat16(low, high); });
    } else {
      pack_all([](float low, float high) { return ptx::pack_float16(low, high); });
    }
  }

  DEVICE void store_by_tma(const Sums& sums) const {
    static_assert(kColumns % 16 == 0);
    const ptx::Box corner{tile_.n + first_column_, tile_.m + first_row_, out_group()};
    int used = 0;
    UNROLL
    for (int block = 0; block < Config::kRowBlocks; ++block) {
      UNROLL
      for (int column = 0; column + SLAB_COLUMNS <= kColumns; column += SLAB_COLUMNS) {
        store_slab<SLAB_COLUMNS>(sums, block, column, corner, used);
      }
      if constexpr (Config::kTailColumns > 0) {
        store_slab<Config::kTailColumns>(sums, block, kColumns - Config::kTailColumns, corner, used);
      }
    }
  }

  // A full slab is swizzled. A narrower one is dense, and has a tensor map of its own.
  template <int Columns>
  DEVICE void store_slab(const Sums& sums, int block, int column, ptx::Box corner, int& used) const {
    constexpr bool kIsFull = Columns == SLAB_COLUMNS;
    u32 matrices[Columns / 4];
    finish<Columns>(matrices, sums, block, column);

    if (used == params_.warp_buffer_bytes) {
      warp_wait_for_buffer<0>();
      used = 0;
    }
    const u32 slab = ptx::shared_address(buffer_) + used;
    used += SLAB_BYTES;

    const int lane = ptx::lane_index(), row = lane % SLAB_ROWS;
    UNROLL
    for (int i = 0; i < Columns / 16; ++i) {
      const int chunk = (2 * i + lane / SLAB_ROWS) ^ (kIsFull ? row % SWIZZLE_ROWS : 0);
      ptx::warp_store_matrices(slab + row * Columns * 2 + chunk * 16, &matrices[4 * i]);
    }
    ptx::tma_store_fence();
    __syncwarp();
    if (ptx::warp_elect()) {
      ptx::tma_store(kIsFull ? params_.out_map : params_.out_tail_map,
                     {corner.column + column, corner.row + block * ptx::kMmaRows, corner.group}, slab);
    }
  }

  // The skinny schedule's sums are transposed. Turned back in registers, four lanes hold one 32-byte sector of a row.
  DEVICE void store_packed(const Sums& sums) const {
    static_assert(Config::kRowBlocks == 1);
    u32 matrices[kColumns / 4];
    finish<kColumns>(matrices, sums, 0, 0);

    const int lane = ptx::lane_index();
    const bool is_odd = lane % 2;
    const int m = tile_.m + first_column_ + lane / 4, n = tile_.n + first_row_ + lane % 2 * 8 + lane / 2 % 2 * 4;
    const int row_end = n < params_.n ? tile_.row_end : 0;
    char* address = out_address(m, n);
    UNROLL
    for (int i = 0; i < kColumns / 8; ++i, address += 8 * params_.out_row_stride) {
      const u32 left = ptx::warp_transpose_matrix(matrices[2 * i]);
      const u32 right = ptx::warp_transpose_matrix(matrices[2 * i + 1]);
      const u32 received = __shfl_xor_sync(kAllLanes, is_odd ? left : right, 1);
      if (m + 8 * i < row_end)
        *reinterpret_cast<uint2*>(address) = is_odd ? uint2{received, right} : uint2{left, received};
    }
  }

  // The general path stages raw sums, kStagedColumns of the MMA's columns at a time, laid out as in the result.
  static constexpr int kStagedColumns = SLAB_BYTES / sizeof(float) / SLAB_ROWS;
  static constexpr int kStagedPerBlock = ceil_div(kColumns, kStagedColumns);
  static constexpr int kStagedM = Config::kSwapped ? kStagedColumns : SLAB_ROWS;
  static constexpr int kStagedN = Config::kSwapped ? SLAB_ROWS : kStagedColumns;

  // The exclusive-or spreads both the writes and the reads over all banks.
  DEVICE float& staged(int m, int n) const {
    const int index = m * kStagedN + n;
    return reinterpret_cast<float*>(buffer_)[index ^ (index / 32 % 4 * 8)];
  }

  // Registers cannot be indexed at run time, so every slab has its own branch.
  DEVICE void stage_slab(const Sums& sums, int wanted) const {
    const int lane = ptx::lane_index();
    UNROLL
    for (int slab = 0; slab < Config::kRowBlocks * kStagedPerBlock; ++slab) {
      if (slab != wanted) continue;
      const int first = slab % kStagedPerBlock * kStagedColumns / 2;
      UNROLL
      for (int i = 0; i < kStagedColumns / 2 && first + i < kColumns / 2; ++i) {
        const int row = lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        (Config::kSwapped ? staged(column, row) : staged(row, column)) = sums[slab / kStagedPerBlock][first + i];
      }
    }
  }

  // Any type, stride, edge and activation. It stays rolled: unrolled, it would be most of the kernel.
  DEVICE void store_masked(const Sums& sums) const {
    ROLLED
    for (int slab = 0; slab < Config::kRowBlocks * kStagedPerBlock; ++slab) {
      const int row = first_row_ + slab / kStagedPerBlock * ptx::kMmaRows;
      const int column = slab % kStagedPerBlock * kStagedColumns, columns = min(kStagedColumns, kColumns - column);
      const int m = Config::kSwapped ? first_column_ + column : row,
                n = Config::kSwapped ? row : first_column_ + column;
      const int count_m = min(Config::kSwapped ? columns : SLAB_ROWS, tile_.row_end - tile_.m - m);
      const int count_n = min(Config::kSwapped ? SLAB_ROWS : columns, params_.n - tile_.n - n);
      if (count_m <= 0 || count_n <= 0) continue;
      stage_slab(sums, slab);
      __syncwarp();
      if (ptx::lane_index() % kStagedN < count_n) store_staged_column(m, n, count_m);
      __syncwarp();
    }
  }

  DEVICE void store_staged_column(int slab_m, int slab_n, int count_m) const {
    constexpr int kBatch = 4, kStep = 32 / kStagedN;
    const int n = ptx::lane_index() % kStagedN, first_m = ptx::lane_index() / kStagedN;
    // Adding minus zero changes no value, not even a zero's sign.
    const float scale_b = factors_.scale_b[slab_n + n], bias = params_.has_bias ? factors_.bias[slab_n + n] : -0.0f;
    char* address = out_address(tile_.m + slab_m + first_m, tile_.n + slab_n + n);
    ROLLED
    for (int m = first_m; m < count_m; m += kBatch * kStep) {
      float values[kBatch];
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int row = m + i * kStep;
        values[i] = __fadd_rn(apply_scales(staged(row, n), factors_.scale_a[slab_m + row], scale_b), bias);
      }
      activate(values, params_.activation);
      UNROLL
      for (int i = 0; i < kBatch; ++i, address += kStep * params_.out_row_stride) {
        if (m + i * kStep < count_m) store_float(address, values[i], params_.out_dtype);
      }
    }
  }

  const GemmParams& params_;
  const TileFactors<Config>& factors_;
  const Tile tile_;
  char* buffer_;
  int first_row_, first_column_;
};

}  // namespace gemm
