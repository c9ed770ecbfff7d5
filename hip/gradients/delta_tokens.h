// From the terms that the scan and the spans leave to the gradients of each token; see delta_spans.h.
#pragma once

#include "gradients/delta_spans.h"

namespace hrx::gradients {

// Half a wave takes one token of one key head. `grad_q` and `grad_k` may be q and k themselves.
template <class Config>
struct DeltaTokens {
  using Params = DeltaBackwardParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads, kLanes = delta::kRowLanes;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const GridItem own = find_item(global_thread_index<kThreads>(), p.forward.k, kLanes);
    const int members = p.forward.v.extent[kHead] / p.forward.k.extent[kHead];
    // Lanes past the last row still take part in their wave's sums.
    const auto each_run = [&](const Tensor<4>& like, const auto& body) HRX_INLINE_LAMBDA {
      const int channels = own.in_range ? like.extent[kChannel] : 0;
      HRX_NO_UNROLL
      for (int piece = 0; delta::piece_channel(piece) < channels; ++piece) body(delta::piece_channel(piece));
    };
    const auto row = [&](const auto& tensor, int head)
                         HRX_INLINE_LAMBDA { return locate(tensor, own.batch, own.token, head); };
    const auto load = [&](const Tensor<4>& tensor, int head, int channel)
                          HRX_INLINE_LAMBDA { return load_run(tensor, row(tensor, head), channel); };

    float overlap = 0;  // u . do, over the value heads
    HRX_NO_UNROLL
    for (int member = 0; member < members; ++member) {
      const Params& late = reread(p);
      const int head = delta::value_head_of(late.forward, own.head, member);
      const float beta = own.in_range ? load_float(row(late.forward.beta, head), late.forward.beta.dtype) : 0;
      float grad_beta = 0, decay_term = 0;
      each_run(late.grad_v, [&](int channel) HRX_INLINE_LAMBDA {
        const Run residual = load(late.solved[kForwards], head, channel);
        const Run grad_write = load(late.solved[kBackwards], head, channel);
        const Run grad_out = load(late.grad_out, head, channel);
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i) {
          grad_beta = fused(grad_write.value[i], residual.value[i], grad_beta);
          overlap = fused(beta * residual.value[i], grad_out.value[i], overlap);
        }
        store_run(late.grad_v, row(late.grad_v, head), channel, scaled(grad_write, beta));
      });
      const bool one_decay = late.forward.g.extent[kChannel] == 1;
      if (one_decay) {
        each_run(late.decay_terms, [&](int channel) HRX_INLINE_LAMBDA {
          const Run terms = load(late.decay_terms, head, channel);
          HRX_UNROLL
          for (const float term : terms.value) decay_term += term;
        });
      }
      grad_beta = lanes_sum<kLanes>(grad_beta);
      decay_term = lanes_sum<kLanes>(decay_term);
      if (!own.in_range || own.item != 0) continue;
      store_float(row(late.grad_beta, head), late.grad_beta.dtype, grad_beta);
      if (one_decay) at<float>(row(late.decay_terms, head)) = decay_term;
    }
    overlap = lanes_sum<kLanes>(overlap);

    each_run(p.forward.k, [&](int channel) HRX_INLINE_LAMBDA {
      const Params& late = reread(p);
      Run grad_q = scaled(load(late.forward.k, own.head, channel), overlap);
      Run grad_k = scaled(load(late.forward.q, own.head, channel), overlap * late.forward.scale);
      HRX_NO_UNROLL
      for (int member = 0; member < members; ++member) {
        const int head = delta::value_head_of(late.forward, own.head, member);
        const Run of_query = load_aligned_floats(row(late.query_terms, head) + channel * sizeof(float));
        const Run of_key = load_aligned_floats(row(late.key_terms, head) + channel * sizeof(float));
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i) {
          grad_q.value[i] += of_query.value[i];
          grad_k.value[i] += of_key.value[i];
        }
      }
      store_run(late.grad_q, row(late.grad_q, own.head), channel, scaled(grad_q, late.forward.scale));
      store_run(late.grad_k, row(late.grad_k, own.head), channel, grad_k);
    });
  }
};

// A thread sums the terms of one decay back through one span.
template <class Config>
struct DeltaDecays {
  using Params = DeltaBackwardParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const Tensor<4>& g = p.forward.g;
    const int decays = g.extent[kHead] * g.extent[kChannel], groups = ceil_div(decays, kThreads);
    const delta::Span<Config::span_tokens> span(p.forward.sequences, group_index() / groups);
    const int decay = group_index() % groups * kThreads + thread_index();
    if (decay >= decays) return;
    const auto element = [&](const Tensor<4>& tensor, int token) HRX_INLINE_LAMBDA {
      return locate(tensor, span.sequence.batch, span.sequence.first_token + token,
                    decay / g.extent[kChannel], decay % g.extent[kChannel]);
    };
    float sum = 0;
    for (int token = span.end - 1; token >= span.first; --token) {
      sum += at<float>(element(p.decay_terms, token));
      if (exp_fast(load_float(element(g, token), g.dtype)) == 0) sum = 0;  // exactly, not within rounding
      store_float(element(p.grad_g, token), p.grad_g.dtype, sum);
    }
  }
};

}  // namespace hrx::gradients
