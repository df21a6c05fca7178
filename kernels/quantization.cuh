// The arithmetic of quantization, which the quantize kernels and the fused GEMM variants share.
#pragma once

#include "floats.cuh"

// Values are multiplied by `multiplier` on the way to FP8, and by `scale` on the way back.
struct Scaling {
  float multiplier, scale;

  static DEVICE Scaling of_scale(float scale) { return {__frcp_rn(scale), scale}; }

  template <DType Format>
  static DEVICE Scaling of_amax(float amax, float amax_limit) {
    // The least scale is the least normal float, so the multiplier is finite.
    constexpr float kLargest = Format == E4M3 ? 448.0f : 57344.0f, kLeastAmax = kLargest * 0x1p-126f;
    amax = fmaxf(fminf(amax, amax_limit), kLeastAmax);
    return {__fdiv_rn(kLargest, amax), __fdiv_rn(amax, kLargest)};
  }
};

// 16 bytes of a row.
template <DType Input>
struct Vector {
  static constexpr int kElementBytes = Input == FLOAT32 ? 4 : 2, kCount = 16 / kElementBytes;
  u32 words[4];

  DEVICE void load_whole(const char* address) {
    const uint4 loaded = *reinterpret_cast<const uint4*>(address);
    words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
  }

  // Elements at or past `count` are zero, and are not read.
  template <bool IsWhole = false>
  DEVICE void load(const char* address, int count) {
    if (IsWhole || (count >= kCount && reinterpret_cast<u64>(address) % 16 == 0)) return load_whole(address);
    UNROLL
    for (int word = 0; word < 4; ++word) {
      const auto element = [&](int i) { return i < count ? load_float_bits(address + i * kElementBytes, Input) : 0; };
      words[word] = kCount == 4 ? element(word) : __byte_perm(element(2 * word), element(2 * word + 1), 0x5410);
    }
  }

  DEVICE void store_whole(char* address) const {
    *reinterpret_cast<uint4*>(address) = {words[0], words[1], words[2], words[3]};
  }

  DEVICE void add(const Vector& other) {
    const auto sum = [&](int i) { return __fadd_rn(raw(i), other.raw(i)); };
    UNROLL
    for (int word = 0; word < 4; ++word) {
      if constexpr (Input == FLOAT32) {
        words[word] = Packer<Input>{}(sum(word));
      } else {
        words[word] = Packer<Input>{}(sum(2 * word), sum(2 * word + 1));
      }
    }
  }

  DEVICE float raw(int i) const {
    const int byte = i * kElementBytes;
    return widen(words[byte / 4] >> byte % 4 * 8, Input);
  }

  DEVICE float operator[](int i) const { return finite_or_nan(raw(i)); }
};

template <int Count>
DEVICE void store_whole_codes(char* address, u64 codes) {
  if constexpr (Count == 8) {
    *reinterpret_cast<u64*>(address) = codes;
  } else {
    *reinterpret_cast<u32*>(address) = static_cast<u32>(codes);
  }
}

// Codes at or past `count` are not written.
template <int Count>
DEVICE void store_codes(char* address, int count, u64 codes) {
  if (count >= Count && reinterpret_cast<u64>(address) % Count == 0) return store_whole_codes<Count>(address, codes);
  ROLLED
  for (int i = 0; i < min(count, Count); ++i) address[i] = static_cast<char>(codes >> 8 * i);
}

// A part is anything that has kCount floats, among which infinities read as NaN.
template <class Part>
DEVICE float amax_of(const Part& part, float so_far) {
  UNROLL
  for (int i = 0; i < Part::kCount; ++i) so_far = fmaxf(so_far, fabsf(part[i]));
  return so_far;
}

// Returns the maximum over the lanes that hold one SCALE_BLOCK. The whole warp must call it.
template <class Part>
DEVICE float block_amax(const Part& part) {
  float amax = amax_of(part, 0);
  UNROLL
  for (int distance = SCALE_BLOCK / Part::kCount / 2; distance > 0; distance /= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  }
  return amax;
}

template <DType Format, class Part>
DEVICE u64 codes_of(const Part& part, float multiplier) {
  u64 packed = 0;
  UNROLL
  for (int i = 0; i < Part::kCount; i += 2) {
    packed |= u64{ptx::pack_float8<Format>(part[i] * multiplier, part[i + 1] * multiplier)} << 8 * i;
  }
  return packed;
}

// Returns the maximum over the warps along blockDim.x. Non-negative floats order like their bits.
DEVICE float row_maximum(float value) {
  __shared__ u32 warp_maxima[32];
  u32 bits = __reduce_max_sync(kAllLanes, __float_as_uint(value));
  if (blockDim.x > 32) {
    const int lane = ptx::lane_index();
    if (lane == 0) warp_maxima[threadIdx.x / 32] = bits;
    __syncthreads();
    bits = __reduce_max_sync(kAllLanes, lane < blockDim.x / 32 ? warp_maxima[lane] : 0);
  }
  return __uint_as_float(bits);
}

// Expands `define(suffix, input, format)` for every input type and format.
// clang-format off
#define FOR_EACH_CONVERSION(define)     \
  define(bfloat16_e4m3, BFLOAT16, E4M3) \
  define(bfloat16_e5m2, BFLOAT16, E5M2) \
  define(float16_e4m3, FLOAT16, E4M3)   \
  define(float16_e5m2, FLOAT16, E5M2)   \
  define(float32_e4m3, FLOAT32, E4M3)   \
  define(float32_e5m2, FLOAT32, E5M2)
// clang-format on
