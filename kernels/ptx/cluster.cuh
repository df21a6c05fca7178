// Thread block clusters and their distributed shared memory.
#pragma once

#include "ptx/common.cuh"

namespace ptx {

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

DEVICE u32 address_in_block(u32 address, int rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Orders no memory by itself.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores 16 bytes in another block, and counts them on that block's barrier.
DEVICE void store_in_cluster(u32 cluster_address, const float* values, u32 cluster_barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(cluster_address), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
                 "r"(cluster_barrier)
               : "memory");
}

}  // namespace ptx
