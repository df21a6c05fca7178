// The warp-specialized GEMM kernel: a producer warp, a factor warp, and one or two consumer warpgroups.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/factors.cuh"
#include "gemm/mainloop.cuh"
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
  const int buffer = ptx::warp_uniform(warp % params.warp_buffers);
  Mainloop<Config> mainloop(params, storage, place, tile_warp);
  Pipeline announcements(storage.announcement_barriers);
  Pipeline slots(storage.factor_barriers);
  Turns turns(storage.turn_barriers, team);

  ptx::wait_for_previous_kernel();
  for (;; announcements.advance(), slots.advance()) {
    announcements.wait_full();
    const int k_blocks = ptx::warp_uniform(storage.announcements[announcements.stage()].k_blocks);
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
    mainloop.warpgroup_multiply(sums, k_blocks, [&] {
      if constexpr (Config::kPingPong) turns.warp_pass();
    });
    if constexpr (!Config::kPingPong) {
      if (params.split_k > 1 && !warp_reduce_split(sums, params, storage, place, warp, buffer)) break;
    }

    slots.wait_full();
    Epilogue<Config>(params, storage.factors[team], storage.warp_buffer(params, buffer), tile_warp).warp_store(sums);
    slots.warp_release();
  }
  Epilogue<Config>::template warp_wait_for_buffer<0>();
}

template <class Config>
DEVICE void run(const GemmParams& params) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& storage = *reinterpret_cast<Storage<Config>*>(shared_memory);
  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  const ClusterPlace place(params);

  storage.init_barriers(warp, place);
  if (warp == Config::kFactorWarp && ptx::warp_elect()) {
    if (params.k_blocks_per_plane > 0) {
      ptx::tma_prefetch_map(params.b_map);
      ptx::tma_prefetch_map(params.a_map);
    }
    if (params.store == TMA_STORE) {
      ptx::tma_prefetch_map(params.out_map);
      if constexpr (Config::kTailColumns > 0) ptx::tma_prefetch_map(params.out_tail_map);
    }
  }
  __syncthreads();
  if (params.split_k * place.plane_size > 1) ptx::cluster_rendezvous();

  if (warp >= Config::kConsumerWarps) {
    if constexpr (Config::kTradesRegisters) ptx::warpgroup_shrink_registers<Config::kProducerRegisters>();
    if (warp == Config::kProducerWarp) warp_produce(params, storage, place);
    if (warp == Config::kFactorWarp) {
      if (params.prefetch_blocks > 0 && ptx::warp_elect()) prefetch_first_weights<Config>(params, place);
      __syncwarp();
      warp_load_factors(params, storage);
    }
  } else {
    if constexpr (Config::kTradesRegisters) ptx::warpgroup_grow_registers<Config::kConsumerRegisters>();
    warpgroup_consume(params, storage, place, warp);
  }
}

// Leaves a comment in the PTX. The builder copies it to the manifest, so the host never recomputes a size.
template <class Config>
DEVICE void report_sizes() {
  asm volatile("// sizes: threads=%0 header_bytes=%1 stage_bytes=%2 consumer_warps=%3 warp_sum_bytes=%4 tail_columns=%5"
               :
               : "n"(Config::kThreads), "n"(sizeof(Storage<Config>)), "n"(Config::kStageBytes),
                 "n"(Config::kConsumerWarps), "n"(Config::kWarpSumBytes), "n"(Config::kTailColumns));
}

}  // namespace gemm
