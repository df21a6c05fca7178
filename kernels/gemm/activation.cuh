// The epilogue's activations. Each passes NaN on.
#pragma once

#include "enums.h"
#include "ptx/common.cuh"

namespace gemm {

// IEEE division would be a subroutine call, which serializes the kernel's MMAs.
DEVICE float times_sigmoid(float x, float argument) { return __fdividef(x, 1.0f + expf(-argument)); }

template <int Count>
DEVICE void activate(float (&values)[Count], Activation activation) {
  constexpr float kSqrtHalf = 0.70710678f, kTwoSqrtTwoOverPi = 1.59576912f;
  if (activation == NO_ACTIVATION) return;
  if (activation == RELU) {
    UNROLL
    for (float& x : values) x = x < 0 ? 0 : x;
  } else if (activation == GELU) {
    // erfc keeps the negative tail, where 1 + erf cancels.
    UNROLL
    for (float& x : values) x = 0.5f * x * erfcf(-x * kSqrtHalf);
  } else {
    // gelu_tanh is a sigmoid too: (1 + tanh(u)) / 2 = sigmoid(2u).
    UNROLL
    for (float& x : values) {
      x = times_sigmoid(x, activation == SILU ? x : kTwoSqrtTwoOverPi * (x + 0.044715f * x * x * x));
    }
  }
}

}  // namespace gemm
