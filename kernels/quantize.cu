// Quantizes rows to FP8. The threads of blockDim.x share one row, or one segment of it, and read it once.
// A row that is wider than a warp has the block to itself.
#include "ptx/dependent_launch.cuh"
#include "rms_norm.cuh"

namespace {

// A thread's share of a row. It keeps the first vectors in registers, and reads any others again for each visit.
template <DType Input, DType Format, bool Normalizes>
class RowShare {
 public:
  using Part = Vector<Input>;
  const u32 item, row;

  DEVICE explicit RowShare(const QuantizeParams& params)
      : item(blockIdx.x * blockDim.y + threadIdx.y),
        row(params.segments > 1 ? item / params.segments : item),
        params_(params),
        norm_(params) {
    const int begin = (item - row * params.segments) * params.segment_columns;
    source_ = params.x + row * params.x_pitch;
    first_ = begin + threadIdx.x * Part::kCount, end_ = min(begin + params.segment_columns, params.columns);
  }

  // Returns whether the thread has a row.
  DEVICE bool wait_and_load() {
    // One block is enough, and more would queue up for the same lines.
    if (Normalizes && item == 0) visit_kept(end_, [&](int, int column) { norm_.prefetch_weight(column); });
    if (params_.feeds_product) ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    if (item >= params_.items) return false;
    visit_kept(end_, [&](int i, int column) { load(kept_[i], column); });
    if constexpr (Normalizes) {
      visit_kept(end_, [&](int i, int column) { norm_.preload_weights(weights_[i], column, end_ - column); });
      float squares[QUANTIZE_VECTORS] = {};
      visit_kept(end_, [&](int i, int) { squares[i] = norm_.sum_of_squares(kept_[i], 0); });
      visit_unkept(end_, [&](const Part& part, int) { squares[0] = norm_.sum_of_squares(part, squares[0]); });
      norm_.find_rms(squares);
    }
    return true;
  }

  // Calls `use(part, column)` for the thread's parts. With `whole_warps`, lanes past the row's end take part with
  // zeros.
  template <class Use>
  DEVICE void visit(bool whole_warps, Use use) const {
    const int limit = end_ + (whole_warps ? ptx::lane_index() * Part::kCount : 0);
    if constexpr (Normalizes) {
      visit_kept(limit,
                 [&](int i, int column) { use(norm_.apply(kept_[i], weights_[i], column, end_ - column), column); });
      visit_unkept(limit, [&](const Part& part, int column) {
        Part weights = {};
        norm_.preload_weights(weights, column, end_ - column);
        use(norm_.apply(part, weights, column, end_ - column), column);
      });
    } else {
      visit_kept(limit, [&](int i, int column) { use(kept_[i], column); });
      visit_unkept(limit, use);
    }
  }

  template <class Values>
  DEVICE void store(const Values& part, int column, float multiplier) const {
    store_codes<Part::kCount>(params_.data + row * params_.data_pitch + column, end_ - column,
                              codes_of<Format>(part, multiplier));
  }

 private:
  static DEVICE int step() { return blockDim.x * Part::kCount; }

  DEVICE void load(Part& part, int column) const {
    part.load(source_ + i64{column} * Part::kElementBytes, end_ - column);
  }

  template <class Use>
  DEVICE void visit_kept(int limit, Use use) const {
    UNROLL
    for (int i = 0, column = first_; i < QUANTIZE_VECTORS; ++i, column += step()) {
      if (column < limit) use(i, column);
    }
  }

  template <class Use>
  DEVICE void visit_unkept(int limit, Use use) const {
    ROLLED
    for (int column = first_ + QUANTIZE_VECTORS * step(); column < limit; column += step()) {
      Part part;
      load(part, column);
      use(part, column);
    }
  }

  const QuantizeParams& params_;
  RmsNorm<Input> norm_;
  const char* source_;
  int first_, end_;
  Part kept_[QUANTIZE_VECTORS] = {}, weights_[QUANTIZE_VECTORS] = {};
};

template <DType Input, DType Format, bool Normalizes>
DEVICE void quantize_rows(const QuantizeParams& params) {
  RowShare<Input, Format, Normalizes> share(params);
  if (!share.wait_and_load()) return;

  float amax = 0;
  if (params.step == SCALE_BY_ROW || params.step == FIND_AMAX) {
    share.visit(false, [&](const auto& part, int) { amax = amax_of(part, amax); });
    amax = row_maximum(amax);
  } else {
    amax = load_element(params.given);
  }

  float multiplier;
  if (params.step == FIND_AMAX) {
    if (threadIdx.x == 0) params.scale[share.item] = amax;
    return;
  } else if (params.step == SCALE_BY_FACTOR) {
    multiplier = Scaling::of_scale(amax).multiplier;
  } else {
    const Scaling scaling = Scaling::of_amax<Format>(amax, params.amax_limit);
    multiplier = scaling.multiplier;
    if (threadIdx.x == 0 && (params.step == SCALE_BY_ROW || share.item == 0)) params.scale[share.item] = scaling.scale;
  }
  share.visit(false, [&](const auto& part, int column) { share.store(part, column, multiplier); });
}

// Each SCALE_BLOCK of a row has a scale, so only the lanes that hold it exchange anything.
template <DType Input, DType Format, bool Normalizes>
DEVICE void quantize_blocks(const QuantizeParams& params) {
  RowShare<Input, Format, Normalizes> share(params);
  if (!share.wait_and_load()) return;
  float* const scales = params.scale + share.row * params.scale_row_step;
  share.visit(true, [&](const auto& part, u32 column) {
    const Scaling scaling = Scaling::of_amax<Format>(block_amax(part), params.amax_limit);
    if (column % SCALE_BLOCK == 0 && column < params.columns) {
      scales[column / SCALE_BLOCK * params.scale_block_step] = scaling.scale;
    }
    share.store(part, column, scaling.multiplier);
  });
}

}  // namespace

// Three blocks on an SM keep enough loads in flight. The other kernels need more registers than that allows.
#define ROW_KERNEL(name, blocks, ...)                                                                        \
  extern "C" __global__ __launch_bounds__(QUANTIZE_THREADS,                                                  \
                                          blocks) void name(const __grid_constant__ QuantizeParams params) { \
    __VA_ARGS__(params);                                                                                     \
  }
#define ROW_KERNELS(suffix, input, format)                                       \
  ROW_KERNEL(quantize_rows_##suffix, 3, quantize_rows<input, format, false>)     \
  ROW_KERNEL(quantize_blocks_##suffix, 2, quantize_blocks<input, format, false>) \
  ROW_KERNEL(normalize_rows_##suffix, 2, quantize_rows<input, format, true>)     \
  ROW_KERNEL(normalize_blocks_##suffix, 2, quantize_blocks<input, format, true>)

FOR_EACH_CONVERSION(ROW_KERNELS)
