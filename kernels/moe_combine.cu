// Adds up the weighted results of each token's experts, in slot order, and then the residual.
#include "epilogue_math.cuh"
#include "moe_params.h"
#include "ptx/dependent_launch.cuh"
#include "quantization.cuh"

namespace {

constexpr int kBatch = 8;  // A thread has the loads of this many slots in flight.

template <DType Type>
using Sums = float[Vector<Type>::kCount];

template <DType Type>
DEVICE void add_slots(const MoeParams& params, int token, int first, int column, Sums<Type>& sums) {
  using Part = Vector<Type == FLOAT16 ? BFLOAT16 : Type>;  // Until it is weighted, a result may pass float16's range.
  int rows[kBatch];
  u32 weights[kBatch];
  Part parts[kBatch] = {};
  UNROLL
  for (int i = 0; i < kBatch; ++i) rows[i] = first + i < params.top ? params.rows[token * params.top + first + i] : -1;
  UNROLL
  for (int i = 0; i < kBatch; ++i) {
    weights[i] =
        load_float_bits(address_of(params.weights, 0, token, min(first + i, params.top - 1)), params.weights.dtype);
  }
  // The last vector of a row may reach into its padding.
  const char* const results = params.results + i64{column} * Part::kElementBytes;
  UNROLL
  for (int i = 0; i < kBatch; ++i) {
    if (rows[i] >= 0) parts[i].load_whole(results + rows[i] * params.result_pitch);
  }
  UNROLL
  for (int i = 0; i < kBatch; ++i) {
    // A slot that has no row adds zero, whatever its weight is. That changes no sum, since none is minus zero.
    const float weight = rows[i] >= 0 ? widen(weights[i], params.weights.dtype) : 0;
    UNROLL
    for (int j = 0; j < Part::kCount; ++j) sums[j] = plus(sums[j], times(parts[i].raw(j), weight));
  }
}

// Whether the elements from this address on are one aligned Vector.
template <DType Type>
DEVICE bool is_vector(const OperandParams& operand, const char* address, int count) {
  return operand.dtype == Type && operand.column_stride == Vector<Type>::kElementBytes &&
         count >= Vector<Type>::kCount && reinterpret_cast<u64>(address) % 16 == 0;
}

template <DType Type>
DEVICE void store(const OperandParams& out, char* address, int count, const Sums<Type>& sums) {
  const Packer<Type> pack{};
  if (!is_vector<Type>(out, address, count)) {
    UNROLL
    for (int j = 0; j < Vector<Type>::kCount; ++j) {
      if (j < count) store_float(address + j * out.column_stride, sums[j], Type);
    }
  } else if constexpr (Type == FLOAT32) {
    *reinterpret_cast<float4*>(address) = {sums[0], sums[1], sums[2], sums[3]};
  } else {
    *reinterpret_cast<uint4*>(address) = {pack(sums[0], sums[1]), pack(sums[2], sums[3]), pack(sums[4], sums[5]),
                                          pack(sums[6], sums[7])};
  }
}

// Each thread finishes 16 bytes of the result.
template <DType Type>
DEVICE void combine(const MoeParams& params) {
  using Part = Vector<Type>;
  const int token = blockIdx.x / params.blocks_per_token;
  const int column = ((blockIdx.x - token * params.blocks_per_token) * COMBINE_THREADS + threadIdx.x) * Part::kCount;
  const int count = params.width - column;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (count <= 0) return;

  // The usual residual is asked for first, so that its latency passes with that of the slots.
  const char* const residual_address = address_of(params.residual, 0, token, column);
  const bool has_vector_residual = params.residual.data && is_vector<Type>(params.residual, residual_address, count);
  Part residual{};
  if (has_vector_residual) residual.load_whole(residual_address);

  Sums<Type> sums = {};
  ROLLED
  for (int first = 0; first < params.top; first += kBatch) add_slots<Type>(params, token, first, column, sums);
  if (has_vector_residual) {
    UNROLL
    for (int j = 0; j < Part::kCount; ++j) sums[j] = plus(sums[j], residual.raw(j));
  } else if (params.residual.data) {
    UNROLL
    for (int j = 0; j < Part::kCount; ++j) {
      sums[j] = plus(sums[j], load_element(params.residual, token, column + min(j, count - 1)));
    }
  }
  store<Type>(params.out, const_cast<char*>(address_of(params.out, 0, token, column)), count, sums);
}

}  // namespace

#define COMBINE_KERNEL(name, type)                                                                               \
  extern "C" __global__ __launch_bounds__(COMBINE_THREADS) void name(const __grid_constant__ MoeParams params) { \
    combine<type>(params);                                                                                       \
  }

COMBINE_KERNEL(moe_combine_bfloat16, BFLOAT16)
COMBINE_KERNEL(moe_combine_float16, FLOAT16)
COMBINE_KERNEL(moe_combine_float32, FLOAT32)
