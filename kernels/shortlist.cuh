// A row's best scores, as keys that order them exactly. params.h describes the shortlist that holds them.
#pragma once

#include "params.h"
#include "ptx/common.cuh"

// From the top, a key holds the score in an order-preserving form, the complement of its column, a bit that every real
// key has, and a bit that remembers a minus zero. So no two scores of a row have the same key, and zero is below all.
namespace keys {

constexpr u64 kIsReal = 2, kIsMinusZero = 1;
constexpr int kColumnShift = 2;
static_assert(u64{MAX_EXTENT} << kColumnShift == 1ull << 32);
constexpr u32 kSign = 1u << 31;

// The addition makes both zeros positive, and gives every NaN the bits that rank highest.
DEVICE u32 rank_of(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.0f));
  return bits ^ (bits >> 31 | kSign);
}

DEVICE float score_of_rank(u32 rank) { return __uint_as_float(rank & kSign ? rank ^ kSign : ~rank); }

DEVICE u32 tie_breaker(u32 column) { return ~column << kColumnShift | kIsReal; }

DEVICE u64 of(float score, u32 column) {
  return u64{rank_of(score)} << 32 | tie_breaker(column) | (__float_as_uint(score) == kSign ? kIsMinusZero : 0);
}

DEVICE float score(u64 key) { return key & kIsMinusZero ? -0.0f : score_of_rank(key >> 32); }

DEVICE int column(u64 key) { return ~static_cast<u32>(key) >> kColumnShift; }

// This ranks just below the key, and above every lower one.
DEVICE u64 placeholder_below(u64 key) { return key & ~(kIsReal | kIsMinusZero); }

}  // namespace keys

DEVICE u64* leaders_of(const Shortlist& list, int row) { return list.keys + i64{row} * (list.best + list.capacity); }

DEVICE u64* candidates_of(const Shortlist& list, int row) { return leaders_of(list, row) + list.best; }

// A key that is not above this cannot be among the row's best. It only rises.
DEVICE const u64* floor_of(const Shortlist& list, int row) { return leaders_of(list, row) + list.best - 1; }

// Each place keeps the larger key and passes the smaller on, so the outcome is the same in any order of the threads.
DEVICE void insert_leader(const Shortlist& list, int row, u64 key) {
  u64* const leaders = leaders_of(list, row);
  ROLLED
  for (int place = 0; place < list.best - 1; ++place) key = min(key, atomicMax(leaders + place, key));
  atomicMax(leaders + list.best - 1, key);
}
