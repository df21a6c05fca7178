// Warpgroup matrix multiplication. All four warps of a warpgroup call each of these together.
#pragma once

#include "params.h"
#include "ptx/common.cuh"

// Written by kernels/codegen.py for the variant's width and formats: ptx::warpgroup_mma(sums, rows, columns, add).
#include "generated/mma.cuh"

namespace ptx {

constexpr int kMmaRows = 64, kMmaK = 32;

// K-major rows of BLOCK_K bytes in shared memory, under the 128-byte swizzle.
class MatrixDescriptor {
 public:
  // The shuffle keeps ptxas from redoing this arithmetic between each barrier wait and its MMA.
  DEVICE explicit MatrixDescriptor(u32 address)
      : low_word_(warp_uniform((address & 0x3FFFF) >> 4 | kUnusedLeadingOffset)) {}

  DEVICE MatrixDescriptor operator+(u32 bytes) const {
    MatrixDescriptor moved = *this;
    moved.low_word_ += bytes / 16;
    return moved;
  }

  DEVICE u64 bits() const { return kSwizzle128 | kRowGroupStride | low_word_; }

 private:
  static constexpr u32 kUnusedLeadingOffset = 1 << 16;
  static constexpr u64 kSwizzle128 = 1ull << 62, kRowGroupStride = u64{SWIZZLE_ROWS * BLOCK_K / 16} << 32;
  u32 low_word_;
};

DEVICE void warpgroup_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of registers that an MMA writes asynchronously across this point.
template <int Count>
DEVICE void pin_registers(float (&values)[Count]) {
  UNROLL
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int Count>
DEVICE void warpgroup_mma_block(float (&sums)[Count], MatrixDescriptor rows, MatrixDescriptor columns, bool add) {
  UNROLL
  for (int k = 0; k < BLOCK_K; k += kMmaK) {
    warpgroup_mma(sums, (rows + k).bits(), (columns + k).bits(), add || k > 0);
  }
}

template <int Count>
DEVICE void warpgroup_shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
DEVICE void warpgroup_grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace ptx
