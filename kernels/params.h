// The parameters of every kernel, defined once for the host (C) and the device (CUDA C++).
#pragma once

#include "enums.h"

#ifdef __CUDACC_RTC__
#define FP8MM_ASSERT(condition) static_assert(condition, #condition)
#else
#include <stdalign.h>
#define FP8MM_ASSERT(condition) _Static_assert(condition, #condition)
#endif

enum {
  BLOCK_K = 128,     // one stage's share of K: one swizzle span, and the promotion interval
  SWIZZLE_ROWS = 8,  // a TMA box in a stage starts at a multiple of this many rows
  MAX_STAGES = 16,
  RECIPROCAL_BITS = 20,
  SLAB_ROWS = 16,    // A slab is the box of one TMA store.
  SLAB_PITCH = 128,  // Its rows have at most this many bytes.
  GATE_RUN = 8,      // A gated tile takes this many columns from the gate and from the other half in turn.
};

typedef struct {
  unsigned long long opaque[16];
} __attribute__((aligned(64))) TensorMap;

// An array as a stack of matrices, one for each group. A stride is 0 along an axis where the array does not vary.
typedef struct {
  const char* data;                                   // NULL for a constant
  long long group_stride, row_stride, column_stride;  // in bytes
  float value;                                        // of a constant
  DType dtype;
} OperandParams;

// L2 policies, as PTX's createpolicy makes them.
#define EVICT_NORMAL 0x1000000000000000ull
#define EVICT_FIRST 0x12F0000000000000ull

typedef enum { TMA_STORE, SHIFTED_STORE, PACKED_STORE, MASKED_STORE } Store;

// The common epilogues have unrolled code of their own. Code for every combination would not fit in the wheel.
typedef enum {
  PLAIN_FINISH,      // It scales, adds the bias and rounds to 16 bits.
  ACTIVATED_FINISH,  // It also activates or gates.
  ADDED_FINISH,      // It adds a paired residual instead, or keeps float32, or both.
  ROLLED_FINISH,     // It does anything, a piece at a time.
} Finish;

// TMA takes four times as long over a row that lies outside an operand, so the last box is an edge: what remains
// after the whole ones, or half a box on a ragged axis. The rest of its stage is stale, and feeds only sums that are
// never stored.
typedef struct {
  TensorMap whole, edge;
} OperandMaps;

// What the planner decides for a shape. The kernel reads its geometry from here.
typedef struct {
  int variant;                           // an index into the catalog
  int log_cluster_m, log_cluster_n;      // 1 where a pair of blocks shares an operand, else 0
  int split_k;                           // how many planes of a cluster share K
  int k_slices;                          // how many clusters share K, and leave their sums in scratch memory
  int blocks_per_sm;                     // how many blocks its shared memory leaves room for
  int tile_rows;                         // the rows of a in a tile, which may be fewer than the variant's
  int tile_columns;                      // the same for b, under the skinny schedule
  int cluster_tiles_m, cluster_tiles_n;  // in one group; that of a ragged axis is unused
  int clusters;                          // in the grid
  int band;                              // how many cluster tiles along M are walked together, for reuse in L2
  int stages;
  int warp_buffers, warp_buffer_bytes;
  int input_bytes;          // the shared memory for the row that a fused variant quantizes
  int spare_bytes;          // unused shared memory, which keeps the next kernel's blocks from crowding onto some SMs
  int has_settled_offsets;  // Their writer had finished before this kernel could start.
  int starts_alone;         // It is no dependent launch.
  unsigned long long b_policy, out_policy;  // the L2 policies for loads of b and for stores
} Choice;

// A row's share of `keys` is its `best` leaders, in descending order, and then room for `capacity` candidates. Those
// that find no room displace leaders instead, which is slow but loses none.
typedef struct {
  unsigned long long* keys;
  unsigned* counts;  // of the candidates that asked for room
  int best, capacity;
  int column_step;  // The pass scores every column_step-th column of b.
} Shortlist;

