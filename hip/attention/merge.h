// Kernels that work on finished partial results.
#pragma once

#include "attention/epilogue.h"

namespace hrx::attention {

// A wave holds `WaveRuns` runs of one row. Lanes that far apart have different splits of the same run. Sums
// go in trees of pairs, so up to eight splits give the same bits in one lane as in eight.
template <int WaveRuns, int Count>
HRX_DEVICE PartialRun join_splits(const PartialRun (&parts)[Count]) {
  const auto sum_of = [&](const auto& term) HRX_INLINE_LAMBDA {
    float terms[Count];
    HRX_UNROLL
    for (int i = 0; i < Count; ++i) terms[i] = term(parts[i]);
    return across_lanes<WaveRuns>(tree_sum<Count>(terms),
                                  [](float a, float b) HRX_INLINE_LAMBDA { return a + b; });
  };
  PartialRun merged = PartialRun::none();
  SoftmaxState& whole = merged.state;
  HRX_UNROLL
  for (int i = 0; i < Count; ++i) whole.max = max_number(whole.max, parts[i].state.max);
  whole.max =
      across_lanes<WaveRuns>(whole.max, [](float a, float b) HRX_INLINE_LAMBDA { return max_number(a, b); });
  whole.sum = sum_of([&](const PartialRun& part) HRX_INLINE_LAMBDA { return part.state.sum_at(whole.max); });
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) {
    merged.mean.value[i] = sum_of([&](const PartialRun& part) HRX_INLINE_LAMBDA {
      return part.mean.value[i] * part.state.share_of(whole);
    });
  }
  return merged;
}

// Joins a sequence's splits. A wave takes some channels of one row; with few of those, its lanes read several
// splits side by side, so a short merge waits for memory once. With many, it takes one round of splits.
template <class Config>
struct MergeSplits {
  using Params = AttentionParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;
  static constexpr int kWaveRuns = Config::channels / kChunkSize;
  static constexpr int kSplitLanes = kWaveSize / kWaveRuns;
  static constexpr int kInFlight = Config::in_flight;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    merge_rows(p);
    wait_for_previous_kernel();  // even with nothing to merge, or the next kernel could overtake it
  }

  static HRX_DEVICE void merge_rows(const Params& p) {
    // With a schedule, the host knows only a bound on the rows, and launches fewer waves.
    u32 wave = group_index() * (kThreads / kWaveSize) + wave_index();
    HRX_NO_UNROLL
    while (merge_wave(reread(p), wave) && HRX_RARELY(p.schedule.data))
      wave += p.work_items * (kThreads / kWaveSize);
  }

  // False past the last row.
  static HRX_DEVICE bool merge_wave(const Params& p, u32 wave) {
    const u32 index = divide(wave, p.by_merge_row_waves), query = divide(index, p.by_q_heads);
    const int head = index - query * p.q.extent[kHead];
    ScheduledItem token = {static_cast<int>(divide(query, p.by_q_len)), 0};
    token.index = query - token.batch * p.q.extent[kToken];
    if (HRX_RARELY(p.schedule.data)) token = find_scheduled(p, kMergedTokens, query);
    if (token.index < 0 || token.batch >= p.sequences) return false;
    const Sequence sequence = find_sequence(p, token.batch);
    if (token.index >= sequence.q_len || !takes(p, sequence)) return false;
    const int channel =
        ((wave - index * p.merge_row_waves) * kWaveRuns + lane_index() % kWaveRuns) * kChunkSize;
    const KeyRange range = find_slots(p, sequence, token.index, divide(head, p.by_head_ratio)).range;
    const Splits splits = find_splits(p, sequence, range, row_tiles(p, sequence));
    if (splits.several()) merge_row(reread(p), sequence, {token.index, head}, splits, pinned(channel));
    return true;
  }

  static HRX_DEVICE void merge_row(const Params& p, const Sequence& sequence, QueryRow row,
                                   const Splits& splits, int channel) {
    const SoftmaxState sink = sink_state(p.sinks, row.head);
    const bool in_row = channel < p.out.extent[kChannel];
    const auto split_array = [&](const Tensor<4>& partials, int first_float) HRX_INLINE_LAMBDA {
      const char* data = locate_split(p, partials, sequence, row, splits.token_stride_slots, 0);
      return SplitArray{data + first_float * sizeof(float), partials.stride_bytes[2]};
    };
    const SplitArray states = split_array(p.split_states, 0);
    const SplitArray means = in_row ? split_array(p.split_means, channel) : SplitArray{};
    const int count = splits.count();
    wait_for_previous_kernel();
    PartialRun merged = merge_some(states, means, 0, count);
    HRX_NO_UNROLL
    for (int first = kInFlight * kSplitLanes; HRX_RARELY(kSplitLanes > 1 && first < count);
         first += kInFlight * kSplitLanes) {
      merged.absorb(merge_some(states, means, first, count));
    }

    const bool leads = lane_index() < kWaveRuns;
    char* lse = leads && channel == 0 && p.lse.data ? sequence.locate_row(p.lse, row) : nullptr;
    store_result(p, sequence, row, channel, scaled(merged.mean, finish_row(merged.state, sink, lse)),
                 leads && in_row);
  }

  // One row's partial results: `data` is its first split's, or null to read none.
  struct SplitArray {
    const char* data;
    i64 split_stride_bytes;
  };

  static HRX_DEVICE PartialRun merge_some(SplitArray states, SplitArray means, int first, int count) {
    PartialRun parts[kInFlight];
    HRX_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int split = first + i * kSplitLanes + lane_index() / kWaveRuns;
      parts[i] = PartialRun::none();
      if (split >= count) continue;
      parts[i].state = at<SoftmaxState>(states.data + split * states.split_stride_bytes);
      if (means.data) parts[i].mean = load_aligned_floats(means.data + split * means.split_stride_bytes);
    }
    return join_splits<kWaveRuns>(parts);
  }
};

