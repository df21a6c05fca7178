// One GEMM variant.
#include "gemm/kernel.cuh"

// Written by kernels/codegen.py: VARIANT_NAME and Config.
#include "generated/variant.cuh"

extern "C" __global__ __launch_bounds__(Config::kThreads, Config::kBlocksPerSm) void VARIANT_NAME(
    const __grid_constant__ GemmParams params) {
  gemm::report_sizes<Config>();
  gemm::run<Config>(params);
}
