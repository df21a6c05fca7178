// Conversions between float32 and the narrower types. All round to nearest even.
#pragma once

#include "enums.h"
#include "ptx/common.cuh"

namespace ptx {

DEVICE u32 pack_bfloat16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_float16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Saturates, and turns NaN into 0x7F.
template <DType Format>
DEVICE u16 pack_float8(float low, float high) {
  u16 pair;
  if constexpr (Format == E4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DEVICE float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE float from_float8(u8 code, DType format) {
  if (format == E5M2) return from_float16(code << 8);
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16{code}));
  return from_float16(static_cast<u16>(pair));
}

}  // namespace ptx
