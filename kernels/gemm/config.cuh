// A variant's compile-time shape, and all that follows from it.
#pragma once

#include "params.h"
#include "ptx/wgmma.cuh"

namespace gemm {

enum class Schedule {
  kCooperative,  // the warpgroups share each tile
  kPingPong,     // two warpgroups take alternate tiles, so one's epilogue hides behind the other's mainloop
  kSkinny,       // b takes the MMA's 64-row side, so that a few rows of a waste nothing
};

enum class Summation {
  kFast,        // the tensor cores carry the sum through all of K
  kPromoted,    // each block of K is added to a float32 total
  kOverlapped,  // the same additions, made while the next block is multiplied
};

enum class Scales {
  kRowwise,    // The epilogue applies them.
  kBlockwise,  // Each promotion applies those of its block of K. SCALE_BLOCK columns share each of b's.
  kColumnwise  // This is the same, but every column may have its own.
};

// Returns the room for sixteen rows of this many bytes. Slabs start at multiples of the swizzle's period.
__host__ __device__ constexpr int staged_bytes(int row_bytes) { return ceil_div(row_bytes, 64) * 64 * SLAB_ROWS; }

// "Rows" and "columns" are the MMA's: M and N, or N and M under the skinny schedule.
template <Schedule Kind, Summation Sum, Scales Scaling, int TileM, int TileN, int WarpgroupsDown, int WarpgroupsAcross,
          int MmaColumns, int BlocksPerSm, bool Fused, bool Selects>
struct Config {
  static constexpr bool kSwapped = Kind == Schedule::kSkinny, kPingPong = Kind == Schedule::kPingPong;
  static constexpr bool kFused = Fused;  // it quantizes a itself, so its stages hold only b
  static_assert(!Fused || (kSwapped && TileM == SWIZZLE_ROWS));
  static constexpr bool kSelects = Selects;  // It keeps each row's best results, and has no other epilogue.
  static constexpr Summation kSummation = Sum;
  // A partial sum in flight across a loop's edge makes the compiler serialize every MMA, so overlap comes in runs of
  // this many blocks of K. So do block scales.
  static constexpr int kRunBlocks = 4;
  static constexpr bool kScalesBlocks = Scaling != Scales::kRowwise, kScalesColumns = Scaling == Scales::kColumnwise;
  static_assert(!kScalesBlocks || (Sum != Summation::kFast && !Fused));
  static constexpr int kTileM = TileM, kTileN = TileN, kBlocksPerSm = BlocksPerSm;

  static constexpr int kWarpgroupRows = (kSwapped ? TileN : TileM) / WarpgroupsDown;
  static constexpr int kWarpgroupColumns = (kSwapped ? TileM : TileN) / WarpgroupsAcross;
  static constexpr int kMmaColumns = MmaColumns;
  static constexpr int kRowBlocks = kWarpgroupRows / ptx::kMmaRows, kColumnBlocks = kWarpgroupColumns / MmaColumns;
  static_assert(kRowBlocks * ptx::kMmaRows == kWarpgroupRows && kColumnBlocks * MmaColumns == kWarpgroupColumns);

  // Warpgroups take blocks of rows in turn, so that they share the work of a short tile too.
  static constexpr int kRowBlockStride = WarpgroupsDown * ptx::kMmaRows;
  static constexpr bool kSkipsEmptyBlocks = Kind == Schedule::kCooperative && Sum == Summation::kPromoted;

  // sums[block][4 * i + 2 * h + e] is the block's row 16 * warp + 8 * h + lane / 4, column 8 * i + 2 * (lane % 4) + e.
  using Sums = float[kRowBlocks][kWarpgroupColumns / 2];
  // With block scales, neighbours trade places. The three operands of a promotion then never share a register bank.
  static DEVICE constexpr int place_of_sum(int index) { return index ^ kScalesBlocks; }

  static constexpr int kTileWarps = 4 * WarpgroupsDown * WarpgroupsAcross;
  static constexpr int kTeams = kPingPong ? 2 : 1;
  static constexpr int kConsumerWarps = kTileWarps * kTeams;
  static constexpr int kProducerWarp = kConsumerWarps, kFactorWarp = kConsumerWarps + 1;

  // Registers move between whole warpgroups, so a block that trades them carries two idle warps.
  static constexpr bool kTradesRegisters = BlocksPerSm == 1;
  static constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
  static constexpr int kThreads = 32 * (kConsumerWarps + (kTradesRegisters ? 4 : 2));
  static_assert(!kTradesRegisters || kConsumerWarps == 8);

  static constexpr int kABytes = Fused ? 0 : TileM * BLOCK_K, kStageBytes = kABytes + TileN * BLOCK_K;
  static constexpr int kWarpSumBytes = 32 * sizeof(Sums);
  static constexpr bool kStagesResults = !kSwapped && !Selects;
  static constexpr int kWarpResultBytes = !kStagesResults ? 0 : kRowBlocks * staged_bytes(2 * kWarpgroupColumns);

  // A warp finishes a strip at a time in a plain epilogue, and a piece at a time in a rolled one. Block scales leave
  // the largest tiles shared memory for only half a strip.
  static constexpr int kStripColumns = kScalesBlocks && TileM + TileN >= 384 ? 64 : 128;
  static constexpr int kPieceColumns = kSwapped ? gcd(kWarpgroupColumns, 32) : 32;

  static DEVICE int tile_columns(const GemmParams& params) { return kSwapped ? params.choice.tile_columns : TileN; }

  // Where the warpgroup of the tile's warp `warp` starts.
  static DEVICE int first_row(int warp) { return warp / 4 / WarpgroupsAcross * ptx::kMmaRows; }
  static DEVICE int first_column(int warp) { return warp / 4 % WarpgroupsAcross * kWarpgroupColumns; }
};

}  // namespace gemm
