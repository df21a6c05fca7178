// The warp-specialized GEMM kernel: a producer warp, a factor warp, and one or two consumer warpgroups.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/factors.cuh"
#include "gemm/fused_input.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/prefetch.cuh"
#include "gemm/producer.cuh"
#include "gemm/split_k.cuh"

namespace gemm {

// Ping-pong's two teams run their mainloops strictly in turn, as the two ends of a one-stage pipeline.
class Turns {
 public:
  DEVICE Turns(PipelineBarriers<1>& barriers, int team) : pipeline_(barriers), team_(team) {}

  DEVICE void wait() const { team_ == 0 ? pipeline_.wait_empty() : pipeline_.wait_full(); }

  DEVICE void warp_pass() {
    team_ == 0 ? pipeline_.warp_commit() : pipeline_.warp_release();
    pipeline_.advance();
  }

 private:
  Pipeline<1> pipeline_;
  int team_;
};

template <class Config>
DEVICE void warpgroup_consume(const GemmParams& params, Storage<Config>& storage, const ClusterPlace& place, int warp) {
  const int team = Config::kPingPong ? warp / Config::kTileWarps : 0, tile_warp = warp - team * Config::kTileWarps;
  // With K split, a block finishes only a run of the tile's warps, and has only that many buffers.
  const int buffer = ptx::warp_uniform(warp % params.choice.warp_buffers);
  Mainloop<Config> mainloop(params, storage, place, tile_warp);
  Pipeline announcements(storage.announcement_barriers);
  Pipeline slots(storage.factor_barriers);
  Turns turns(storage.turn_barriers, team);

  ptx::wait_for_previous_kernel();
  if constexpr (Config::kFused) consumers_quantize_input(params, storage, place);
  for (;; announcements.advance(), slots.advance()) {
    announcements.wait_full();
    const Tile& tile = storage.announcements[announcements.stage()];
    const int k_blocks = ptx::warp_uniform(tile.k_blocks);
    const int rows = Config::kSkipsEmptyBlocks ? ptx::warp_uniform(tile.row_end - tile.m) : 0;
    if (k_blocks == Tile::kNone) break;
    announcements.warp_release();

    if constexpr (Config::kPingPong) {
      if (slots.stage() != team) {
        mainloop.skip(k_blocks);
        continue;
      }
      turns.wait();
    }
    typename Config::Sums sums;
    mainloop.warpgroup_multiply(sums, k_blocks, rows - Config::first_row(tile_warp), [&] {
      if constexpr (Config::kPingPong) turns.warp_pass();
    });
    if constexpr (!Config::kPingPong && !Config::kSelects) {
      const bool is_rehearsal = Config::kSwapped && k_blocks == 0;
      if (params.choice.split_k > 1 && !is_rehearsal && !warp_reduce_split(sums, params, storage, place, warp, buffer))
        break;
    }

    slots.wait_full();
    warp_store(WarpTile<Config>(params, storage.factors[team], tile_warp), sums, storage.warp_buffer(params, buffer));
    slots.warp_release();
  }
  if constexpr (Config::kStagesResults) warp_wait_for_buffer();
}

template <class Config>
DEVICE void run(const GemmParams& params) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& storage = *reinterpret_cast<Storage<Config>*>(shared_memory);
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  const ClusterPlace place(params);

  storage.init_barriers(params, warp, place);
  const Opening<Config> opening(params, place);
  // With an `else`, the compiler would put the producer's code last. Every load waits for it, and the start of a kernel
  // is fetched soonest.
  if (warp >= Config::kConsumerWarps) {
    if constexpr (Config::kTradesRegisters) ptx::warpgroup_shrink_registers<Config::kProducerRegisters>();
    if (warp == Config::kProducerWarp) warp_produce(params, storage, place, opening);
    if (warp == Config::kFactorWarp) {
      warp_prefetch<Config>(params, place);
      opening.factor_warp_wait();
      warp_load_factors(params, storage);
    }
    ptx::exit();
  }
  opening.consumer_wait();
  if constexpr (Config::kTradesRegisters) ptx::warpgroup_grow_registers<Config::kConsumerRegisters>();
  warpgroup_consume(params, storage, place, warp);
}

// Leaves a comment in the PTX. The builder copies it to the manifest, so the host never recomputes a size.
template <class Config>
DEVICE void report_sizes() {
  asm volatile(
      "// sizes: threads=%0 header_bytes=%1 stage_bytes=%2 consumer_warps=%3 warp_sum_bytes=%4 warp_result_bytes=%5"
      " warpgroup_columns=%6 piece_columns=%7 strip_columns=%8"
      :
      : "n"(Config::kThreads), "n"(sizeof(Storage<Config>)), "n"(Config::kStageBytes), "n"(Config::kConsumerWarps),
        "n"(Config::kWarpSumBytes), "n"(Config::kWarpResultBytes), "n"(Config::kWarpgroupColumns),
        "n"(Config::kPieceColumns), "n"(Config::kStripColumns));
}

}  // namespace gemm
