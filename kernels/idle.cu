// Keeps a stream busy and the GPU idle, so that a benchmark can queue work behind it.
#include "ptx/common.cuh"

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void idle(int microseconds) {
  const u64 end = nanoseconds() + 1000ull * microseconds;
  while (nanoseconds() < end) continue;
}
