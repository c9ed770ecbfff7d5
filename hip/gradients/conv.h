// The backward of delta/conv.h. A thread slides one channel along one tile of a sequence, and on past its end
// until each of the tile's inputs has met all of its outputs.
#pragma once

#include "delta/row_norm.h"
#include "delta/sequences.h"
#include "gradients/activations.h"
#include "gradients/params.h"

namespace hrx::gradients {

template <class Config>
struct ConvBackward {
  using Params = ConvBackwardParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads, kTaps = Config::taps;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const delta::ConvParams& forward = p.forward;
    const int channels = forward.weight.extent[0], past_tokens = forward.weight.extent[1] - 1;
    const int groups = ceil_div(channels, kThreads), slot = group_index() / groups;
    const int channel = group_index() % groups * kThreads + thread_index();
    const delta::Span<Config::tokens> tile(forward.sequences, slot);
    const delta::Sequence& sequence = tile.sequence;
    if (channel >= channels) return;

    // Negative tokens are those that the state holds.
    const auto load = [&](const Tensor<3>& tokens, const Tensor<3>& state, int token) HRX_INLINE_LAMBDA {
      if (token >= 0) return load_float(tokens, sequence.batch, sequence.first_token + token, channel);
      return state.data ? load_float(state, sequence.index, past_tokens + token, channel) : 0;
    };
    const auto store_input_gradient = [&](int token, float sum) HRX_INLINE_LAMBDA {
      if (const int kept = token - sequence.length; p.grad_final_state.data && kept >= -past_tokens)
        sum += load(p.grad_x, p.grad_final_state, kept);
      if (token >= 0) {
        store_float(locate(p.grad_x, sequence.batch, sequence.first_token + token, channel), p.grad_x.dtype,
                    sum);
      } else if (const Tensor<3>& state = p.grad_initial_state; state.data) {
        store_float(locate(state, sequence.index, past_tokens + token, channel), state.dtype, sum);
      }
    };

    // By age: 0 is the current token's.
    float weights[kTaps], inputs[kTaps] = {}, grad_inputs[kTaps] = {}, grad_weights[kTaps] = {},
                          grad_bias = 0;
    HRX_UNROLL
    for (int age = 0; age < kTaps; ++age)
      weights[age] = age <= past_tokens ? load_float(forward.weight, channel, past_tokens - age) : 0;
    const float bias = forward.bias.data ? load_float(forward.bias, channel) : 0;
    const int first_owned = tile.first == 0 ? -past_tokens : tile.first;
    const int end = first_owned < tile.end ? tile.end + kTaps - 1 : tile.first - past_tokens;
    HRX_NO_UNROLL
    for (int token = tile.first - past_tokens; token < end; ++token) {
      HRX_UNROLL
      for (int age = kTaps - 1; age > 0; --age) {
        inputs[age] = inputs[age - 1];
        grad_inputs[age] = grad_inputs[age - 1];
      }
      inputs[0] = token < sequence.length ? load(forward.x, forward.initial_state, token) : 0;
      grad_inputs[0] = 0;
      if (token >= tile.first && token < sequence.length) {
        float sum = bias;
        HRX_UNROLL
        for (int age = 0; age < kTaps; ++age)
          sum = age <= past_tokens ? fused(inputs[age], weights[age], sum) : sum;
        const float grad = load_float(p.grad_out, sequence.batch, sequence.first_token + token, channel) *
                           activation_slope(sum, forward.activation);
        if (token < tile.end) grad_bias += grad;
        HRX_UNROLL
        for (int age = 0; age < kTaps; ++age) {
          if (age <= past_tokens) grad_inputs[age] = fused(weights[age], grad, grad_inputs[age]);
          if (token < tile.end) grad_weights[age] = fused(inputs[age], grad, grad_weights[age]);
        }
      }
      if (const int oldest = token - (kTaps - 1); oldest >= first_owned)
        store_input_gradient(oldest, grad_inputs[kTaps - 1]);
    }

    HRX_UNROLL
    for (int age = 0; age < kTaps; ++age) {
      if (age <= past_tokens)
        at<float>(locate(p.weight_terms, slot, channel * (past_tokens + 1) + past_tokens - age)) =
            grad_weights[age];
    }
    if (p.bias_terms.data) at<float>(locate(p.bias_terms, slot, channel)) = grad_bias;
  }
};

}  // namespace hrx::gradients
