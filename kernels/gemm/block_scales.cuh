// Block scales: the factor warp streams them through shared memory, and each promotion multiplies by them.
#pragma once

#include "floats.cuh"
#include "gemm/config.cuh"
#include "gemm/storage.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace gemm {

template <class Config>
class ScaleLoader {
 public:
  DEVICE ScaleLoader(const GemmParams& params, Storage<Config>& storage)
      : params_(params), ring_(storage.scales), slots_(ring_.barriers) {}

  // Scales outside the arrays are not loaded. The stale ones in their place feed only sums that are never stored.
  DEVICE void warp_load(const Tile& tile) {
    const OperandParams &a = params_.operands[SCALE_A], &b = params_.operands[SCALE_B];
    const int in_run = ptx::lane_index() % kRunBlocks, entry = ptx::lane_index() / kRunBlocks;
    const char* a_start = address_of(a, tile.group, tile.m + entry, tile.first_block + in_run);
    const char* b_start = address_of(b, tile.group, tile.first_block + in_run, 0);
    const bool is_bulk = suits_bulk_copies(a, tile);
    ROLLED
    for (int left = tile.k_blocks; left > 0; left -= kRunBlocks, slots_.advance()) {
      auto& block = ring_.runs[slots_.stage()][in_run];
      const int rows = in_run < left ? tile.row_end - tile.m - entry : 0;
      slots_.wait_empty();
      copy<Ring::kBEntries>(block.b + entry, b.dtype, [&](int further) {
        const WeightRow row(params_, tile.n + column_of(entry + further));
        return Source{b_start + (row.index >> params_.log_block_columns) * b.column_stride,
                      in_run < left && row.rows_left > 0 && entry + further < Ring::kBEntries};
      });
      if (!is_bulk) {
        const char* next = a_start;
        copy<Config::kTileM>(block.a + entry, a.dtype, [&](int further) {
          const Source source{next, further < rows};
          next += kEntriesAtOnce * a.row_stride;
          return source;
        });
      } else if (entry == 0 && rows > 0) {
        ptx::barrier_expect(slots_.full_barrier(), rows * sizeof(float));
        ptx::bulk_copy(ptx::shared_address(block.a), a_start, rows * sizeof(float), slots_.full_barrier());
      }
      ptx::barrier_track_copies(slots_.full_barrier());
      slots_.warp_commit();
      a_start += kRunBlocks * a.column_stride, b_start += kRunBlocks * b.row_stride;
    }
  }

 private:
  using Ring = ScaleRing<Config>;
  static constexpr int kRunBlocks = Config::kRunBlocks, kEntriesAtOnce = 32 / kRunBlocks;

  static DEVICE bool suits_bulk_copies(const OperandParams& a, const Tile& tile) {
    const u32 start = reinterpret_cast<u64>(address_of(a, tile.group, tile.m, 0));
    return Config::kTileM > 64 && a.dtype == FLOAT32 && a.row_stride == sizeof(float) &&
           (start | a.column_stride | (tile.row_end - tile.m) * sizeof(float)) % 16 == 0;
  }

  struct Source {
    const char* address;
    bool is_inside;
  };

  static DEVICE int column_of(u32 entry) {
    return Config::kScalesColumns ? entry : entry / 2 * Ring::kSegmentColumns + entry % 2 * GATE_RUN;
  }

  // `locate(further)` is called for the lane's entries in turn. Narrower floats pass through registers, a few at a
  // time, since an asynchronous copy cannot widen them.
  template <int Count, class Locate>
  static DEVICE void copy(float* target, DType dtype, Locate locate) {
    constexpr int kBatch = gcd(ceil_div(Count, kEntriesAtOnce), 4);
    ROLLED
    for (int first = 0; first < Count; first += kBatch * kEntriesAtOnce, target += kBatch * kEntriesAtOnce) {
      if (__builtin_expect(dtype == FLOAT32, 1)) {
        UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const Source source = locate(first + i * kEntriesAtOnce);
          ptx::copy_if(source.is_inside, ptx::shared_address(target + i * kEntriesAtOnce), source.address);
        }
        continue;
      }
      u32 bits[kBatch] = {};
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const Source source = locate(first + i * kEntriesAtOnce);
        ptx::load_if<u16>(source.is_inside, source.address, bits[i]);
      }
      UNROLL
      for (int i = 0; i < kBatch; ++i) target[i * kEntriesAtOnce] = widen(bits[i], dtype);
    }
  }

  const GemmParams& params_;
  Ring& ring_;
  Pipeline<Ring::kSlots> slots_;
};

