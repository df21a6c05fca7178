// Quantizes where a scale spans several lines of x: by columns, by columns and rows at once, and by square blocks.
#include "column_tile.cuh"
#include "ptx/dependent_launch.cuh"

namespace {

struct GridPlace {
  u32 across, run, matrix;

  DEVICE explicit GridPlace(const TileQuantizeParams& params) {
    const u32 strip = blockIdx.x / params.tiles_across;
    across = blockIdx.x % params.tiles_across, run = strip % params.runs, matrix = strip / params.runs;
  }
};

// Columns take two launches of one grid: FIND_AMAX writes the maxima of each block's run of tiles, and SCALE_BY_AMAX
// combines them and quantizes. With `BothWays`, the same two reads of x also quantize its lines.
template <DType Input, DType Format, bool BothWays>
class ColumnQuantizer {
 public:
  DEVICE explicit ColumnQuantizer(const TileQuantizeParams& params) : params_(params), place_(params) {}

  DEVICE void run() const {
    __shared__ u32 shared[kColumns];
    if (threadIdx.x < kColumns) shared[threadIdx.x] = 0;
    __syncthreads();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    params_.step == FIND_AMAX ? find_maxima(shared) : quantize(shared);
  }

 private:
  using Tile = ColumnTile<Input>;
  using Part = typename Tile::Part;
  using Column = typename Tile::Column;
  static constexpr int kLines = Tile::kLines, kColumns = Tile::kColumns;

  DEVICE int first_column() const { return place_.across * kColumns; }

  DEVICE float* maxima_of(int run) const {
    return params_.maxima + (i64{place_.matrix} * params_.runs + run) * params_.line_length + first_column();
  }

  // Calls `before(line)` and `use(parts, line)` around the loads of each tile of the run. What lies outside x is zero.
  // The last visit goes backwards, so that it finds in L2 what the first one read last.
  template <bool IsLast, class Before, class Use>
  DEVICE void visit(Before before, Use use) const {
    const int column = first_column() + Tile::own_column(), count = params_.line_length - column;
    const char* const top = params_.x + place_.matrix * params_.x_matrix_stride + i64{column} * Part::kElementBytes;
    ROLLED
    for (int step = 0; step < params_.tiles_per_run; ++step) {
      const int tile = (IsLast ? params_.tiles_per_run - 1 - step : step) * params_.runs + place_.run;
      const int line = tile * TILE_LINES + Tile::own_line();
      if (!BothWays && (line >= params_.lines || count <= 0)) continue;  // Lines need every lane for their shuffles.
      before(line);
      Part parts[kLines] = {};
      Tile::load(parts, top + line * params_.x_pitch, params_.x_pitch, params_.lines - line, count);
      use(parts, line);
    }
  }

  // Non-negative floats order like their bits, and a maximum does not depend on the order of its terms.
  DEVICE void find_maxima(u32 (&maxima)[kColumns]) const {
    float amax[Part::kCount] = {};
    const auto use = [&](const Part(&parts)[kLines], int line) {
      float line_amax[kLines] = {};
      UNROLL
      for (int i = 0; i < Part::kCount; ++i) amax[i] = amax_of(Column{parts, i}, amax[i]);
      UNROLL
      for (int below = 0; below < kLines; ++below) line_amax[below] = amax_of(parts[below], 0);
      if constexpr (BothWays) warp_raise_line_maxima(line_amax, line);
    };
    visit<false>([](int) {}, use);
    UNROLL
    for (int i = 0; i < Part::kCount; ++i) atomicMax(&maxima[Tile::own_column() + i], __float_as_uint(amax[i]));
    __syncthreads();
    if (threadIdx.x < kColumns && first_column() + threadIdx.x < params_.line_length) {
      maxima_of(place_.run)[threadIdx.x] = __uint_as_float(maxima[threadIdx.x]);
    }
  }

  // Eight lanes share eight lines. At each step a lane hands over half of its lines, and it ends with one.
  DEVICE void warp_raise_line_maxima(float (&amax)[kLines], int line) const {
    UNROLL
    for (int half = kLines / 2; half > 0; half /= 2) {
      const bool is_upper = threadIdx.x & half;
      UNROLL
      for (int i = 0; i < half; ++i) {
        const float kept = is_upper ? amax[i + half] : amax[i], given = is_upper ? amax[i] : amax[i + half];
        amax[i] = fmaxf(kept, __shfl_xor_sync(kAllLanes, given, half));
      }
    }
    line += threadIdx.x % kLines;
    if (line < params_.lines) atomicMax(&params_.by_lines.maxima[line], __float_as_uint(amax[0]));
  }

