// Sixteen bytes of a line, wherever they start.
#pragma once

#include "ptx/common.cuh"

// Loads the bytes of `line` from `offset` on, at any alignment. Nothing outside its `length` bytes is read.
DEVICE uint4 load_chunk(const char* line, i64 offset, i64 length) {
  const char* address = line + offset;
  const u32 misalignment = reinterpret_cast<u64>(address) % 16, skew = misalignment % 4;
  if (misalignment == 0 && offset + 16 <= length) return *reinterpret_cast<const uint4*>(address);

  u32 words[5] = {};
  if (offset >= skew && offset - skew + sizeof(words) <= length) {
    UNROLL
    for (int i = 0; i < 5; ++i) words[i] = reinterpret_cast<const u32*>(address - skew)[i];
    UNROLL
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
  } else {
    UNROLL
    for (int i = 0; i < 16; ++i) {
      if (offset + i < length) words[i / 4] |= u32{static_cast<u8>(address[i])} << i % 4 * 8;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}