// The mainloop's policy for adding a partial sum to its total. Rowwise scales play no part in that.
template <class Config, bool = Config::kScalesBlocks>
struct Promotion {
  struct Multipliers {
    DEVICE float add(float partial, float total, int) const { return total + partial; }
  };
  struct Scales {
    DEVICE Multipliers multiplied() const { return {}; }
  };

  DEVICE Promotion(Storage<Config>&, int) {}
  DEVICE void wait_for_run() const {}
  DEVICE Scales load(int, int) const { return {}; }
  DEVICE Multipliers read(int, int) const { return {}; }
  DEVICE void warp_release_run() {}
};

template <class Config>
class Promotion<Config, true> {
  using Ring = ScaleRing<Config>;
  static_assert(Config::kColumnBlocks == 1);
  // Along these sides of the MMA each row or column has a scale. Along the others, each segment has a pair.
  static constexpr bool kIsFineDown = !Config::kSwapped || Config::kScalesColumns;
  static constexpr bool kIsFineAcross = Config::kSwapped || Config::kScalesColumns;
  static constexpr int kPairs = Config::kWarpgroupColumns / (kIsFineAcross ? 8 : Ring::kSegmentColumns);

 public:
  // These are the distinct products of scales that a thread needs for one partial sum: each pair's, for its two rows.
  struct Multipliers {
    float products[4 * kPairs];

    DEVICE float add(float partial, float total, int i) const {
      const int index = kIsFineAcross ? i : 2 * i / Ring::kSegmentColumns * 4 + (i & 2) + i / 4 % 2;
      return __fmaf_rn(partial, products[index], total);
    }
  };

  struct Scales {
    float rows[2];
    float2 pairs[kPairs];

    DEVICE Multipliers multiplied() const {
      Multipliers multipliers;
      UNROLL
      for (int i = 0; i < 4 * kPairs; ++i)
        multipliers.products[i] = __fmul_rn(rows[i / 2 % 2], i % 2 ? pairs[i / 4].y : pairs[i / 4].x);
      return multipliers;
    }
  };

  DEVICE Promotion(Storage<Config>& storage, int tile_warp)
      : ring_(storage.scales),
        slots_(ring_.barriers),
        down_(kIsFineDown ? Config::first_row(tile_warp) + tile_warp % 4 * SLAB_ROWS + ptx::lane_index() / 4
                          : 2 * tile_warp),
        across_(kIsFineAcross ? Config::first_column(tile_warp) + ptx::lane_index() % 4 * 2
                              : Config::first_column(tile_warp) / Ring::kSegmentColumns * 2) {
    static_assert(kIsFineDown || Config::kTileWarps * Ring::kSegmentColumns == Config::kTileN);
  }

  DEVICE void wait_for_run() const { slots_.wait_full(); }

  // The run must have been awaited.
  DEVICE Scales load(int in_run, int row_block) const {
    const auto& block = ring_.runs[slots_.stage()][in_run];
    const float* down = (Config::kSwapped ? block.b : block.a) + down_ + row_block * Config::kRowBlockStride;
    const float* across = (Config::kSwapped ? block.a : block.b) + across_;
    Scales scales{{down[0], down[kIsFineDown ? 8 : 1]}};
    UNROLL
    for (int i = 0; i < kPairs; ++i)
      scales.pairs[i] = *reinterpret_cast<const float2*>(across + i * (kIsFineAcross ? 8 : 2));
    return scales;
  }

  // Call this just after the MMAs. The wait passes at once after a run's first, but keeps the compiler from moving the
  // loads up, where their latency would hold an MMA back. The pin keeps the products from moving down.
  DEVICE Multipliers read(int in_run, int row_block) const {
    wait_for_run();
    Multipliers multipliers = load(in_run, row_block).multiplied();
    ptx::pin_registers(multipliers.products);
    return multipliers;
  }

  DEVICE void warp_release_run() {
    slots_.warp_release();
    slots_.advance();
  }

 private:
  Ring& ring_;
  Pipeline<Ring::kSlots> slots_;
  int down_, across_;
};

}  // namespace gemm