  // Each lane brings the maximum of one of its eight lines.
  DEVICE void warp_quantize_lines(const Part (&parts)[kLines], int line, float amax) const {
    const LineQuantizeParams& lines = params_.by_lines;
    const Scaling scaling = Scaling::of_amax<Format>(amax, params_.amax_limit);
    const int column = first_column() + Tile::own_column(), own = line + threadIdx.x % kLines;
    if (place_.across == 0 && threadIdx.x < TILE_LINES && own < params_.lines) lines.scale[own] = scaling.scale;
    char* address = lines.data + line * lines.pitch + column;
    UNROLL
    for (int i = 0; i < kLines; ++i, address += lines.pitch) {
      const u64 codes = codes_of<Format>(parts[i], __shfl_sync(kAllLanes, scaling.multiplier, i, kLines));
      if (line + i < params_.lines) store_codes<Part::kCount>(address, params_.line_length - column, codes);
    }
  }

  // Leaves the bits of each column's multiplier in `shared`.
  DEVICE void find_multipliers(u32 (&shared)[kColumns]) const {
    const int column = threadIdx.x % kColumns;
    const bool is_inside = first_column() + column < params_.line_length;
    float amax = 0;
#pragma unroll 8
    for (int run = threadIdx.x / kColumns; run < (is_inside ? params_.runs : 0); run += TILE_THREADS / kColumns) {
      amax = fmaxf(amax, maxima_of(run)[column]);
    }
    atomicMax(&shared[column], __float_as_uint(amax));
    __syncthreads();
    if (threadIdx.x < kColumns && is_inside) {
      const Scaling scaling = Scaling::of_amax<Format>(__uint_as_float(shared[column]), params_.amax_limit);
      shared[column] = __float_as_uint(scaling.multiplier);
      if (place_.run == 0)
        params_.scale[i64{place_.matrix} * params_.line_length + first_column() + column] = scaling.scale;
    }
    __syncthreads();
  }

  DEVICE void quantize(u32 (&multipliers)[kColumns]) const {
    find_multipliers(multipliers);
    const int column = first_column() + Tile::own_column();
    char* const first_row = params_.data + place_.matrix * params_.data_matrix_stride + column * params_.data_pitch;
    float line_amax = 0;
    const auto load_line_amax = [&](int line) {
      line += threadIdx.x % kLines;
      if (BothWays) line_amax = line < params_.lines ? __uint_as_float(params_.by_lines.maxima[line]) : 0;
    };
    visit<true>(load_line_amax, [&](const Part(&parts)[kLines], int line) {
      UNROLL
      for (int i = 0; i < Part::kCount; ++i) {
        if (column + i >= params_.line_length) break;
        store_codes<kLines>(first_row + i * params_.data_pitch + line, params_.lines - line,
                            codes_of<Format>(Column{parts, i}, __uint_as_float(multipliers[Tile::own_column() + i])));
      }
      if constexpr (BothWays) warp_quantize_lines(parts, line, line_amax);
    });
  }

  const TileQuantizeParams& params_;
  const GridPlace place_;
};

// Each thread block quantizes one square, which it keeps in its registers.
template <DType Input, DType Format>
DEVICE void quantize_square(const TileQuantizeParams& params) {
  using Part = Vector<Input>;
  constexpr int kLanes = SCALE_BLOCK / Part::kCount, kLinesAtOnce = TILE_THREADS / kLanes;
  const GridPlace place(params);
  const int first_line = place.run * SCALE_BLOCK + threadIdx.x / kLanes;
  const int column = place.across * SCALE_BLOCK + threadIdx.x % kLanes * Part::kCount;
  const int count = params.line_length - column, line_end = count > 0 ? params.lines : 0;
  const char* const source = params.x + place.matrix * params.x_matrix_stride + i64{column} * Part::kElementBytes;
  char* const target = params.data + place.matrix * params.data_matrix_stride + column;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  Part parts[SCALE_BLOCK / kLinesAtOnce] = {};
  int line = first_line;
  UNROLL
  for (Part& part : parts) {
    if (line < line_end) part.load(source + line * params.x_pitch, count);
    line += kLinesAtOnce;
  }
  float amax = 0;
  UNROLL
  for (const Part& part : parts) amax = amax_of(part, amax);
  const Scaling scaling = Scaling::of_amax<Format>(row_maximum(amax), params.amax_limit);
  if (threadIdx.x == 0) params.scale[blockIdx.x] = scaling.scale;
  line = first_line;
  UNROLL
  for (const Part& part : parts) {
    if (line < line_end)
      store_codes<Part::kCount>(target + line * params.data_pitch, count, codes_of<Format>(part, scaling.multiplier));
    line += kLinesAtOnce;
  }
}

}  // namespace

#define TILE_KERNEL(name, blocks, ...)                                                                           \
  extern "C" __global__ __launch_bounds__(TILE_THREADS,                                                          \
                                          blocks) void name(const __grid_constant__ TileQuantizeParams params) { \
    __VA_ARGS__;                                                                                                 \
  }
#define TILE_KERNELS(suffix, input, format)                                                       \
  TILE_KERNEL(quantize_columns_##suffix, 3, ColumnQuantizer<input, format, false>(params).run())  \
  TILE_KERNEL(quantize_both_ways_##suffix, 3, ColumnQuantizer<input, format, true>(params).run()) \
  TILE_KERNEL(quantize_squares_##suffix, 2, quantize_square<input, format>(params))

FOR_EACH_CONVERSION(TILE_KERNELS)
