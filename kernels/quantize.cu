// Quantizes rows to FP8. The threads of blockDim.x share one row, or one segment of it, and read it once.
#include "floats.cuh"
#include "ptx/dependent_launch.cuh"

namespace {

constexpr float kLeastAmax = 0x1p-100f;

// 16 bytes of a row.
template <DType Input>
struct Vector {
  static constexpr int kElementBytes = Input == FLOAT32 ? 4 : 2, kCount = 16 / kElementBytes;
  u32 words[4];

  // Elements at or past `count` are zero, and are not read.
  DEVICE void load(const char* address, int count) {
    if (count >= kCount && reinterpret_cast<u64>(address) % 16 == 0) {
      const uint4 loaded = *reinterpret_cast<const uint4*>(address);
      words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
      return;
    }
    UNROLL
    for (u32& word : words) word = 0;
    UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int byte = i * kElementBytes;
      if (i < count) words[byte / 4] |= load_float_bits(address + byte, Input) << byte % 4 * 8;
    }
  }

  // x * 0 + x is x, except that an infinity becomes NaN, which fmaxf passes over and the conversion keeps.
  DEVICE float operator[](int i) const {
    const int byte = i * kElementBytes;
    const float x = widen(words[byte / 4] >> byte % 4 * 8, Input);
    return __fmaf_rn(x, 0.0f, x);
  }

  DEVICE float amax(float so_far) const {
    UNROLL
    for (int i = 0; i < kCount; ++i) so_far = fmaxf(so_far, fabsf((*this)[i]));
    return so_far;
  }

  template <DType Format>
  DEVICE void store(char* address, int count, float multiplier) const {
    u64 codes = 0;
    UNROLL
    for (int i = 0; i < kCount; i += 2) {
      codes |= u64{ptx::pack_float8<Format>((*this)[i] * multiplier, (*this)[i + 1] * multiplier)} << 8 * i;
    }
    if (count < kCount || reinterpret_cast<u64>(address) % kCount != 0) {
      ROLLED
      for (int i = 0; i < min(count, kCount); ++i) address[i] = static_cast<char>(codes >> 8 * i);
    } else if constexpr (kCount == 8) {
      *reinterpret_cast<u64*>(address) = codes;
    } else {
      *reinterpret_cast<u32*>(address) = static_cast<u32>(codes);
    }
  }
};

// Non-negative floats order like their bits. A row wider than a warp has the block to itself.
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

template <DType Input, DType Format>
DEVICE void quantize(const QuantizeParams& params) {
  using Part = Vector<Input>;
  constexpr float kLargest = Format == E4M3 ? 448.0f : 57344.0f;
  const u32 item = blockIdx.x * blockDim.y + threadIdx.y;
  const u32 row = params.segments > 1 ? item / params.segments : item;
  const int begin = (item - row * params.segments) * params.segment_columns;
  const int first = begin + threadIdx.x * Part::kCount, step = blockDim.x * Part::kCount;
  const int end = min(begin + params.segment_columns, params.columns), first_unkept = first + QUANTIZE_VECTORS * step;
  const auto source = [&](i64 column) { return params.x + row * params.x_pitch + column * Part::kElementBytes; };
  char* const target = params.data + row * params.data_pitch;

  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (item >= params.items) return;

  Part kept[QUANTIZE_VECTORS] = {}, unkept;
  UNROLL
  for (int i = 0, column = first; i < QUANTIZE_VECTORS; ++i, column += step) {
    if (column < end) kept[i].load(source(column), end - column);
  }

  float amax = 0;
  if (params.step == SCALE_BY_ROW || params.step == FIND_AMAX) {
    UNROLL
    for (int i = 0; i < QUANTIZE_VECTORS; ++i) {
      if (first + i * step < end) amax = kept[i].amax(amax);
    }
    ROLLED
    for (int column = first_unkept; column < end; column += step) {
      unkept.load(source(column), end - column);
      amax = unkept.amax(amax);
    }
    amax = row_maximum(amax);
  } else {
    amax = params.given.data ? load_float(params.given.data, params.given.dtype) : params.given.value;
  }

  float multiplier;
  if (params.step == FIND_AMAX) {
    if (threadIdx.x == 0) params.scale[item] = amax;
    return;
  } else if (params.step == SCALE_BY_FACTOR) {
    multiplier = __frcp_rn(amax);
  } else {
    amax = fmaxf(fminf(amax, params.amax_limit), kLeastAmax);
    multiplier = __fdiv_rn(kLargest, amax);
    if (threadIdx.x == 0 && (params.step == SCALE_BY_ROW || item == 0)) params.scale[item] = __fdiv_rn(amax, kLargest);
  }

  UNROLL
  for (int i = 0, column = first; i < QUANTIZE_VECTORS; ++i, column += step) {
    if (column < end) kept[i].template store<Format>(target + column, end - column, multiplier);
  }
  ROLLED
  for (int column = first_unkept; column < end; column += step) {
    unkept.load(source(column), end - column);
    unkept.template store<Format>(target + column, end - column, multiplier);
  }
}

}  // namespace

// Three blocks on an SM keep enough loads in flight.
#define QUANTIZE_KERNEL(name, input, format)                                                            \
  extern "C" __global__ __launch_bounds__(QUANTIZE_THREADS,                                             \
                                          3) void name(const __grid_constant__ QuantizeParams params) { \
    quantize<input, format>(params);                                                                    \
  }

QUANTIZE_KERNEL(quantize_bfloat16_e4m3, BFLOAT16, E4M3)
QUANTIZE_KERNEL(quantize_bfloat16_e5m2, BFLOAT16, E5M2)
QUANTIZE_KERNEL(quantize_float16_e4m3, FLOAT16, E4M3)
QUANTIZE_KERNEL(quantize_float16_e5m2, FLOAT16, E5M2)
QUANTIZE_KERNEL(quantize_float32_e4m3, FLOAT32, E4M3)
QUANTIZE_KERNEL(quantize_float32_e5m2, FLOAT32, E5M2)
