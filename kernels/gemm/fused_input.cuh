// A fused variant's input. Every block quantizes the few rows for itself, while its first weights arrive.
#pragma once

#include "gemm/storage.cuh"
#include "ptx/tma.cuh"
#include "quantization.cuh"

namespace gemm {

// The codes stay in shared memory for all the block's tiles: for each block of K, one swizzled line for each row.
template <class Config, DType Input>
class InputQuantizer {
 public:
  DEVICE InputQuantizer(const GemmParams& params, Storage<Config>& storage)
      : params_(params), input_(params.input), storage_(storage) {}

  DEVICE void consumers_quantize(const ClusterPlace& place) const {
    if (!input_.is_static) {
      ROLLED
      for (int row = 0; row < params_.m; ++row) warp_find_maximum(row);
      Consumers::sync();
    }
    ROLLED
    for (int row = 0; row < params_.m; ++row) {
      const Scaling scaling = warp_scaling(row);
      if (threadIdx.x == 0) storage_.factors[0].scale_a[row] = scaling.scale;
      encode(row, scaling.multiplier, place);
    }
    ptx::async_proxy_fence();
    Consumers::sync();
  }

 private:
  using Part = Vector<Input>;
  using Consumers = ptx::WarpBarrier<3, Config::kConsumerWarps>;
  static constexpr int kBatch = 4, kStep = 32 * Config::kConsumerWarps * Part::kCount;

  // Calls `use(part, column)` for this thread's parts from `begin` to `end`. Those past the row's end are zero.
  template <class Use>
  DEVICE void visit(int row, int begin, int end, Use use) const {
    ROLLED
    for (int first = begin + threadIdx.x * Part::kCount; first < end; first += kBatch * kStep) {
      Part parts[kBatch] = {};
      UNROLL
      for (int i = 0, column = first; i < kBatch; ++i, column += kStep) {
        if (column < min(end, input_.k)) parts[i].load_whole(input_.x + row * input_.pitch + column * Part::kElementBytes);
      }
      UNROLL
      for (int i = 0, column = first; i < kBatch; ++i, column += kStep) {
        if (column < end) use(parts[i], column);
      }
    }
  }

  // Non-negative floats order like their bits.
  DEVICE void warp_find_maximum(int row) const {
    float amax = 0;
    visit(row, 0, input_.k, [&](const Part& part, int) { amax = part.amax(amax); });
    const u32 bits = __reduce_max_sync(kAllLanes, __float_as_uint(amax));
    if (ptx::lane_index() == 0) storage_.input_maxima[row * Config::kConsumerWarps + threadIdx.x / 32] = bits;
  }

  DEVICE Scaling warp_scaling(int row) const {
    if (input_.is_static) return Scaling::of_scale(load_scalar(params_.scale_a));
    const u32 bits = storage_.input_maxima[row * Config::kConsumerWarps + ptx::lane_index() % Config::kConsumerWarps];
    return Scaling::of_amax<E4M3>(__uint_as_float(__reduce_max_sync(kAllLanes, bits)), input_.amax_limit);
  }

  DEVICE void encode(int row, float multiplier, const ClusterPlace& place) const {
    const int begin = place.first_block(params_) * BLOCK_K;
    visit(row, begin, begin + place.k_blocks(params_) * BLOCK_K, [&](const Part& part, u32 column) {
      const u32 line = (column - begin) / BLOCK_K * params_.m + row;
      Part::store_whole(storage_.input(params_) + line * BLOCK_K + (column % BLOCK_K ^ line % SWIZZLE_ROWS * 16),
                        column < input_.k ? part.template codes<E4M3>(multiplier) : 0);
    });
  }

  const GemmParams& params_;
  const InputParams& input_;
  Storage<Config>& storage_;
};

template <class Config>
DEVICE void consumers_quantize_input(const GemmParams& params, Storage<Config>& storage, const ClusterPlace& place) {
  if (params.input.dtype == BFLOAT16) {
    InputQuantizer<Config, BFLOAT16>(params, storage).consumers_quantize(place);
  } else if (params.input.dtype == FLOAT16) {
    InputQuantizer<Config, FLOAT16>(params, storage).consumers_quantize(place);
  } else {
    InputQuantizer<Config, FLOAT32>(params, storage).consumers_quantize(place);
  }
}

}  // namespace gemm
