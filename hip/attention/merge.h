// Kernels that work on finished partial results.
#pragma once

#include "attention/epilogue.h"

namespace hrx::attention {

// Joins the splits of a decode. A wave takes 32 channels of one row; its lanes read eight splits side by
// side, so a short merge waits for memory once.
template <class Config>
struct MergeSplits {
  using Params = AttentionParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;
  static constexpr int kWaveRuns = 4;
  static constexpr int kSplitLanes = kWaveSize / kWaveRuns;
  static constexpr int kInFlight = 4;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const int channels = p.v.extent[kChannel];
    const GridItem item = find_item(group_index() * (kThreads / kWaveSize) + wave_index(), p.q,
                                    greater(ceil_div(channels, kWaveRuns * kChunkSize), 1));
    if (!item.in_range) return;
    const int splits = find_splits(p, find_sequence(p, item.batch)).count;
    if (splits == 1) return;  // already final

    const SoftmaxState sink = sink_state(p.sinks, item.head);
    const int channel = (item.item * kWaveRuns + lane_index() % kWaveRuns) * kChunkSize;
    PartialRun merged = PartialRun::none();
    for (int first = lane_index() / kWaveRuns; first < splits; first += kInFlight * kSplitLanes) {
      PartialRun parts[kInFlight];
      HRX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int split = first + i * kSplitLanes;
        parts[i] = PartialRun::none();
        if (split >= splits) continue;
        parts[i].state = at<SoftmaxState>(locate(p.split_states, item.batch, item.token, item.head, split));
        if (channel >= channels) continue;
        parts[i].mean =
            load_aligned_floats(locate(p.split_means, item.batch, item.token, item.head, split, channel));
      }
      HRX_UNROLL
      for (const PartialRun& part : parts) merged.absorb(part);
    }
    absorb_lanes<kWaveRuns>(merged);
    if (lane_index() >= kWaveRuns) return;

    const QueryRow row = {item.token, item.head};
    const float factor = finish_row(p, item.batch, row, merged.state, sink, channel == 0);
    if (channel < channels) store_result(p, item.batch, row, channel, scaled(merged.mean, factor));
  }

  template <int Mask>
  static HRX_DEVICE void absorb_lanes(PartialRun& own) {
    PartialRun other = {{lane_xor<Mask>(own.state.max), lane_xor<Mask>(own.state.sum)}, {}};
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i) other.mean.value[i] = lane_xor<Mask>(own.mean.value[i]);
    own.absorb(other);
    if constexpr (2 * Mask < kWaveSize) absorb_lanes<2 * Mask>(own);
  }
};

// Joins callers' sink-free results over disjoint keys. A thread takes one run of one row.
template <class Config>
struct MergeParts {
  using Params = MergeParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const GridItem item =
        find_item(global_thread_index<kThreads>(), p.out, ceil_div(p.out.extent[kChannel], kChunkSize));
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
    const QueryRow row = {item.token, item.head};
    const float factor =
        finish_row(p, item.batch, row, merged.state, sink_state(p.sinks, item.head), channel == 0);
    store_result(p, item.batch, row, channel, scaled(merged.mean, factor));
  }
};

// out *= sigmoid(lse - sink), in place. A thread takes one run of one row.
template <class Config>
struct SinkRescale {
  using Params = SinkRescaleParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const GridItem item =
        find_item(global_thread_index<kThreads>(), p.out, ceil_div(p.out.extent[kChannel], kChunkSize));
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
