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
    const u32 wave = group_index() * (kThreads / kWaveSize) + wave_index();
    const u32 row_waves = greater(ceil_div(p.out.extent[kChannel], kWaveRuns * kChunkSize), 1);
    const u32 heads = p.q.extent[kHead], query = wave / row_waves / heads;
    if (query / p.merge_tokens >= static_cast<u32>(p.sequences)) return;
    const Sequence sequence = find_sequence(p, query / p.merge_tokens);
    if (sequence.q_len >= kPrefillRows && !given(p.indices)) return;
    const int channel = (wave % row_waves * kWaveRuns + lane_index() % kWaveRuns) * kChunkSize;
    HRX_NO_UNROLL
    for (int token = query % p.merge_tokens; token < sequence.q_len; token += p.merge_tokens) {
      const QueryRow row = {token, static_cast<int>(wave / row_waves % heads)};
      const Splits splits =
          find_splits(p, sequence, find_slots(p, sequence, token, row.head / p.head_ratio).range);
      if (splits.token_stride_slots <= 1) return;  // no token of this sequence is split
      if (splits.count > 1) merge_row(reread(p), sequence, row, splits, channel);
    }
  }

  static HRX_DEVICE void merge_row(const Params& p, const Sequence& sequence, QueryRow row,
                                   const Splits& splits, int channel) {
    const SoftmaxState sink = sink_state(p.sinks, row.head);
    const bool in_row = channel < p.out.extent[kChannel];
    PartialRun merged = PartialRun::none();
    for (int first = lane_index() / kWaveRuns; first < splits.count; first += kInFlight * kSplitLanes) {
      PartialRun parts[kInFlight];
      HRX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int split = first + i * kSplitLanes;
        const auto locate_in = [&](const Tensor<4>& partials) HRX_INLINE_LAMBDA {
          return locate_split(p, partials, sequence, row, splits.token_stride_slots, split);
        };
        parts[i] = PartialRun::none();
        if (split >= splits.count) continue;
        parts[i].state = at<SoftmaxState>(locate_in(p.split_states));
        if (in_row) parts[i].mean = load_aligned_floats(locate_in(p.split_means) + channel * sizeof(float));
      }
      HRX_UNROLL
      for (const PartialRun& part : parts) merged.absorb(part);
    }
    absorb_lanes<kWaveRuns>(merged);

    const bool leads = lane_index() < kWaveRuns;
    char* lse = leads && channel == 0 && p.lse.data ? sequence.locate_row(p.lse, row) : nullptr;
    store_result(p, sequence, row, channel, scaled(merged.mean, finish_row(merged.state, sink, lse)),
                 leads && in_row);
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
