// What attention's backward knows of each query row, and the kernel that runs first.
//
// With weights P = exp(score - lse) and the gradient M of the weighted mean of V:
//
//   slope = M . v - delta          delta = grad_out . out - grad_lse
//   dS    = P * slope * cap_slope
//   dq    = scale * sum dS k       dk = scale * sum dS q       dv = sum P M       dsink = -sum P_sink delta
//
// One kernel sums over keys and another over queries, so no sum is shared between workgroups.
//
// An LSE beside a huge score has lost the count of keys, as under a mask of the lowest finite number. The
// queries' kernel therefore runs first and totals each row's weights, and both kernels divide by that.
#pragma once

#include "attention/scores.h"
#include "attention/softmax_state.h"
#include "gradients/params.h"

namespace hrx::gradients {

using namespace attention;

// The two dot products of a query and a key: q . k, and M . v.
enum Product { kScore, kSlope, kProducts };

// A weight that the forward's other rounding has left above 1 must still fit float16.
constexpr float kLargestLog2Weight = 15;

struct alignas(kChunkBytes) RowTerms {
  float starts[kProducts];  // of the sums; the score's is for `scores_stay_unscaled` alone
  float lse;                // 0 for a row that sees nothing
  float log2_total;
};

HRX_DEVICE float log2_weight(float score, float lse, float log2_total) {
  return lesser(fused(score - lse, kLog2E, -log2_total), kLargestLog2Weight);
}

HRX_DEVICE float score_start(const AttentionParams& p, float lse) {
  return scores_stay_unscaled(p) ? -lse / p.scale : 0;
}

HRX_DEVICE const Tensor<4>& query_operand(const AttentionBackwardParams& p, int product) {
  return product == kScore ? p.forward.q : p.grad_mean;
}
HRX_DEVICE const Tensor<4>& key_operand(const AttentionBackwardParams& p, int product) {
  return product == kScore ? p.forward.k : p.forward.v;
}

HRX_DEVICE RowTerms& terms_of(const AttentionBackwardParams& p, const Sequence& sequence, QueryRow row) {
  return at<RowTerms>(sequence.locate_row(p.row_terms, row));
}

// Completes a row's terms, given its keys' total weight, and returns the factor for its sum of dS k. Of the
// threads that hold the row, one `records`.
HRX_DEVICE float finish_query_row(const AttentionBackwardParams& p, const Sequence& sequence, QueryRow row,
                                  float keys_total, bool records) {
  RowTerms& terms = terms_of(p, sequence, row);
  const SoftmaxState sink = sink_state(p.forward.sinks, row.head);
  const float sink_weight = sink.empty() ? 0 : exp2_fast(log2_weight(sink.max, terms.lse, 0));
  const float total = keys_total + sink_weight == 0 ? 1 : keys_total + sink_weight;
  if (records) {
    terms.starts[kScore] = score_start(p.forward, terms.lse + log_fast(total));
    terms.log2_total = log2_fast(total);
    const int token = p.forward.cu_seqlens_q.data ? sequence.q_start + row.token
                                                  : sequence.batch * sequence.q_len + row.token;
    if (p.sink_terms.data)
      at<float>(locate(p.sink_terms, token, row.head)) = sink_weight / total * terms.starts[kSlope];
  }
  return keys_total == 0 ? 0 : p.forward.scale / total;
}

// Finds delta, and takes the gradient back through the gate and V's scale. Eight lanes take one row.
template <class Config>
struct AttentionRows {
  using Params = AttentionBackwardParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads, kLanes = Config::row_lanes;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const AttentionParams& forward = p.forward;
    const GridItem own = find_item(global_thread_index<kThreads>(), forward.out, kLanes);
    const auto row = [&](const auto& tensor)
                         HRX_INLINE_LAMBDA { return locate(tensor, own.batch, own.token, own.head); };
    // Lanes past the last row still take part in their wave's sums.
    const int channels = own.in_range ? forward.out.extent[kChannel] : 0;
    float delta = 0;
    for (int channel = own.item * kChunkSize; channel < channels; channel += kLanes * kChunkSize) {
      const Run out = load_run(forward.out, row(forward.out), channel);
      Run grad = load_run(p.grad_out, row(p.grad_out), channel);
      delta = add_dot(delta, grad, out);
      if (forward.gate.data) {
        Run gate = load_run(forward.gate, row(forward.gate), channel);
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i) {
          const float logit = gate.value[i];
          gate.value[i] = grad.value[i] * out.value[i] * sigmoid(-logit);
          grad.value[i] *= sigmoid(logit);
        }
        store_run(p.grad_gate, row(p.grad_gate), channel, gate);
      }
      if (p.grad_mean.data != p.grad_out.data)
        store_run(p.grad_mean, row(p.grad_mean), channel, scaled(grad, forward.v_scale));
    }
    // The score of a query's only key has no gradient, as plain autograd finds exactly. Here that needs the
    // very numbers that the slope is made of.
    const bool rounds_again =
        forward.gate.data || forward.v_scale != 1 || p.grad_mean.dtype != p.grad_out.dtype;
    if (const char* v = rounds_again ? only_value(reread(p).forward, own) : nullptr) {
      delta = 0;
      for (int channel = own.item * kChunkSize; channel < channels; channel += kLanes * kChunkSize)
        delta =
            add_dot(delta, load_run(p.grad_mean, row(p.grad_mean), channel), load_run(forward.v, v, channel));
    }
    delta = lanes_sum<kLanes>(delta);
    if (!own.in_range || own.item != 0) return;
    if (p.grad_lse.data) delta -= load_float(row(p.grad_lse), p.grad_lse.dtype);
    const float lse = at<float>(row(forward.lse));
    at<RowTerms>(row(p.row_terms)) = lse == -kInfinity ? RowTerms{} : RowTerms{{0, -delta}, lse, 0};
  }

  // The row of v that has all of a query's weight, if it sees one key and no sink. All lanes call this
  // together.
  static HRX_DEVICE const char* only_value(const AttentionParams& p, const GridItem& own) {
    const int batch = p.cu_seqlens_q.data ? owner_of_token(p, own.token) : own.batch;
    const Sequence sequence = read_sequence(p, own.in_range ? batch : 0);
    const int token = own.token - sequence.q_start;
    const bool looks =
        own.in_range && token >= 0 && token < sequence.q_len && sink_state(p.sinks, own.head).empty();
    const KeyRange keys = looks ? sequence.window(p, token, token) : KeyRange{};
    u32 found = 0, last = 0;
    HRX_NO_UNROLL
    for (int key = keys.begin + own.item; key < keys.end && found < 2; key += kLanes) {
      if (finish_score(p, sequence, {token, own.head}, key, 0) != kHidden) ++found, last = key;
    }
    const int count = sum_over_lanes<kLanes>(found).total, key = sum_over_lanes<kLanes>(last).total;
    if (count != 1) return nullptr;
    return locate(p.v, sequence.batch, sequence.kv_start + key, divide(own.head, p.by_head_ratio));
  }
};

}  // namespace hrx::gradients
