// The parameters of every kernel, defined once for the host (C) and the device (CUDA C++).
#pragma once

#include "enums.h"

#ifdef __CUDACC_RTC__
#define FP8MM_ASSERT(condition) static_assert(condition, #condition)
#else
#include <stddef.h>
#define FP8MM_ASSERT(condition) _Static_assert(condition, #condition)
#endif

enum {
  BLOCK_K = 128,     // one stage's share of K: one swizzle span, and the promotion interval
  SWIZZLE_ROWS = 8,  // a TMA box in a stage starts at a multiple of this many rows
  MAX_STAGES = 16,
  RECIPROCAL_BITS = 20,
  SLAB_ROWS = 16,     // a slab is the box of one TMA store
  SLAB_COLUMNS = 64,  // of 16-bit values
  SLAB_BYTES = 2048,
  STRIP_COLUMNS = 2 * SLAB_COLUMNS,  // what a warp finishes at a time
};

typedef struct {
  unsigned long long opaque[16];
} __attribute__((aligned(64))) TensorMap;

// A scale or a bias. With no data it is `value` everywhere.
typedef struct {
  const char* data;
  long long stride, group_stride;  // in bytes
  float value;
  DType dtype;
} FactorParams;

// L2 policies, as PTX's createpolicy makes them.
#define EVICT_NORMAL 0x1000000000000000ull
#define EVICT_FIRST 0x12F0000000000000ull

typedef enum { TMA_STORE, SHIFTED_STORE, PACKED_STORE, MASKED_STORE } Store;

// The row that a fused variant quantizes. It starts and ends on 16-byte boundaries. A static scale is scale_a.
typedef struct {
  const char* x;
  int k, is_static;
  float amax_limit;
  DType dtype;
} InputParams;

// TMA takes four times as long over a row that lies outside an operand, so the last box is an edge: what remains
// after the whole ones. The rest of its stage is stale, and feeds only sums that are never stored.
typedef struct {
  TensorMap whole, edge;
} OperandMaps;

typedef struct {
  union {
    OperandMaps a_maps;
    InputParams input;
  };
  OperandMaps b_maps;
  TensorMap out_map, out_tail_map;

  int m, n, groups;
  int tile_rows;                          // of a, at most the variant's
  int k_blocks_per_plane, longer_planes;  // the quotient and remainder of K's blocks over split_k
  int cluster_tiles_m, cluster_tiles_n;   // per group; cluster_tiles_m is unused with offsets
  unsigned cluster_tiles;                 // of all groups; the largest number with offsets
  int band;                               // cluster tiles of M that are walked together, for L2 reuse
  unsigned quick_tiles, band_reciprocal;  // up to this index, a multiplication divides by `band`
  int clusters;
  int log_cluster_m, log_cluster_n;  // 1 where a pair of blocks shares an operand, else 0
  int split_k;
  int stages;
  int warp_buffers, warp_buffer_bytes;
  int prefetch_blocks;  // of K, whose weights are fetched to L2 before the previous kernel has finished
  const int* offsets;
  long long offsets_stride;
  int a_group_step, b_group_step;  // 1 if the operand has a matrix per group, else 0
  unsigned long long b_policy;

  FactorParams scale_a, scale_b, bias;
  char* out;
  long long out_group_stride, out_row_stride, out_column_stride;  // in bytes
  DType out_dtype;
  Activation activation;
  int has_bias;
  Store store;
} GemmParams;

typedef enum {
  SCALE_BY_ROW,     // find each row's amax, then quantize
  FIND_AMAX,        // only write each segment's amax
  SCALE_BY_AMAX,    // quantize with the amax in `given`
  SCALE_BY_FACTOR,  // quantize with the dequantization scale in `given`
} QuantizeStep;

enum {
  QUANTIZE_THREADS = 512,  // at most
  QUANTIZE_VECTORS = 4,    // of 16 bytes, that a thread keeps in registers
};

typedef struct {
  const char* x;
  char* data;
  float* scale;
  long long x_pitch, data_pitch;  // in bytes
  long long items;                // rows times segments
  FactorParams given;
  int columns, segment_columns, segments;
  float amax_limit;
  QuantizeStep step;
} QuantizeParams;

enum {
  WALK_THREADS = 256,
  WALK_STEPS = 4,        // units that a thread handles along a row
  TRANSPOSE_TILE = 128,  // bytes down and elements across
};

typedef struct {
  char* data;
  long long strides[MAX_RANK];  // in bytes, last dimension first
} WalkOperand;

// Visits arrays of one shape, tile by tile over their last two dimensions.
typedef struct {
  long long shape[MAX_RANK];  // last dimension first
  long long tiles_across, tiles_down, tiles;
  WalkOperand source, target, scale;
  int rank;
  DType source_dtype, target_dtype, scale_dtype;
  float scale_value;
} WalkParams;

FP8MM_ASSERT(sizeof(FactorParams) == 32);
FP8MM_ASSERT(sizeof(GemmParams) == 1024);
FP8MM_ASSERT(sizeof(QuantizeParams) == 104);
FP8MM_ASSERT(sizeof(WalkParams) == 328);
#ifndef __CUDACC_RTC__
FP8MM_ASSERT(offsetof(GemmParams, out_tail_map) == 640 && offsetof(GemmParams, m) == 768);
#endif
