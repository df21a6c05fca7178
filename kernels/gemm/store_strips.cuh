// The unrolled store. It takes 16-bit and float32 results that TMA can address, and plain ones with contiguous rows.
#pragma once

#include "gemm/fragment.cuh"
#include "ptx/global.cuh"
#include "ptx/matrix.cuh"
#include "ptx/tma.cuh"

namespace gemm {

// Returns once the warp's TMA stores have read their source.
DEVICE void warp_wait_for_buffer() {
  if (ptx::warp_elect()) ptx::tma_store_wait<0>();
  __syncwarp();
}

// The tensor cores idle while this runs, and two warps cannot hide a branch. So each branch covers a whole strip.
template <class Config>
class StripStore {
 public:
  DEVICE StripStore(const WarpTile<Config>& part, char* buffer) : part_(part), params_(part.params), buffer_(buffer) {}

  // Most products want bfloat16 and nothing else. Their code is short and lies in one piece, so it is soon fetched.
  DEVICE bool is_bare() const {
    return (params_.finish == PLAIN_FINISH) & (params_.operands[OUT].dtype == BFLOAT16) & !has(params_, BIAS) &
           part_.can_store_by_tma(first_row(Config::kRowBlocks - 1));
  }

  DEVICE void warp_store_bare(const typename Config::Sums& sums) {
    UNROLL
    for (int block = 0; block < Config::kRowBlocks; ++block) {
      if (has_rows(block)) store_bare(sums[block], block);
    }
  }

  DEVICE void warp_store(typename Config::Sums& sums) {
    static_assert(kColumns % 16 == 0);
    // The row blocks share the longer kinds of code, by moving up into the first one's registers.
    const auto for_each_block = [&](auto store) {
      ROLLED
      for (int block = 0; has_rows(block);) {
        store(block);
        if (++block == Config::kRowBlocks) return;
        UNROLL
        for (int i = 0; i < (Config::kRowBlocks - 1) * kColumns / 2; ++i) {
          sums[i / (kColumns / 2)][i % (kColumns / 2)] = sums[i / (kColumns / 2) + 1][i % (kColumns / 2)];
        }
      }
    };
    if (params_.finish == ADDED_FINISH) {
      for_each_block([&](int block) { store_added(sums[0], block); });
    } else if (params_.finish == ACTIVATED_FINISH) {
      for_each_block([&](int block) { store_activated(sums[0], block); });
    } else {
      UNROLL
      for (int block = 0; block < Config::kRowBlocks; ++block) {
        if (!has_rows(block)) return;
        store_plain(sums[block], block);
      }
    }
  }

 private:
  static constexpr int kColumns = Config::kWarpgroupColumns, kStripColumns = Config::kStripColumns;
  static constexpr int kChunkColumns = 8, kChunkBytes = 16, kSlabColumns = SLAB_PITCH / 2;

  static DEVICE constexpr int width_from(int first, int most) {
    return kColumns - first < most ? kColumns - first : most;
  }

  DEVICE int first_row(int block) const { return part_.tile.m + part_.first_row + block * Config::kRowBlockStride; }
  DEVICE bool has_rows(int block) const { return first_row(block) < part_.tile.row_end; }

  template <int Columns, Bias Adds = Bias::kIfGiven>
  DEVICE Fragment<Config, Columns> scaled(const float* sums, int block, int first) const {
    Fragment<Config, Columns> fragment(part_, block, first);
    fragment.template scale<Adds>([&](auto use) { use(sums + first / 2, Columns / 2); });
    return fragment;
  }

  // Each of these four takes a row block's strips from column `First` on.
  template <int First = 0>
  DEVICE void store_bare(const float* sums, int block) {
    constexpr int kWidth = width_from(First, kStripColumns);
    const auto strip = scaled<kWidth, Bias::kNever>(sums, block, First);
    u32 matrices[kWidth / 4];
    strip.template pack_as<BFLOAT16>(matrices);
    store_matrices<kWidth, kSlabColumns>(matrices, strip.m, strip.n);
    if constexpr (First + kWidth < kColumns) store_bare<First + kWidth>(sums, block);
  }

  template <int First = 0>
  DEVICE void store_plain(const float* sums, int block) {
    constexpr int kWidth = width_from(First, kStripColumns);
    const auto strip = scaled<kWidth>(sums, block, First);
    u32 matrices[kWidth / 4];
    strip.pack(matrices);
    if (__builtin_expect(part_.can_store_by_tma(strip.m), 1)) {
      store_matrices<kWidth, kSlabColumns>(matrices, strip.m, strip.n);
    } else {
      store_shifted(matrices, strip.m, strip.n, strip.columns);
    }
    if constexpr (First + kWidth < kColumns) store_plain<First + kWidth>(sums, block);
  }

