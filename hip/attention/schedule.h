// Counts each sequence's workgroups and partial results, where only the device knows the lengths.
//
// The host can then size a grid and a workspace by what the batch may need as a whole. If the partial results
// could outgrow the workspace, the split sequences go in several rounds, each with a schedule of its own.
#pragma once

#include "attention/work.h"

namespace hrx::attention {

template <class Config>
struct Schedule {
  using Params = ScheduleParams;
  static constexpr int kThreads = Config::threads;
  static constexpr int kWaves = kThreads / kWaveSize;

  struct Shared {
    u32 wave_sums[1 + kScheduleColumns][kWaves];
  };

  static HRX_DEVICE void run(const Params& params, Shared& shared) {
    const ScheduledShare& scheduled = params.shares[group_index()];
    AttentionParams p = params.call;
    p.share = scheduled.share;

    const int count = sequence_count(p);
    u32 all_split_turns = 0, totals[kScheduleColumns] = {};
    HRX_NO_UNROLL
    for (int first = 0; first <= count; first += kThreads) {
      const int batch = first + thread_index();
      const Sequence sequence = batch < count ? read_sequence(p, batch) : Sequence{};
      const u32 tiles = batch < count && takes(p, sequence) ? row_tiles(p, sequence) : 0;
      const u32 splits = tiles ? most_splits(p, sequence, tiles) : 1;
      const bool split = splits > 1;
      const u32 earlier =
          sum_before(split ? tiles * splits : 0, all_split_turns, shared.wave_sums[kScheduleColumns]);
      const bool due = static_cast<u32>(params.round) == (split ? earlier / scheduled.round_turns : 0);
      const u32 merged = split ? sequence.q_len : 0;
      const u32 own[kScheduleColumns] = {tiles * splits, merged * splits, merged};
      HRX_UNROLL
      for (int column = 0; column < kScheduleColumns; ++column) {
        const u32 before = sum_before(due ? own[column] : 0, totals[column], shared.wave_sums[column]);
        if (batch <= count) at<int>(locate(scheduled.schedule, batch, column)) = before;
      }
    }
  }

  // `total` plus the earlier threads' `own`. It then adds every thread's to `total`.
  static HRX_DEVICE u32 sum_before(u32 own, u32& total, u32 (&wave_sums)[kWaves]) {
    const LaneSums<u32> sums = sum_over_waves(sum_over_lanes(own), wave_sums);
    const u32 before = total + sums.before;
    total += sums.total;
    return before;
  }
};

}  // namespace hrx::attention
