// A ring of stages between a producer and its consumers, each stage with a full and an empty barrier.
#pragma once

#include "ptx/barrier.cuh"

namespace gemm {

template <int Capacity>
struct PipelineBarriers {
  u64 full[Capacity], empty[Capacity];

  DEVICE void init(u32 producers, u32 consumers) {
    UNROLL
    for (u64& barrier : full) ptx::barrier_init(ptx::shared_address(&barrier), producers);
    UNROLL
    for (u64& barrier : empty) ptx::barrier_init(ptx::shared_address(&barrier), consumers);
  }
};

// One participant's position in a ring.
template <int Capacity>
class Pipeline {
 public:
  DEVICE explicit Pipeline(PipelineBarriers<Capacity>& barriers, int stages = Capacity)
      : barriers_(ptx::shared_address(&barriers)), stages_(stages) {}

  DEVICE int stage() const { return stage_; }
  DEVICE u32 full_barrier() const { return barriers_ + stage_ * sizeof(u64); }
  DEVICE u32 empty_barrier() const { return full_barrier() + Capacity * sizeof(u64); }

  DEVICE void wait_full() const { ptx::barrier_wait(full_barrier(), phase_); }
  // Passes at once on the first lap.
  DEVICE void wait_empty() const { ptx::barrier_wait(empty_barrier(), phase_ ^ 1); }

  // Every lane arrives for itself: racecheck does not follow one lane that arrives for its warp.
  DEVICE void warp_commit() const { ptx::barrier_arrive(full_barrier()); }
  DEVICE void warp_release() const { ptx::barrier_arrive(empty_barrier()); }

  DEVICE void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  DEVICE void skip(u32 count) {
    count += stage_;
    phase_ ^= count / stages_ & 1;
    stage_ = count % stages_;
  }

 private:
  u32 barriers_, stages_, stage_ = 0, phase_ = 0;
};

}  // namespace gemm
