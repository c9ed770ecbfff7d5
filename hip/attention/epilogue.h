// From a row's softmax state and mean to memory. The sink joins here and nowhere else, so it counts once.
#pragma once

#include "attention/softmax_state.h"
#include "attention/work.h"

namespace hrx::attention {

// Weights are rounded to 16 bits, so a mean of values at the limit of float16 can pass it by a hair.
HRX_DEVICE float keep_representable(float x, DType dtype) {
  const float limit = dtype == DType::float16 ? 65504.f : 3.3895314e38f;
  const bool barely_past = magnitude(x) > limit && magnitude(x) - limit < limit / 256;
  return barely_past && dtype != DType::float32 ? (x < 0 ? -limit : limit) : x;
}

// Records the row's LSE if `records`, and returns the factor by which the sink shrinks its mean.
template <class Params>
HRX_DEVICE float finish_row(const Params& p, int batch, QueryRow row, SoftmaxState state, SoftmaxState sink,
                            bool records) {
  const SoftmaxState whole = state.joined(sink);
  if (records && p.lse.data) at<float>(locate(p.lse, batch, row.token, row.head)) = whole.log_sum_exp();
  return state.share_of(whole);
}

template <class Params>
HRX_DEVICE void store_result(const Params& p, int batch, QueryRow row, int channel, Run result) {
  HRX_UNROLL
  for (float& x : result.value) x = keep_representable(x, p.out.dtype);
  store_run(p.out, locate(p.out, batch, row.token, row.head), channel, result);
}

// A workgroup's state goes to the final LSE or, if it saw one split of several, to the merge.
// Returns the factor for the row's mean.
HRX_DEVICE float emit_state(const AttentionParams& p, const Work& work, QueryRow row, SoftmaxState state) {
  const int batch = work.sequence.batch;
  if (work.split < 0) return finish_row(p, batch, row, state, sink_state(p.sinks, row.head), true);
  at<SoftmaxState>(locate(p.split_states, batch, row.token, row.head, work.split)) = state;
  return 1;
}

HRX_DEVICE void emit_run(const AttentionParams& p, const Work& work, QueryRow row, int channel,
                         const Run& run) {
  const int batch = work.sequence.batch;
  if (work.split < 0) {
    store_result(p, batch, row, channel, run);
  } else {
    store_aligned_floats(locate(p.split_means, batch, row.token, row.head, work.split, channel), run);
  }
}

}  // namespace hrx::attention
