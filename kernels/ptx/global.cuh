// Predicated accesses of global memory. Under an `if`, each would get a branch of its own.
#pragma once

#include "ptx/common.cuh"

namespace ptx {

template <class Stored>
DEVICE void load_if(bool condition, const char* address, u32& bits) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u%3 %0, [%2];}"
               : "+r"(bits)
               : "r"(u32{condition}), "l"(address), "n"(8 * sizeof(Stored))
               : "memory");
}

DEVICE void load_if(bool condition, const char* address, u32& low, u32& high) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.v2.u32 {%0, %1}, [%3];}"
               : "+r"(low), "+r"(high)
               : "r"(u32{condition}), "l"(address)
               : "memory");
}

template <class Integer>
DEVICE Integer load_from_l2(const char* address) {
  Integer value;
  if constexpr (sizeof(Integer) == 4) {
    asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  } else {
    asm volatile("ld.global.cg.b64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  }
  return value;
}

DEVICE void prefetch_to_l2(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Starts to copy a float to shared memory. barrier_track_copies waits for it.
DEVICE void copy_if(bool condition, u32 target, const char* source) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 4;}"
               :
               : "r"(u32{condition}), "r"(target), "l"(source)
               : "memory");
}

DEVICE void copy_pair(u32 target, const u64* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(target), "l"(source) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void store_if(bool condition, char* address, u8 bits) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b8 [%1], %2;}"
               :
               : "r"(u32{condition}), "l"(address), "h"(u16{bits}));
}

DEVICE void store_if(bool condition, char* address, u16 bits) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2;}"
               :
               : "r"(u32{condition}), "l"(address), "h"(bits));
}

DEVICE void store_if(bool condition, char* address, u32 bits) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}"
               :
               : "r"(u32{condition}), "l"(address), "r"(bits));
}

DEVICE void store_if(bool condition, char* address, uint2 bits) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}"
               :
               : "r"(u32{condition}), "l"(address), "r"(bits.x), "r"(bits.y));
}

DEVICE void store_if(bool condition, char* address, uint4 bits) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}"
               :
               : "r"(u32{condition}), "l"(address), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
}

}  // namespace ptx
