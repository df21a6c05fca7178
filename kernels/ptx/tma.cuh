// The tensor memory accelerator. One thread issues each operation.
#pragma once

#include "params.h"
#include "ptx/common.cuh"

namespace ptx {

struct Box {
  int column, row, group;
};

// An operand's map has five dimensions: the column, the row in a run, the half, the run and the group. Only a gated
// weight has more than one half and one run, but one form of load keeps branches out of the producer's loop.
struct OperandBox {
  int column, row, run, group;

  DEVICE OperandBox(Box box, bool is_gated)
      : column(box.column),
        row(is_gated ? 0 : box.row),
        run(is_gated ? u32(box.row) / (2 * GATE_RUN) : 0),
        group(box.group) {}
};

DEVICE void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

DEVICE void tma_prefetch_to_l2(const TensorMap& map, OperandBox box) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
               :
               : "l"(&map), "r"(box.column), "r"(box.row), "r"(0), "r"(box.run), "r"(box.group)
               : "memory");
}

DEVICE void tma_load(u32 target, const TensorMap& map, OperandBox box, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
      :
      : "r"(target), "l"(&map), "r"(box.column), "r"(box.row), "r"(0), "r"(box.run), "r"(box.group), "r"(barrier),
        "l"(policy)
      : "memory");
}

// Writes to the same address, and signals the same barrier, in every block of `ranks`.
DEVICE void tma_multicast(u32 target, const TensorMap& map, OperandBox box, u32 barrier, u16 ranks, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;"
      :
      : "r"(target), "l"(&map), "r"(box.column), "r"(box.row), "r"(0), "r"(box.run), "r"(box.group), "r"(barrier),
        "h"(ranks), "l"(policy)
      : "memory");
}

// Both addresses and the size are multiples of 16 bytes.
DEVICE void bulk_copy(u32 target, const char* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(target), "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

// Each thread that wrote shared memory calls this before a TMA store or an MMA reads it.
DEVICE void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Returns where a store's map expects the byte at `offset` of a box. Rows whose pitch is a power of two are swizzled.
DEVICE u32 swizzled(u32 offset, u32 pitch) { return offset ^ (offset >> 3 & (pitch - 1) & ~15); }

DEVICE void tma_store(const TensorMap& map, Box box, u32 source, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;"
               :
               : "l"(&map), "r"(box.column), "r"(box.row), "r"(box.group), "r"(source), "l"(policy)
               : "memory");
}

DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but the last `Pending` of the thread's commits have read their source.
template <int Pending>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace ptx
