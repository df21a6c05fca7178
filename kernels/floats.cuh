// Loads and stores of bfloat16, float16 or float32, where the type is known only at run time.
#pragma once

#include "params.h"
#include "ptx/convert.cuh"

// Loading and widening are separate so that many loads can be in flight before the first is used.
DEVICE u32 load_float_bits(const char* address, DType dtype) {
  return dtype == FLOAT32 ? *reinterpret_cast<const u32*>(address) : *reinterpret_cast<const u16*>(address);
}

DEVICE float widen(u32 bits, DType dtype) {
  if (dtype == FLOAT16) return ptx::from_float16(static_cast<u16>(bits));
  return __uint_as_float(dtype == BFLOAT16 ? bits << 16 : bits);
}

DEVICE float load_float(const char* address, DType dtype) { return widen(load_float_bits(address, dtype), dtype); }

DEVICE void store_float(char* address, float value, DType dtype) {
  if (dtype == FLOAT32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    const u32 pair = dtype == BFLOAT16 ? ptx::pack_bfloat16(value, 0) : ptx::pack_float16(value, 0);
    *reinterpret_cast<u16*>(address) = static_cast<u16>(pair);
  }
}
