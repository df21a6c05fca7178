// Single instructions that the compiler would not pick by itself.
#pragma once

#include "ptx/common.cuh"

namespace ptx {

// The special function unit's approximations are good to about two units in the last place.
DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The compiler would turn a tree of these into branches.
DEVICE float choose(bool condition, float if_true, float if_false) {
  float chosen;
  asm("{.reg .pred p; setp.ne.b32 p, %1, 0; selp.f32 %0, %2, %3, p;}"
      : "=f"(chosen)
      : "r"(u32{condition}), "f"(if_true), "f"(if_false));
  return chosen;
}

DEVICE void set_bit_unless_less(u32& bits, u32 bit, float value, float limit) {
  asm("{.reg .pred p; setp.geu.f32 p, %2, %3; @p or.b32 %0, %0, %1;}" : "+r"(bits) : "r"(bit), "f"(value), "f"(limit));
}

}  // namespace ptx
