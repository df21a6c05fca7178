// Shared-memory barriers (mbarrier), named by their shared-memory address.
#pragma once

#include "ptx/common.cuh"

namespace ptx {

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_publish_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_arrive_in_cluster(u32 cluster_barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_barrier) : "memory");
}

DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once the copies that this thread has started are complete.
DEVICE void barrier_track_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra retry;}"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
}

// One of the block's numbered barriers, for `Warps` warps, which may reach it from different places.
template <int Number, int Warps>
struct WarpBarrier {
  static DEVICE void arrive() { asm volatile("barrier.arrive %0, %1;" ::"n"(Number), "n"(32 * Warps) : "memory"); }
  static DEVICE void sync() { asm volatile("barrier.sync %0, %1;" ::"n"(Number), "n"(32 * Warps) : "memory"); }
};

}  // namespace ptx
