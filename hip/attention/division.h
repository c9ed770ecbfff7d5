// How a sequence's work is divided among workgroups. The kernels and the planner both apply these rules.
//
// The rows of a KV head are its (token, query head) pairs, head fastest, so a tile of rows shares its keys.
// Where the tiles alone would leave the GPU idle, the keys are split too. That sets the order of a sum, so it
// follows from the sequence's own lengths and heads and from the device, never from the batch.
#pragma once

#include "common/tensor.h"

#ifndef HRX_DEVICE
#define HRX_HOST_OR_DEVICE inline
#else
#define HRX_HOST_OR_DEVICE HRX_DEVICE
#endif

namespace hrx::attention {

// Divides by a number that the host knows, in three instructions in place of twenty.
struct Divisor {
  int inverse;  // 2^(31 + shift) over the number, rounded up; unsigned
  int shift;    // log2 of the number, rounded up
};

// Exact for any `n` below 2^31.
HRX_HOST_OR_DEVICE u32 divide(u32 n, Divisor by) {
  return static_cast<u32>(u64{2 * n} * static_cast<u32>(by.inverse) >> 32) >> by.shift;
}

// The workgroups that share the query rows of one KV head. With a list of keys each token has its own.
HRX_HOST_OR_DEVICE int row_tiles(int q_len, int head_ratio, int tile_rows, bool listed) {
  const u32 rows = listed ? head_ratio : q_len * head_ratio;
  return (rows + tile_rows - 1) / tile_rows * (listed ? q_len : 1);
}

// One kernel's numbers on one device. All zeros: it never splits.
struct SplitRule {
  int most_groups;   // that run at once; a sequence takes no more...
  int least_groups;  // ...unless it would be left with fewer than these
  int most_splits;
  int short_bits, short_splits;  // for latency, so many splits may have as few as 2^short_bits keys,
  int short_rows;                // with up to so many rows
  int keys_for_each_group;  // past those, a split has this many for each of the sequence's unsplit groups,
  int long_keys;            // up to this many
};

// How many splits `keys` keys may be cut into, for `rows` rows that take `groups` workgroups unsplit. It
// never falls as `keys` grows, so the planner can size a grid by the cache's capacity.
HRX_HOST_OR_DEVICE u32 split_limit(const SplitRule& rule, u32 keys, u32 rows, u32 groups) {
  const auto least = [](u32 a, u32 b) { return a < b ? a : b; };
  const auto most = [](u32 a, u32 b) { return a < b ? b : a; };
  const u32 room = most(rule.most_groups, rule.least_groups + groups - 1);
  if (room < 2 * groups || keys <= rows) return 1;
  const u32 long_keys = least(groups * rule.keys_for_each_group, rule.long_keys);
  const u32 if_short = least(((keys - 1) >> rule.short_bits) + 1,
                             rows > static_cast<u32>(rule.short_rows) ? 1 : rule.short_splits);
  const u32 splits =
      least(least(most(if_short, (keys - 1) / long_keys + 1), rule.most_splits), room / groups);
  // A partial result is as large as a key, so a split with fewer keys than rows would move more than it
  // reads.
  return u64{splits - 1} * rows < keys ? splits : (keys - 1) / rows + 1;
}

HRX_HOST_OR_DEVICE u32 keys_in_each_split(u32 keys, u32 splits) {
  constexpr u32 kGranule = 64;  // whole key tiles on every target
  return ((keys - 1) / (splits * kGranule) + 1) * kGranule;
}

// A few queries on many keys, which a kernel that splits them too little leaves to another.
HRX_HOST_OR_DEVICE bool is_thin(u32 keys, u32 rows, u32 thin_keys) {
  return keys > thin_keys && keys / 4 > rows;
}

}  // namespace hrx::attention
