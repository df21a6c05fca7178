// A block's shared memory: this header, the warp buffers, the stages, and a fused variant's input. The host sizes all
// but the first.
#pragma once

#include "gemm/config.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/scheduler.cuh"

namespace gemm {

constexpr int kAnnouncements = 4;

// This is what the epilogue needs to know about one tile. A last piece that is half empty reads past the tile's
// columns.
template <class Config>
struct alignas(16) TileFactors {
  static constexpr int kColumns = Config::kTileN + Config::kWarpgroupColumns % Config::kPieceColumns;
  float bias[kColumns];
  float scale_b[Config::kScalesBlocks ? 1 : kColumns], scale_a[Config::kScalesBlocks ? 1 : Config::kTileM];
  u64 floors[Config::kSelects ? Config::kTileM : 1];
  float result_multiplier;
  Tile tile;
};

template <class Config, bool = Config::kScalesBlocks>
struct ScaleRing {};

template <class Config>
struct ScaleRing<Config, true> {
  // A slot holds a run's scales, so that they are read in whole sectors, or halves, in either layout.
  static constexpr int kSlots = 4;
  // A blockwise variant's columns come in segments whose runs never straddle a block. Each segment has two entries, for
  // its even and its odd runs, which differ when gated, or in a skinny tile that starts at any run.
  static constexpr int kSegmentColumns = Config::kSwapped ? SLAB_ROWS : gcd(Config::kMmaColumns, SCALE_BLOCK);
  static constexpr int kBEntries = Config::kScalesColumns ? Config::kTileN : 2 * Config::kTileN / kSegmentColumns;

  // The padding puts the blocks of a run in different banks.
  struct alignas(16) Block {
    float a[Config::kTileM], b[((Config::kTileM + ceil_div(kBEntries, 8) * 8) | 8) - Config::kTileM];
  } runs[kSlots][Config::kRunBlocks];
  PipelineBarriers<kSlots> barriers;
};

// The alignment is the swizzle's period, which the buffers and stages after it need.
template <class Config>
struct alignas(SWIZZLE_ROWS* BLOCK_K) Storage {
  TileFactors<Config> factors[Config::kTeams];
  Tile announcements[kAnnouncements];
  ScaleRing<Config> scales;

  PipelineBarriers<MAX_STAGES> operand_barriers;
  PipelineBarriers<kAnnouncements> announcement_barriers;
  PipelineBarriers<Config::kTeams> factor_barriers;
  PipelineBarriers<1> turn_barriers;
  u64 inbox_barriers[Config::kTileWarps];
  u32 input_maxima[Config::kConsumerWarps];  // of a fused variant

  // Barriers are initialized one at a time whichever lanes ask, and the first load waits for it, so four warps share
  // the work.
  DEVICE void init_barriers(const GemmParams& params, int warp, const ClusterPlace& place) {
    if (warp > 3 || !ptx::warp_elect()) return;
    if (warp < 2) {
      const u32 first = ptx::shared_address(warp == 0 ? operand_barriers.full : operand_barriers.empty);
      const u32 arrivals = warp == 0 ? 1 : Config::kTileWarps * place.plane_size;
      ROLLED
      for (int stage = 0; stage < params.choice.stages; ++stage)
        ptx::barrier_init(first + stage * sizeof(u64), arrivals);
    } else if (warp == 2) {
      announcement_barriers.init(32, 32 * (Config::kConsumerWarps + 1));
      // Each lane of the factor warp arrives twice, for its copies and for its stores.
      if constexpr (Config::kScalesBlocks) scales.barriers.init(2 * 32, 32 * Config::kTileWarps);
    } else {
      factor_barriers.init(32, 32 * Config::kTileWarps);
      if constexpr (Config::kPingPong) {
        turn_barriers.init(32 * Config::kTileWarps, 32 * Config::kTileWarps);
      } else {
        UNROLL
        for (u64& barrier : inbox_barriers) ptx::barrier_init(ptx::shared_address(&barrier), 1);
      }
    }
    ptx::barrier_publish_init();
  }

  // A warp's own memory: first the inbox of a split sum, then the staging of its results.
  DEVICE char* warp_buffer(const GemmParams& params, int index) {
    return reinterpret_cast<char*>(this + 1) + index * params.choice.warp_buffer_bytes;
  }

  DEVICE u32 first_stage(const GemmParams& params) {
    return ptx::shared_address(warp_buffer(params, params.choice.warp_buffers));
  }

  DEVICE char* input(const GemmParams& params) {
    return warp_buffer(params, params.choice.warp_buffers) + params.choice.stages * Config::kStageBytes;
  }
};

}  // namespace gemm
