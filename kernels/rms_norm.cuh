// RMSNorm on the way to FP8: x * rsqrt(mean(x * x) + eps) * weight.
#pragma once

#include "ptx/global.cuh"
#include "quantization.cuh"

template <DType Input, bool Regular>
class RmsNorm {
 public:
  using Source = Vector<Input>;

  struct Part {
    static constexpr int kCount = Source::kCount;
    float values[kCount];
    DEVICE float operator[](int i) const { return values[i]; }
  };

  DEVICE explicit RmsNorm(const QuantizeParams& params) : params_(params) {}

  DEVICE void prefetch_weight(int column) const { ptx::prefetch_to_l2(address_of(params_.rms_weight, 0, 0, column)); }

  static DEVICE float sum_of_squares(const Source& x, float so_far) {
    UNROLL
    for (int i = 0; i < Source::kCount; ++i) so_far = fmaf(x.raw(i), x.raw(i), so_far);
    return so_far;
  }

  // Each run of 32 vectors is summed by itself, and then the runs are. That order is the same however many threads
  // share the row, so a row's codes do not depend on the number of rows.
  template <int Vectors>
  DEVICE void find_rms(const float (&squares)[Vectors]) {
    __shared__ float all_runs[Vectors * QUANTIZE_THREADS / 32];
    const int lane = ptx::lane_index(), warps = blockDim.x / 32, count = Vectors * warps;
    float* const runs = all_runs + threadIdx.y * count;
    // Every lane gets every sum, so each is stored by another. A store for each would keep the sums from overlapping.
    float own = 0;
    UNROLL
    for (int i = 0; i < Vectors; ++i) {
      const float run = warp_sum(squares[i]);
      if (lane == i) own = run;
    }
    if (lane < Vectors) runs[lane * warps + threadIdx.x / 32] = own;
    warps > 1 ? __syncthreads() : __syncwarp();
    const float total = warp_sum((lane < count ? runs[lane] : 0) + (lane + 32 < count ? runs[lane + 32] : 0));
    inverse_rms_ = __frcp_rn(__fsqrt_rn(__fdiv_rn(total, params_.columns) + params_.rms_eps));
  }

  // Weights that are laid out like x can be loaded along with it, and be kept as they are.
  DEVICE void preload_weights(Source& weights, int column, int count) const {
    if (is_like_x())
      weights.template load<Regular>(params_.rms_weight.data + i64{column} * Source::kElementBytes, count);
  }

  // `x` lies at `column`, and `count` of its elements are inside the row.
  DEVICE Part apply(const Source& x, const Source& preloaded, int column, int count) const {
    const OperandParams& weight = params_.rms_weight;
    Part part;
    if (is_like_x()) {
      UNROLL
      for (int i = 0; i < Part::kCount; ++i) part.values[i] = preloaded.raw(i);
    } else if (weight.dtype == FLOAT32 && weight.column_stride == sizeof(float)) {
      load_float32_weights(part, column, count);
    } else {
      UNROLL
      for (int i = 0; i < Part::kCount; ++i) part.values[i] = i < count ? load_element(weight, 0, column + i) : 0;
    }
    UNROLL
    for (int i = 0; i < Part::kCount; ++i) part.values[i] = finite_or_nan(x.raw(i) * inverse_rms_ * part.values[i]);
    return part;
  }

 private:
  static DEVICE float warp_sum(float value) {
    UNROLL
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }

  DEVICE bool is_like_x() const {
    return Regular || (params_.rms_weight.dtype == Input && params_.rms_weight.column_stride == Source::kElementBytes);
  }

  DEVICE void load_float32_weights(Part& part, int column, int count) const {
    UNROLL
    for (int first = 0; first < Part::kCount; first += Vector<FLOAT32>::kCount) {
      Vector<FLOAT32> weights;
      weights.load(params_.rms_weight.data + i64{column + first} * weights.kElementBytes, count - first);
      UNROLL
      for (int i = 0; i < weights.kCount; ++i) part.values[first + i] = weights.raw(i);
    }
  }

  const QuantizeParams& params_;
  float inverse_rms_;
};
