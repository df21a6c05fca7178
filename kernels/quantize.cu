// Quantizes rows to FP8. The threads of blockDim.x share one row, or one segment of it, and read it once.
// A row that is wider than a warp has the block to itself.
#include "ptx/dependent_launch.cuh"
#include "rms_norm.cuh"

namespace {

// A thread's share of a row. It keeps the first vectors in registers, and reads any others again for each visit.
template <DType Input, DType Format, bool Normalizes, RowKind Kind>
class RowShare {
 public:
  using Part = Vector<Input>;
  static constexpr bool kIsRegular = Kind != ANY_ROWS;
  static constexpr int kKept = Kind == THIN_ROWS ? 1 : QUANTIZE_VECTORS;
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
    const bool adds = Normalizes && params_.addition.addend;
    if (adds && !kIsRegular) add_in_memory();
    visit_kept(end_, [&](int i, int column) { load(kept_[i], source_, column); });
    if constexpr (Normalizes) {
      visit_kept(end_, [&](int i, int column) { norm_.preload_weights(weights_[i], column, end_ - column); });
      if (adds && kIsRegular) add_in_registers();
      float squares[kKept] = {};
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
    char* const address = params_.data + row * params_.data_pitch + column;
    const u64 codes = codes_of<Format>(part, multiplier);
    if constexpr (!kIsRegular) return store_codes<Part::kCount>(address, end_ - column, codes);
    if (column < end_) store_whole_codes<Part::kCount>(address, codes);
  }

 private:
  static DEVICE int step() { return blockDim.x * Part::kCount; }

  DEVICE void load(Part& part, const char* start, int column) const {
    part.template load<kIsRegular>(start + i64{column} * Part::kElementBytes, end_ - column);
  }

  DEVICE i64 dense_offset() const { return i64{row} * params_.columns * Part::kElementBytes; }

  DEVICE void add(Part& part, const Part& addend, int column) const {
    part.add(addend);
    part.store_whole(params_.addition.total + dense_offset() + i64{column} * Part::kElementBytes);
  }

  DEVICE void add_in_registers() {
    Part addends[kKept] = {};
    visit_kept(end_, [&](int i, int column) { load(addends[i], params_.addition.addend + dense_offset(), column); });
    visit_kept(end_, [&](int i, int column) { add(kept_[i], addends[i], column); });
  }

  // Afterwards the thread's source is the total, of which it reads only what it wrote itself.
  DEVICE void add_in_memory() {
    ROLLED
    for (int column = first_; column < end_; column += step()) {
      Part part, addend;
      load(part, source_, column), load(addend, params_.addition.addend + dense_offset(), column);
      add(part, addend, column);
    }
    source_ = params_.addition.total + dense_offset();
  }

  template <class Use>
  DEVICE void visit_kept(int limit, Use use) const {
    UNROLL
    for (int i = 0, column = first_; i < kKept; ++i, column += step()) {
      if (column < limit) use(i, column);
    }
  }

  template <class Use>
  DEVICE void visit_unkept(int limit, Use use) const {
    if constexpr (kIsRegular) return;
    ROLLED
    for (int column = first_ + kKept * step(); column < limit; column += step()) {
      Part part;
      load(part, source_, column);
      use(part, column);
    }
  }

  const QuantizeParams& params_;
  RmsNorm<Input, kIsRegular> norm_;
  const char* source_;
  int first_, end_;
  Part kept_[kKept] = {}, weights_[kKept] = {};
};

template <DType Input, DType Format, bool Normalizes, RowKind Kind>
DEVICE void quantize_rows(const QuantizeParams& params) {
  RowShare<Input, Format, Normalizes, Kind> share(params);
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
template <DType Input, DType Format, bool Normalizes, RowKind Kind>
DEVICE void quantize_blocks(const QuantizeParams& params) {
  RowShare<Input, Format, Normalizes, Kind> share(params);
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

#define ROW_KERNEL(name, blocks, ...)                                                                        \
  extern "C" __global__ __launch_bounds__(QUANTIZE_THREADS,                                                  \
                                          blocks) void name(const __grid_constant__ QuantizeParams params) { \
    __VA_ARGS__(params);                                                                                     \
  }
// Three blocks on an SM keep enough loads in flight. The other kernels need more registers than that allows.
#define ROW_KERNELS(suffix, input, format, kind)                                       \
  ROW_KERNEL(quantize_rows_##suffix, 3, quantize_rows<input, format, false, kind>)     \
  ROW_KERNEL(quantize_blocks_##suffix, 2, quantize_blocks<input, format, false, kind>) \
  ROW_KERNEL(normalize_rows_##suffix, 2, quantize_rows<input, format, true, kind>)     \
  ROW_KERNEL(normalize_blocks_##suffix, 2, quantize_blocks<input, format, true, kind>)
#define ALL_KINDS(suffix, input, format)               \
  ROW_KERNELS(thin_##suffix, input, format, THIN_ROWS) \
  ROW_KERNELS(kept_##suffix, input, format, KEPT_ROWS) \
  ROW_KERNELS(any_##suffix, input, format, ANY_ROWS)

FOR_EACH_CONVERSION(ALL_KINDS)
