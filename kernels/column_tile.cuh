// A thread's share of a tile that is quantized across its lines.
#pragma once

#include "quantization.cuh"

// A thread holds one vector from each of eight lines, so it transposes in its registers.
template <DType Input>
struct ColumnTile {
  using Part = Vector<Input>;
  static constexpr int kLines = 8, kColumns = TILE_LINE_BYTES / Part::kElementBytes;

  // A column of a thread's vectors.
  struct Column {
    static constexpr int kCount = kLines;
    const Part (&parts)[kLines];
    int index;
    DEVICE float operator[](int line) const { return parts[line][index]; }
  };

  // A warp reads whole cache lines of x, and writes whole sectors of codes.
  static DEVICE int own_column() { return (threadIdx.x / 128 * 8 + threadIdx.x % 8) * Part::kCount; }
  static DEVICE int own_line() { return threadIdx.x % 128 / 8 * kLines; }

  // From `address` on, x has `lines` lines of `count` elements. Parts that lie outside it are left as they are.
  static DEVICE void load(Part (&parts)[kLines], const char* address, i64 pitch, int lines, int count) {
    if (lines >= kLines && count >= Part::kCount && (reinterpret_cast<u64>(address) | pitch) % 16 == 0) {
      UNROLL
      for (int i = 0; i < kLines; ++i) parts[i].load_whole(address + i * pitch);
    } else {
      UNROLL
      for (int i = 0; i < kLines; ++i) {
        if (i < lines) parts[i].load(address + i * pitch, count);
      }
    }
  }
};
