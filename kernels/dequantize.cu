// FP8 times a broadcast scale, for any strides.
#include "floats.cuh"
#include "walk.cuh"

extern "C" __global__ __launch_bounds__(WALK_THREADS) void dequantize(const __grid_constant__ WalkParams params) {
  visit_row(params, [&](const WalkTile& tile, i64 row, i64 first) {
    const char* source = tile.row_start(params, params.source, row);
    const char* scales = tile.row_start(params, params.scale, row);
    char* target = tile.row_start(params, params.target, row);
    float values[WALK_STEPS];
    UNROLL
    for (i64 step = 0, column = first; step < WALK_STEPS; ++step, column += blockDim.x) {
      if (column >= params.shape[0]) continue;
      const float scale = params.scale.data
                              ? load_float(scales + offset_along(params.scale, 0, column), params.scale_dtype)
                              : params.scale_value;
      values[step] = ptx::from_float8(source[column * params.source.strides[0]], params.source_dtype) * scale;
    }
    UNROLL
    for (i64 step = 0, column = first; step < WALK_STEPS; ++step, column += blockDim.x) {
      if (column >= params.shape[0]) continue;
      store_float(target + column * params.target.strides[0], values[step], params.target_dtype);
    }
  });
}

// Rows are contiguous and made of whole, aligned runs of eight codes, each of which has one scale.
extern "C" __global__ __launch_bounds__(WALK_THREADS,
                                        4) void dequantize_runs(const __grid_constant__ WalkParams params) {
  constexpr int kRun = sizeof(u64);
  visit_row(params, [&](const WalkTile& tile, i64 row, i64 first) {
    const u64* source = reinterpret_cast<const u64*>(tile.row_start(params, params.source, row));
    const char* scales = tile.row_start(params, params.scale, row);
    uint4* target = reinterpret_cast<uint4*>(tile.row_start(params, params.target, row));
    const i64 runs = params.shape[0] / kRun;
    u64 codes[WALK_STEPS];
    u32 scale_bits[WALK_STEPS] = {};
    UNROLL
    for (i64 step = 0, run = first; step < WALK_STEPS; ++step, run += blockDim.x) {
      if (run >= runs) continue;
      codes[step] = source[run];
      if (params.scale.data) {
        scale_bits[step] = load_float_bits(scales + offset_along(params.scale, 0, run * kRun), params.scale_dtype);
      }
    }
    UNROLL
    for (i64 step = 0, run = first; step < WALK_STEPS; ++step, run += blockDim.x) {
      if (run >= runs) continue;
      const float scale = params.scale.data ? widen(scale_bits[step], params.scale_dtype) : params.scale_value;
      float x[kRun];
      UNROLL
      for (int i = 0; i < kRun; ++i) {
        x[i] = ptx::from_float8(static_cast<u8>(codes[step] >> 8 * i), params.source_dtype) * scale;
      }
      const auto packed = [&](auto pack) {
        return uint4{pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
      };
      if (params.target_dtype == BFLOAT16) {
        target[run] = packed(Packer<BFLOAT16>{});
      } else if (params.target_dtype == FLOAT16) {
        target[run] = packed(Packer<FLOAT16>{});
      } else {
        reinterpret_cast<float4*>(target)[2 * run] = {x[0], x[1], x[2], x[3]};
        reinterpret_cast<float4*>(target)[2 * run + 1] = {x[4], x[5], x[6], x[7]};
      }
    }
  });
}
