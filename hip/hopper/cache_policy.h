// How a decode's keys pass through L2.
#pragma once

#include "arch/hopper_intrinsics.h"
#include "attention/work.h"

namespace hrx::attention::hopper {

// Keys are read once. Marked as passing, they leave other kernels' results in L2, and do not wait for those
// to be written back. That is worth 4 us on an H100, but costs 3% of its bandwidth.
HRX_DEVICE CachePolicy policy_for_keys(const AttentionParams& p, const Work& work, u32 key_bytes) {
  constexpr u64 kMostPassingBytes = 224 << 20;
  const u32 keys = greater(work.slots.range.end - work.slots.range.begin, 0);
  return CachePolicy::of(u64{keys} * p.work_items <= kMostPassingBytes / key_bytes);
}

}  // namespace hrx::attention::hopper
