// Depthwise causal convolution over tokens. A thread slides eight channels along one tile of a sequence.
#pragma once

#include "delta/row_norm.h"
#include "delta/run_fetch.h"
#include "delta/sequences.h"

namespace hrx::delta {

template <class Config>
class Conv {
  static constexpr int kTaps = Config::taps;
  static constexpr int kTileTokens = Config::tokens;
  static constexpr int kInFlight = 4;
  static constexpr int kChannelAxis = 2;
  static_assert(kTileTokens >= kTaps - 1, "only a sequence's first tile may read the state that it replaces");
  using Slots = TileSlots<kTileTokens>;

 public:
  using Params = ConvParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const int channels = p.x.extent[kChannelAxis];
    const int groups_per_slot = ceil_div(channels, kThreads * kChunkSize);
    const int slot = group_index() / groups_per_slot;
    const int channel = (group_index() % groups_per_slot * kThreads + thread_index()) * kChunkSize;
    const Sequence sequence = Slots::owner(p.sequences, slot);
    const int tile = slot - Slots::first_of(p.sequences, sequence);
    if (channel >= channels || tile < 0) return;

    const Conv conv(p, sequence, channel);
    const int first = tile * kTileTokens, end = lesser(first + kTileTokens, sequence.length);
    if (sequence.skipped()) {
      for (int token = first; token < end; ++token) conv.store_output(token, {});
      return;
    }
    if (first < end) conv.slide(first, end);
    if (tile == 0) conv.store_states();
  }

 private:
  HRX_DEVICE Conv(const Params& p, const Sequence& sequence, int channel)
      : p_(p), sequence_(sequence), channel_(channel), past_tokens_(p.weight.extent[1] - 1) {}

  // Negative tokens are those that the state holds.
  HRX_DEVICE Run input(int token) const {
    if (token >= 0)
      return load_run(p_.x, locate(p_.x, sequence_.batch, sequence_.first_token + token), channel_);
    if (!p_.initial_state.data) return {};
    return load_run(p_.initial_state, locate(p_.initial_state, sequence_.state_slot, past_tokens_ + token),
                    channel_);
  }

  HRX_DEVICE Run tap_weights(int tap) const {
    const Tensor<1> column = {
        locate(p_.weight, 0, tap), {p_.weight.stride_bytes[0]}, {p_.weight.extent[0]}, p_.weight.dtype};
    return load_run(column, column.data, channel_);
  }

  HRX_DEVICE void store_output(int token, const Run& run) const {
    store_run(p_.out, locate(p_.out, sequence_.batch, sequence_.first_token + token), channel_, run);
  }

  HRX_DEVICE void slide(int first, int end) const {
    RunFetch<kInFlight, 3> fetch(p_.x, locate(p_.x, sequence_.batch, sequence_.first_token), channel_);
    fetch.start(first, end);
    // Both are indexed by age: 0 is the current token.
    Run weights[kTaps] = {}, window[kTaps] = {};
    HRX_UNROLL
    for (int age = 0; age < kTaps; ++age) {
      if (age <= past_tokens_) weights[age] = tap_weights(past_tokens_ - age);
      if (age < past_tokens_) window[age] = input(first - 1 - age);
    }
    const Run bias = p_.bias.data ? load_run(p_.bias, p_.bias.data, channel_) : Run{};

    for (int token = first; token < end; token += kInFlight) {
      Run inputs[kInFlight];
      fetch.finish(token, end, inputs);
      fetch.start(token + kInFlight, end);
      HRX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        HRX_UNROLL
        for (int age = kTaps - 1; age > 0; --age) window[age] = window[age - 1];
        window[0] = inputs[i];
        if (token + i < end) store_output(token + i, convolve(window, weights, bias));
      }
    }
  }

  HRX_DEVICE Run convolve(const Run (&window)[kTaps], const Run (&weights)[kTaps], Run sum) const {
    HRX_UNROLL
    for (int age = 0; age < kTaps; ++age) {
      if (age > past_tokens_) continue;  // a weight of 0 would not hide an Inf
      HRX_UNROLL
      for (int c = 0; c < kChunkSize; ++c) {
        sum.value[c] = fused(window[age].value[c], weights[age].value[c], sum.value[c]);
      }
    }
    HRX_UNROLL
    for (float& x : sum.value) x = activate(x, p_.activation);
    return sum;
  }

  // Snapshots go first and the state moves oldest first, so an update in place overwrites nothing too early.
  HRX_DEVICE void store_states() const {
    const int snapshots = p_.snapshots.data ? p_.snapshots.extent[1] : 0;
    for (int snapshot = greater(snapshots - sequence_.length, 0); snapshot < snapshots; ++snapshot) {
      const int oldest = sequence_.length - snapshots + snapshot + 1 - past_tokens_;
      for (int past = 0; past < past_tokens_; ++past) {
        store_run(p_.snapshots, locate(p_.snapshots, sequence_.index, snapshot, past), channel_,
                  input(oldest + past));
      }
    }
    for (int past = 0; past < past_tokens_; ++past) {
      store_run(p_.final_state, locate(p_.final_state, sequence_.state_slot, past), channel_,
                input(sequence_.length - past_tokens_ + past));
    }
  }

  const Params& p_;
  const Sequence sequence_;
  const int channel_, past_tokens_;
};

}  // namespace hrx::delta
