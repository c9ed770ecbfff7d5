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
  static constexpr int kChannelAxis = 2;
  static_assert(kTileTokens >= kTaps - 1, "only a sequence's first tile may read the state that it replaces");

 public:
  using Params = ConvParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const int channels = p.x.extent[kChannelAxis];
    const int groups_per_slot = ceil_div(channels, kThreads * kChunkSize);
    const int slot = group_index() / groups_per_slot;
    const int channel = (group_index() % groups_per_slot * kThreads + thread_index()) * kChunkSize;
    const auto [sequence, first, end] = Span<kTileTokens>(p.sequences, slot);
    if (channel >= channels || first < 0) return;

    const Conv conv(p, sequence, channel);
    if (sequence.skipped()) {
      for (int token = first; token < end; ++token) {
        store_run(p.out, locate(p.out, sequence.batch, sequence.first_token + token), channel, {});
      }
      return;
    }
    if (first < end) conv.store_outputs(first, end);
    if (first == 0) conv.store_states();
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

  // By age: 0 is the current token's tap.
  HRX_DEVICE void load_weights(Run (&weights)[kTaps]) const {
    const Tensor<2>& all = p_.weight;
    if (past_tokens_ == kTaps - 1 && all.stride_bytes[0] == kTaps * all.stride_bytes[1]) {
      // The usual layout, in which this thread's weights lie end to end.
      const Tensor<1> own = {locate(all, channel_),
                             {all.stride_bytes[1]},
                             {lesser(all.extent[0] - channel_, kChunkSize) * kTaps},
                             all.dtype};
      HRX_UNROLL
      for (int first = 0; first < kTaps * kChunkSize; first += kChunkSize) {
        const Run run = load_run(own, own.data, first);
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i)
          weights[kTaps - 1 - (first + i) % kTaps].value[(first + i) / kTaps] = run.value[i];
      }
      return;
    }
    HRX_UNROLL
    for (int age = 0; age < kTaps; ++age) {
      const Tensor<1> tap = {
          locate(all, 0, past_tokens_ - age), {all.stride_bytes[0]}, {all.extent[0]}, all.dtype};
      weights[age] = age <= past_tokens_ ? load_run(tap, tap.data, channel_) : Run{};
    }
  }

  static HRX_DEVICE void push(const Run& newest, Run (&window)[kTaps]) {
    HRX_UNROLL
    for (int age = kTaps - 1; age > 0; --age) window[age] = window[age - 1];
    window[0] = newest;
  }

  HRX_DEVICE void store_outputs(int first, int end) const {
    Run weights[kTaps], window[kTaps] = {};
    load_weights(weights);
    const Run bias = p_.bias.data ? load_run(p_.bias, p_.bias.data, channel_) : Run{};
    HRX_NO_UNROLL
    for (int token = first - past_tokens_; token < first; ++token) push(input(token), window);
    with_format([&](auto format)
                    HRX_INLINE_LAMBDA { slide<decltype(format)>(first, end, window, weights, bias); },
                p_.x, p_.out);
  }

  template <class Format>
  HRX_DEVICE void slide(int first, int end, Run (&window)[kTaps], const Run (&weights)[kTaps],
                        const Run& bias) const {
    // A wider window leaves no registers for more.
    constexpr int kInFlight = Format::kVectors && kTaps <= 4 ? 4 : 1;
    RunFetch<Format, kInFlight, 3> fetch(p_.x, locate(p_.x, sequence_.batch, sequence_.first_token),
                                         channel_);
    fetch.start(first, end);
    char* row = locate(p_.out, sequence_.batch, sequence_.first_token + first);
    for (int token = first; token < end; token += kInFlight) {
      const auto arrived = fetch;
      fetch.start(token + kInFlight, end);
      HRX_UNROLL
      for (int i = 0; i < kInFlight; ++i, row += p_.out.stride_bytes[kToken]) {
        if (token + i >= end) return;
        push(arrived.run(i), window);
        const Run result = convolve(window, weights, bias);
        if constexpr (Format::kVectors) {
          store_vector_run<Format>(row + channel_ * p_.out.stride_bytes[kChannelAxis], result);
        } else {
          store_run(p_.out, row, channel_, result);
        }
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
    if (p_.activation == kIdentity) return sum;
    HRX_UNROLL
    for (float& x : sum.value) x = activate(x, kSilu);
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
