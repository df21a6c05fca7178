// Reads the offsets of ragged groups, whatever they hold.
#pragma once

#include "params.h"
#include "ptx/global.cuh"

// Each lane of a warp holds one of 32 consecutive groups. The first past the last offset takes the rest of the axis.
struct GroupWindow {
  int next_group = 0;
  int begin = 0, end = 0;
  u32 units_end = 0;  // This counts the units of work of the lane's group and all earlier ones.

  DEVICE int group_of(int lane) const { return next_group - 32 + lane; }

  // Moves on to the next 32 groups. Offsets are clamped to the axis and to their running maximum. If all their
  // units come before `wanted`, every lane gets the last one's units_end, which is quicker.
  template <class Count>
  DEVICE void warp_advance(const OperandParams& offsets, int groups, int extent, Count units_in, u32 wanted = 0) {
    const int lane = ptx::lane_index(), group = next_group + lane;
    const int earlier_end = __shfl_sync(kAllLanes, end, 31);
    const u32 earlier_units = __shfl_sync(kAllLanes, units_end, 31);

    end = group < groups ? read(offsets, group, extent) : extent;
    end = max(min(end, extent), earlier_end);
    begin = __shfl_up_sync(kAllLanes, end, 1);
    if (__any_sync(kAllLanes, begin > end)) {
      UNROLL
      for (int step = 1; step < 32; step *= 2) end = max(end, __shfl_up_sync(kAllLanes, end, step));
      begin = __shfl_up_sync(kAllLanes, end, 1);
    }
    if (lane == 0) begin = earlier_end;
    next_group += 32;

    const u32 units = units_in(end - begin);
    units_end = earlier_units + __reduce_add_sync(kAllLanes, units);
    if (units_end <= wanted) return;
    units_end = units;
    UNROLL
    for (int step = 1; step < 32; step *= 2) {
      const u32 below = __shfl_up_sync(kAllLanes, units_end, step);
      if (lane >= step) units_end += below;
    }
    units_end += earlier_units;
  }

 private:
  // Settled offsets are read before the wait that would drop older ones from L1, so these loads pass it by.
  static DEVICE int read(const OperandParams& offsets, int group, int extent) {
    const char* address = offsets.data + group * offsets.group_stride;
    if (offsets.dtype == INT32) return ptx::load_from_l2<int>(address);
    return min(max(ptx::load_from_l2<i64>(address), i64{0}), i64{extent});
  }
};
