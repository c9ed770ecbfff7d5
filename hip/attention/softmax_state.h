// The softmax of one row over some of its keys, in a form that can be merged.
#pragma once

#include "common/elements.h"

namespace hrx::attention {

// The denominator is sum * exp(max). One log-sum-exp would not do: beside a huge max it loses the count.
struct alignas(8) SoftmaxState {
  float max;
  float sum;  // 0 exactly when no key was visible

  static HRX_DEVICE SoftmaxState none() { return {-kFloatMax, 0}; }
  static HRX_DEVICE SoftmaxState of_logit(float logit) {
    return logit == -kInfinity ? none() : SoftmaxState{lesser(logit, kFloatMax), 1};
  }

  HRX_DEVICE bool empty() const { return sum == 0; }
  HRX_DEVICE float log_sum_exp() const { return empty() ? -kInfinity : max + log_fast(sum); }
  HRX_DEVICE float sum_at(float new_max) const { return sum * exp_fast(max - new_max); }

  HRX_DEVICE SoftmaxState joined(const SoftmaxState& other) const {
    const float new_max = max_number(max, other.max);
    return {new_max, sum_at(new_max) + other.sum_at(new_max)};
  }
  // The fraction of `whole`'s weight that lies in this part of it.
  HRX_DEVICE float share_of(const SoftmaxState& whole) const {
    return empty() ? 0 : sum_at(whole.max) * reciprocal(whole.sum);
  }
};

// A state and the weighted mean of V under it. Means, unlike sums, cannot overflow.
struct PartialRun {
  SoftmaxState state;
  Run mean;

  static HRX_DEVICE PartialRun none() { return {SoftmaxState::none(), {}}; }

  // The mean of an empty part is ignored, whatever it holds.
  HRX_DEVICE void absorb(const PartialRun& other) {
    if (other.state.empty()) return;
    const SoftmaxState whole = state.joined(other.state);
    const float own_share = state.share_of(whole), other_share = other.state.share_of(whole);
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i) {
      mean.value[i] = fused(other.mean.value[i], other_share, mean.value[i] * own_share);
    }
    state = whole;
  }
};

HRX_DEVICE SoftmaxState sink_state(const Tensor<1>& sinks, int head) {
  return sinks.data ? SoftmaxState::of_logit(load_float(sinks, head)) : SoftmaxState::none();
}

}  // namespace hrx::attention