// Joins callers' sink-free results over disjoint keys. A thread takes one run of one row.
template <class Config>
struct MergeParts {
  using Params = MergeParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const GridItem item = find_run<kThreads>(p.out);
    if (!item.in_range) return;
    const int channel = item.item * kChunkSize;
    PartialRun merged = PartialRun::none();
    HRX_NO_UNROLL
    for (int stack = 0; stack < p.stacks; ++stack) {
      const Tensor<5>& outs = p.outs[stack];
      HRX_NO_UNROLL
      for (int part = 0; part < outs.extent[0]; ++part) {
        merged.absorb(
            {SoftmaxState::of_logit(load_float(p.lses[stack], part, item.batch, item.token, item.head)),
             load_run(outs, locate(outs, part, item.batch, item.token, item.head), channel)});
      }
    }
    char* lse = channel == 0 ? locate(p.lse, item.batch, item.token, item.head) : nullptr;
    const float factor = finish_row(merged.state, sink_state(p.sinks, item.head), lse);
    store_run(p.out, locate(p.out, item.batch, item.token, item.head), channel, scaled(merged.mean, factor));
  }
};

// out *= sigmoid(lse - sink), in place. A thread takes one run of one row.
template <class Config>
struct SinkRescale {
  using Params = SinkRescaleParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const GridItem item = find_run<kThreads>(p.out);
    if (!item.in_range) return;
    const int channel = item.item * kChunkSize;
    const SoftmaxState state = SoftmaxState::of_logit(load_float(p.lse, item.batch, item.token, item.head));
    char* row = locate(p.out, item.batch, item.token, item.head);
    // Other kernels leave NaN in a row with no visible key; it becomes +0 here.
    const float factor = state.share_of(state.joined(sink_state(p.sinks, item.head)));
    store_run(p.out, row, channel, state.empty() ? Run{} : scaled(load_run(p.out, row, channel), factor));
  }
};

}  // namespace hrx::attention