  // The arithmetic has no branch inside, so the special function unit's work overlaps the rest. A strip is one slab
  // wide here and below, since a wider one would spill.
  template <int First = 0>
  DEVICE void store_activated(const float* sums, int block) {
    constexpr int kWidth = width_from(First, kSlabColumns);
    Fragment<Config, kWidth> strip(part_, block, First);
    const auto activate = [&](auto finish) {
      with_activation<QuickFunctions>(params_.activation, [&](auto function) {
        strip.template scale<Bias::kAlways>([&](auto use) { use(sums + First / 2, kWidth / 2); });
        strip.template apply<true>(function);
        finish(function);
      });
    };
    if (params_.gated) {
      activate([&](auto) { strip.gate(); });
      store_pairs<kWidth / 2, kSlabColumns / 2>(strip);
    } else {
      activate([&](auto function) { strip.template apply<false>(function); });
      store_pairs<kWidth, kSlabColumns>(strip);
    }
    if constexpr (First + kWidth < kColumns) store_activated<First + kWidth>(sums, block);
  }

  template <int First = 0>
  DEVICE void store_added(const float* sums, int block) {
    constexpr int kWidth = width_from(First, kSlabColumns);
    auto strip = scaled<kWidth>(sums, block, First);
    if (has(params_, RESIDUAL)) strip.add_paired_residual();
    if (params_.operands[OUT].dtype != FLOAT32) {
      store_pairs<kWidth, kSlabColumns>(strip);
    } else if (part_.can_store_by_tma(strip.m)) {
      store_floats(strip);
    } else {
      strip.template visit<8>(params_.operands[OUT], [&](int i, char* address, bool is_inside) {
        ptx::store_if(is_inside, address, Packer<FLOAT32>{}(strip.values[i], strip.values[i + 1]));
      });
    }
    if constexpr (First + kWidth < kColumns) store_added<First + kWidth>(sums, block);
  }

  // The launcher has made sure that TMA can address the result, but the last rows of a group go out directly.
  template <int Width, int Whole, class Strip>
  DEVICE void store_pairs(const Strip& strip) {
    u32 matrices[Width / 4];
    strip.pack(matrices);
    if (__builtin_expect(part_.can_store_by_tma(strip.m), 1))
      return store_matrices<Width, Whole>(matrices, strip.m, strip.n);
    const auto store = [&](int i, char* address, bool is_inside) {
      ptx::store_if(is_inside, address, matrices[i / 2]);
    };
    strip.template visit<4>(params_.operands[OUT], store, 0, Width / 2);
  }

  template <int Width, int Whole>
  DEVICE void store_matrices(const u32* matrices, int m, int n) {
    const int row = ptx::lane_index() % SLAB_ROWS, half = ptx::lane_index() / SLAB_ROWS;
    store_slabs<2, Whole, Width>(m, n, [&](int column, auto address_of) {
      if (column % 16) return;
      if (column + kChunkColumns == Width) {
        ptx::warp_store_two_matrices(ptx::shared_address(address_of(row, 0)), &matrices[column / 4]);
      } else {
        ptx::warp_store_matrices(ptx::shared_address(address_of(row, half * kChunkColumns)), &matrices[column / 4]);
      }
    });
  }

