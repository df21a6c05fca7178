// Quantizes rows to FP8. The threads of blockDim.x share one row, or one segment of it, and read it once.
#include "ptx/dependent_launch.cuh"
#include "quantization.cuh"

namespace {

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
    amax = load_scalar(params.given);
  }

  float multiplier;
  if (params.step == FIND_AMAX) {
    if (threadIdx.x == 0) params.scale[item] = amax;
    return;
  } else if (params.step == SCALE_BY_FACTOR) {
    multiplier = Scaling::of_scale(amax).multiplier;
  } else {
    const Scaling scaling = Scaling::of_amax<Format>(amax, params.amax_limit);
    multiplier = scaling.multiplier;
    if (threadIdx.x == 0 && (params.step == SCALE_BY_ROW || item == 0)) params.scale[item] = scaling.scale;
  }

  UNROLL
  for (int i = 0, column = first; i < QUANTIZE_VECTORS; ++i, column += step) {
    if (column < end) Part::store(target + column, end - column, kept[i].template codes<Format>(multiplier));
  }
  ROLLED
  for (int column = first_unkept; column < end; column += step) {
    unkept.load(source(column), end - column);
    Part::store(target + column, end - column, unkept.template codes<Format>(multiplier));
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
