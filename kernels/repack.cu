// Copies between layouts. The two fast kernels write rows that start on 16-byte boundaries.
#include "chunks.cuh"
#include "walk.cuh"

namespace {

DEVICE void store_chunk(char* line, i64 offset, i64 length, uint4 chunk) {
  if (offset + 16 <= length) {
    *reinterpret_cast<uint4*>(line + offset) = chunk;
    return;
  }
  const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  UNROLL
  for (int i = 0; i < 16; ++i) {
    if (offset + i < length) line[offset + i] = static_cast<char>(words[i / 4] >> i % 4 * 8);
  }
}

DEVICE i64 gather_offset(const WalkParams& params, const WalkTile& tile, i64 row, i64 column) {
  const WalkOperand& offsets = params.offsets;
  return *reinterpret_cast<const i64*>(tile.row_start(params, offsets, row) + column * offsets.strides[0]);
}

// The source runs down the columns. A tile goes through shared memory, so that both sides move whole lines.
template <class Element>
DEVICE void transpose(const WalkParams& params, uint4 (&columns)[TRANSPOSE_TILE][TRANSPOSE_TILE / 16]) {
  constexpr int kPerChunk = 16 / sizeof(Element), kTileRows = TRANSPOSE_TILE / sizeof(Element);
  constexpr int kChunksDown = TRANSPOSE_TILE / 16, kChunksAcross = TRANSPOSE_TILE / kPerChunk;
  // The exclusive-or sends the columns that a warp gathers at once to different banks.
  const auto staged = [&](int column, int chunk) -> uint4& {
    return columns[column][chunk ^ (column / kPerChunk % kChunksDown)];
  };

  visit_tile(params, [&](const WalkTile& tile) {
    const i64 top = tile.down * kTileRows, left = tile.across * TRANSPOSE_TILE;
    const char* source = tile.matrix_start(params, params.source);
    char* target = tile.matrix_start(params, params.target);

    uint4 chunks[WALK_STEPS] = {};
    UNROLL
    for (int step = 0, i = threadIdx.x; step < WALK_STEPS; ++step, i += WALK_THREADS) {
      const i64 column = left + i / kChunksDown;
      if (column >= params.shape[0]) continue;
      chunks[step] = load_chunk(source + column * params.source.strides[0],
                                top * sizeof(Element) + i % kChunksDown * 16, params.shape[1] * sizeof(Element));
    }
    UNROLL
    for (int step = 0, i = threadIdx.x; step < WALK_STEPS; ++step, i += WALK_THREADS) {
      staged(i / kChunksDown, i % kChunksDown) = chunks[step];
    }
    __syncthreads();

    UNROLL
    for (int step = 0, i = threadIdx.x; step < WALK_STEPS; ++step, i += WALK_THREADS) {
      const int row = i / kChunksAcross, first_column = i % kChunksAcross * kPerChunk;
      if (top + row >= params.shape[1]) continue;
      u32 words[4] = {};
      UNROLL
      for (int j = 0; j < kPerChunk; ++j) {
        const u32 element =
            reinterpret_cast<const Element*>(&staged(first_column + j, row / kPerChunk))[row % kPerChunk];
        words[j * sizeof(Element) / 4] |= element << j * sizeof(Element) % 4 * 8;
      }
      store_chunk(target + (top + row) * params.target.strides[1], (left + first_column) * sizeof(Element),
                  params.shape[0] * sizeof(Element), {words[0], words[1], words[2], words[3]});
    }
  });
}

// A branch between the loads would make each wait for the one before it, so a gather has its own code.
template <class Element, bool Gathers>
DEVICE void copy_elements(const WalkParams& params) {
  visit_row(params, [&](const WalkTile& tile, i64 row, i64 first) {
    const char* source = tile.row_start(params, params.source, row);
    char* target = tile.row_start(params, params.target, row);
    Element elements[WALK_STEPS];
    UNROLL
    for (i64 step = 0, column = first; step < WALK_STEPS; ++step, column += blockDim.x) {
      if (column >= params.shape[0]) continue;
      const i64 offset = column * params.source.strides[0] + (Gathers ? gather_offset(params, tile, row, column) : 0);
      elements[step] = *reinterpret_cast<const Element*>(source + offset);
    }
    UNROLL
    for (i64 step = 0, column = first; step < WALK_STEPS; ++step, column += blockDim.x) {
      if (column >= params.shape[0]) continue;
      *reinterpret_cast<Element*>(target + column * params.target.strides[0]) = elements[step];
    }
  });
}

template <bool Gathers>
DEVICE void copy_any_elements(const WalkParams& params) {
  switch (element_bytes(params.source_dtype)) {
    case 1: return copy_elements<u8, Gathers>(params);
    case 2: return copy_elements<u16, Gathers>(params);
    case 8: return copy_elements<u64, Gathers>(params);
    default: return copy_elements<u32, Gathers>(params);
  }
}

}  // namespace

// The source's rows are contiguous, at any alignment.
extern "C" __global__ __launch_bounds__(WALK_THREADS, 4) void repack_rows(const __grid_constant__ WalkParams params) {
  const i64 length = params.shape[0] * element_bytes(params.source_dtype);
  visit_row(params, [&](const WalkTile& tile, i64 row, i64 first) {
    const char* source = tile.row_start(params, params.source, row);
    if (params.offsets.data) source += gather_offset(params, tile, row, 0);
    char* target = tile.row_start(params, params.target, row);
    uint4 chunks[WALK_STEPS];
    UNROLL
    for (i64 step = 0, offset = 16 * first; step < WALK_STEPS; ++step, offset += 16 * blockDim.x) {
      if (offset < length) chunks[step] = load_chunk(source, offset, length);
    }
    UNROLL
    for (i64 step = 0, offset = 16 * first; step < WALK_STEPS; ++step, offset += 16 * blockDim.x) {
      if (offset < length) store_chunk(target, offset, length, chunks[step]);
    }
  });
}

extern "C" __global__ __launch_bounds__(WALK_THREADS,
                                        4) void repack_columns(const __grid_constant__ WalkParams params) {
  __shared__ uint4 columns[TRANSPOSE_TILE][TRANSPOSE_TILE / 16];
  static_assert(sizeof(columns) == WALK_STEPS * WALK_THREADS * sizeof(uint4));
  switch (element_bytes(params.source_dtype)) {
    case 1: return transpose<u8>(params, columns);
    case 2: return transpose<u16>(params, columns);
    default: return transpose<u32>(params, columns);
  }
}

// Any strides on both sides.
extern "C" __global__ __launch_bounds__(WALK_THREADS,
                                        4) void repack_elements(const __grid_constant__ WalkParams params) {
  params.offsets.data ? copy_any_elements<true>(params) : copy_any_elements<false>(params);
}
