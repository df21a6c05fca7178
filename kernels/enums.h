// Codes and limits that the host and the kernels share. Valid as C and as CUDA C++.
#pragma once

#ifdef __CUDACC_RTC__
#define FP8MM_INLINE __device__ inline
#else
#define FP8MM_INLINE static inline
#endif

typedef enum { E4M3, E5M2, BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8, INT32, INT64, OTHER_DTYPE } DType;
typedef enum { NO_ACTIVATION, RELU, GELU, GELU_TANH, SILU } Activation;
// The last three have offsets, which say where each group ends on that axis.
typedef enum { DENSE, BATCHED, ALONG_M, ALONG_N, ALONG_K } Grouping;

// The arrays of a product. fp8mm/_base/operands.pxd describes each. XLA's calls pass the inputs in this order, so a new
// one goes just before OUT. The results come last.
typedef enum { A, B, SCALE_A, SCALE_B, BIAS, OFFSETS, RESIDUAL, OUT_SCALE, RMS_WEIGHT, OUT, INDICES, ROLE_COUNT } Role;

// Before x is normalized, `addend` is added to it, and the rounded sum goes to `total`. Both are dense, with x's shape
// and type, and rows of whole 16-byte vectors. Both are null if nothing is added.
typedef struct {
  const char* addend;
  char* total;
} Addition;

enum {
  MAX_RANK = 8,
  MAX_EXTENT = 1 << 30,  // TMA coordinates are 32-bit, and a tile may start near the end
  MAX_GROUPS = 1 << 16,
  SCALE_BLOCK = 128,  // the side of a block that shares a scale
  MAX_BEST = 256,     // the most results that matmul_topk keeps of a row
};

FP8MM_INLINE int is_ragged(Grouping grouping) { return grouping >= ALONG_M; }

// Whether the groups are parts of one matrix of results. Only the device then knows how many tiles there are.
FP8MM_INLINE int cuts_result(Grouping grouping) { return grouping == ALONG_M || grouping == ALONG_N; }

FP8MM_INLINE int element_bytes(DType dtype) {
  if (dtype == BFLOAT16 || dtype == FLOAT16) return 2;
  if (dtype == FLOAT32 || dtype == INT32) return 4;
  return dtype == FLOAT64 || dtype == INT64 ? 8 : 1;
}