typedef struct {
  OperandMaps a_maps, b_maps;
  TensorMap out_map, out_tail_map;

  Choice choice;
  Grouping grouping;
  int m, k, groups;                       // Slices of K take the place of groups.
  int n, result_columns;                  // When gated, n counts both halves, each padded to a multiple of GATE_RUN.
  int k_blocks_per_plane, longer_planes;  // the quotient and remainder of K's blocks over the planes of all slices
  int planes_per_group;                   // split_k if the groups are slices, else 0
  int log_block_columns;                  // With block scales, this many columns share each of b's.
  unsigned cluster_tiles;                 // of all groups; the largest number if the groups cut the result
  unsigned quick_tiles, band_reciprocal;  // up to this index, a multiplication divides by `band`
  int a_group_step, b_group_step;         // 1 if the operand has a matrix for each group, else 0
  unsigned given;                         // a bit for each Role that the call has
  Activation activation;
  int gated;
  Finish finish;
  int has_paired_residual;  // Its elements lie in aligned pairs along the rows, so a thread loads two at once.
  Store store;
  float amax_limit;  // for a fused variant that is given no SCALE_A
  OperandParams operands[ROLE_COUNT];
  Shortlist shortlist;  // for a selecting variant
} GemmParams;

#ifdef __CUDACC_RTC__
template <class Params>
FP8MM_INLINE bool has(const Params& params, Role role) {
  return params.given >> role & 1;
}
#endif

enum { SELECT_THREADS = 256 };

typedef struct {
  Shortlist list;
  const float* scores;  // These are [rows, pitch], or NULL if the list holds them.
  long long pitch;
  int rows, columns;
  float* values;  // These are [rows, best], or NULL if the list is to be started afresh for another pass.
  char* indices;
  DType index_dtype;
} SelectParams;

enum { SLICE_SUM_THREADS = 256, SLICE_SUM_COLUMNS = 4 };

// `sums` is [slices, m, pitch], where the pitch is a multiple of SLICE_SUM_COLUMNS.
typedef struct {
  const float* sums;
  int slices, m, n, pitch;
  unsigned given;
  Activation activation;
  OperandParams operands[ROLE_COUNT];
} SliceSumParams;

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

// A quantizer's code is fetched anew for each launch, since other kernels run in between. So the common rows have short
// kernels of their own. They are made of whole, aligned vectors, and any weights and addend are laid out alike.
typedef enum {
  THIN_ROWS,  // A thread has one vector.
  KEPT_ROWS,  // A thread has up to QUANTIZE_VECTORS.
  ANY_ROWS,
  ROW_KINDS,
} RowKind;

typedef struct {
  const char* x;
  char* data;
  float* scale;
  long long x_pitch, data_pitch;               // in bytes
  long long items;                             // rows times segments
  long long scale_row_step, scale_block_step;  // in floats, between block scales
  OperandParams given, rms_weight;
  Addition addition;
  int columns, segment_columns, segments;
  float amax_limit, rms_eps;
  QuantizeStep step;
  int feeds_product;  // The next kernel is one of ours, so it may start before the previous one has finished.
} QuantizeParams;

enum {
  TILE_THREADS = 256,
  TILE_LINES = 128,       // A line is whatever is contiguous in x.
  TILE_LINE_BYTES = 256,  // of a tile that is quantized across its lines
};

// These are the further results of a single matrix that is quantized both ways.
typedef struct {
  char* data;
  float* scale;
  unsigned* maxima;  // These hold the bits of floats, and start as zeros.
  long long pitch;
} LineQuantizeParams;

// Quantizes a stack of matrices tile by tile. A grid is (tiles across a matrix) x (runs of tiles down it) x matrices,
// in one dimension.
typedef struct {
  const char* x;
  char* data;
  float *scale, *maxima;                                               // `maxima` is [matrices, runs, line_length].
  long long x_pitch, x_matrix_stride, data_pitch, data_matrix_stride;  // in bytes
  int lines, line_length;
  int tiles_across, runs, tiles_per_run;
  float amax_limit;
  QuantizeStep step;
  LineQuantizeParams by_lines;
} TileQuantizeParams;

enum {
  WALK_THREADS = 256,
  WALK_STEPS = 4,        // units that a thread handles along a row
  TRANSPOSE_TILE = 128,  // bytes down and elements across
};

typedef struct {
  char* data;
  long long strides[MAX_RANK];  // in bytes, last dimension first
  unsigned blocked_axes;        // a bit for each dimension along which SCALE_BLOCK indices share an element
} WalkOperand;

// Visits arrays of one shape, tile by tile over their last two dimensions.
typedef struct {
  long long shape[MAX_RANK];  // last dimension first
  long long tiles_across, tiles_down, tiles;
  WalkOperand source, target, scale;
  WalkOperand offsets;  // In a gather, each element of the source lies this many bytes further on.
  int rank;
  DType source_dtype, target_dtype, scale_dtype;
  float scale_value;
} WalkParams;

// Both compilers must lay these out alike.
FP8MM_ASSERT(sizeof(OperandParams) == 40 && sizeof(Choice) == 96 && alignof(GemmParams) == 64);
