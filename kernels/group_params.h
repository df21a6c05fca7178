// The parameters of the kernels that lay operands out for groups along K.
#pragma once

#include "params.h"

enum {
  GROUP_THREADS = 256,
  COPIED_BLOCKS = 8,  // A thread block of copy_groups takes this many blocks of K
  COPIED_ROWS = 16,   // from each of this many rows.
};

// Says where one block of the padded K comes from. Zeros follow its `count` elements, and an unused one has none.
typedef struct {
  int first, count;
  int group, starts_group;
} __attribute__((aligned(16))) BlockSource;

typedef struct {
  OperandParams offsets;
  int *ends, *block_ends;  // These say where each group ends in K, and in blocks of the padded K.
  BlockSource* sources;
  int groups, k, blocks;
} GroupCutParams;

// The operand is [rows, k], and its codes are [rows, blocks * BLOCK_K].
typedef struct {
  const BlockSource* sources;
  const char* x;
  char* codes;
  unsigned* maxima;   // These hold the bits of floats, and start as zeros.
  float* scales;      // Like the maxima, they are [groups, rows]. Those of an empty group are not written.
  long long x_pitch;  // This counts the bytes between rows of codes, and between steps of K in floats.
  int rows, k, blocks;
  float amax_limit;
  int tiles_across;  // The grid has one dimension, and this many thread blocks lie along x's contiguous axis.
} GroupLayoutParams;
