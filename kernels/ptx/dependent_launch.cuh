// Programmatic dependent launch: a kernel may start while the one before it still runs.
#pragma once

#include "ptx/common.cuh"

namespace ptx {

// Before this, nothing may be written to global memory, and only settled offsets may be read. No pointer may be
// __restrict__, since the compiler could hoist its loads above the wait.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Another library's kernel may take it that all but its predecessor have finished. So call this only after the wait,
// unless the next kernel is known to be ours.
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

}  // namespace ptx
