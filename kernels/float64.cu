// Finds the float64 rows that their float32 copy has lost, and fills their place in it with NaN.
#include "floats.cuh"
#include "walk.cuh"

namespace {

// The threads of blockDim.x share a row. They are either one warp, or the whole block.
DEVICE bool any_in_row(bool holds) { return blockDim.x > 32 ? __syncthreads_or(holds) : __any_sync(kAllLanes, holds); }

}  // namespace

extern "C" __global__ __launch_bounds__(WALK_THREADS) void mark_lost_rows(const __grid_constant__ WalkParams params) {
  visit_row(params, [&](const WalkTile& tile, i64 row, i64) {
    const char* const source = tile.row_start(params, params.source, row);
    const i64 length = params.shape[0];
    bool has_values = false;
    // Most rows show a value that float32 holds in the first round, so little of them is read.
    ROLLED
    for (i64 start = 0; start < length; start += WALK_STEPS * blockDim.x) {
      bool survives = false;
      UNROLL
      for (i64 step = 0, column = start + threadIdx.x; step < WALK_STEPS; ++step, column += blockDim.x) {
        if (column >= length) continue;
        const double value = *reinterpret_cast<const double*>(source + column * params.source.strides[0]);
        survives |= !(fabs(value) < 0x1p-126), has_values |= value != 0;
      }
      if (any_in_row(survives)) return;
    }
    if (!any_in_row(has_values)) return;
    char* const target = tile.row_start(params, params.target, row);
    ROLLED
    for (i64 column = threadIdx.x; column < length; column += blockDim.x) {
      *reinterpret_cast<u32*>(target + column * params.target.strides[0]) = 0x7FFFFFFF;
    }
  });
}