  // Half a strip of floats fills the smallest buffer.
  template <int First = 0, int Columns>
  DEVICE void store_floats(const Fragment<Config, Columns>& strip) {
    constexpr int kWidth = Columns - First < kStripColumns / 2 ? Columns - First : kStripColumns / 2;
    const auto pair_at = [&](int i) { return Packer<FLOAT32>{}(strip.values[i], strip.values[i + 1]); };
    const int lane = ptx::lane_index();
    store_slabs<4, SLAB_PITCH / 4, kWidth>(strip.m, strip.n + First, [&](int column, auto address_of) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        *reinterpret_cast<uint2*>(address_of(lane / 4 + 8 * half, lane % 4 * 2)) =
            pair_at((First + column) / 2 + 2 * half);
      }
    });
    if constexpr (First + kWidth < Columns) store_floats<First + kWidth>(strip);
  }

  // Stores `Width` columns of `Size` bytes as slabs of `Whole` columns, and a tail that has a tensor map of its own.
  // `stage(column, address_of)` is called for every eighth column, and `address_of` takes a row and further columns.
  template <int Size, int Whole, int Width, class Stage>
  DEVICE void store_slabs(int m, int n, Stage stage) {
    constexpr int kSlabBytes = SLAB_ROWS * Whole * Size;
    if (used_ + staged_bytes(Width * Size) > params_.choice.warp_buffer_bytes) {
      warp_wait_for_buffer();
      used_ = 0;
    }
    char* const slabs = buffer_ + used_;
    used_ += staged_bytes(Width * Size);
    UNROLL
    for (int column = 0; column < Width; column += kChunkColumns) {
      const int slab = column / Whole, pitch = (slab < Width / Whole ? Whole : Width % Whole) * Size;
      stage(column, [&](u32 row, u32 further) {
        const u32 offset = row * pitch + further * Size, along = column % Whole * Size;
        return slabs + slab * kSlabBytes +
               (pitch & (pitch - 1) ? offset + along : ptx::swizzled(offset, pitch) ^ along);
      });
    }
    ptx::async_proxy_fence();
    __syncwarp();
    if (ptx::warp_elect()) {
      UNROLL
      for (int slab = 0; slab < ceil_div(Width, Whole); ++slab) {
        ptx::tma_store(slab < Width / Whole ? params_.out_map : params_.out_tail_map,
                       {n + slab * Whole, m, part_.out_group()}, ptx::shared_address(slabs) + slab * kSlabBytes,
                       params_.choice.out_policy);
      }
      ptx::tma_store_commit();
    }
  }

  DEVICE char* staged_chunk(int row, u32 chunk) const {
    return buffer_ + row * kStripColumns * 2 +
           (chunk % (kStripColumns / kChunkColumns) ^ row % SWIZZLE_ROWS) * kChunkBytes;
  }

  // For rows that start anywhere. Half a warp takes a row, and shifts it into the aligned chunks that lie within it.
  template <int Count>
  DEVICE void store_shifted(const u32 (&matrices)[Count], int m, int n, int columns) {
    const u32 lane = ptx::lane_index(), chunk = lane % 16, half = lane / 16;
    warp_wait_for_buffer();
    used_ = params_.choice.warp_buffer_bytes;
    UNROLL
    for (int i = 0; i < Count / 4; ++i) {
      ptx::warp_store_matrices(ptx::shared_address(staged_chunk(lane % SLAB_ROWS, 2 * i + half)), &matrices[4 * i]);
    }
    __syncwarp();

    const int rows = part_.tile.row_end - m;
    char* address = part_.out_address(m + half, n);
    UNROLL
    for (int top = 0; top < SWIZZLE_ROWS; top += 2, address += 2 * params_.operands[OUT].row_stride) {
      const int row = top + half, head = -static_cast<u32>(reinterpret_cast<u64>(address)) % kChunkBytes / 2;
      const int first = head + chunk * kChunkColumns;
      // Up to seven values come before a row's first whole chunk, and as many after its last. Each lane takes one.
      const int edge = chunk + (chunk < head ? 0 : max(columns - head, 0) & -kChunkColumns);
      // Rows that are eight apart are aligned alike, and swizzled alike.
      UNROLL
      for (int below = 0; below < SLAB_ROWS; below += SWIZZLE_ROWS) {
        const auto staged = [&](u32 index) { return staged_chunk(row, index) + below * kStripColumns * 2; };
        const uint4 whole = shifted(*reinterpret_cast<const uint4*>(staged(chunk)),
                                    *reinterpret_cast<const uint4*>(staged(chunk + 1)), head);
        const u16 single = reinterpret_cast<const u16*>(staged(u32(edge) / kChunkColumns))[edge & kChunkColumns - 1];
        char* const start = address + below * params_.operands[OUT].row_stride;
        ptx::store_if(row + below < rows && first + kChunkColumns <= columns, start + 2 * first, whole);
        ptx::store_if(row + below < rows && edge < columns, start + 2 * edge, single);
      }
    }
  }

  // Eight of these sixteen 16-bit values, from `first` on.
  static DEVICE uint4 shifted(uint4 low, uint4 high, int first) {
    u32 words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    UNROLL
    for (int i = 0; i < 6; ++i) words[i] = first & 4 ? words[i + 2] : words[i];
    UNROLL
    for (int i = 0; i < 5; ++i) words[i] = first & 2 ? words[i + 1] : words[i];
    UNROLL
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], first * 16);
    return {words[0], words[1], words[2], words[3]};
  }

  const WarpTile<Config>& part_;
  const GemmParams& params_;
  char* buffer_;
  int used_ = 0;
};

}  // namespace gemm
