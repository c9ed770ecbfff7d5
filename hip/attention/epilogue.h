// From a row's softmax state and mean to memory. The sink joins here and nowhere else, so it counts once.
#pragma once

#include "attention/softmax_state.h"
#include "attention/work.h"

namespace hrx::attention {

HRX_DEVICE float largest_finite(DType dtype) { return dtype == DType::float16 ? 65504.f : 3.3895314e38f; }

// Weights are rounded to 16 bits, so a mean of values at the limit of float16 can pass it by a hair.
HRX_DEVICE float keep_representable(float x, DType dtype) {
  const float limit = largest_finite(dtype);
  const bool barely_past = magnitude(x) > limit && magnitude(x) - limit < limit / 256;
  return barely_past && dtype != DType::float32 ? (x < 0 ? -limit : limit) : x;
}

// Records the row's LSE, unless `lse` is null, and returns the factor by which the sink shrinks its mean.
HRX_DEVICE float finish_row(SoftmaxState state, SoftmaxState sink, char* lse) {
  const SoftmaxState whole = state.joined(sink);
  if (lse) at<float>(lse) = whole.log_sum_exp();
  return sink.empty() ? !state.empty() : state.share_of(whole);
}

HRX_DEVICE Run gated(Run run, const Run& gate) {
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) run.value[i] *= sigmoid(gate.value[i]);
  return run;
}

// ggml's q8_1: a float16 scale, the float16 sum of the quantised values, then 32 signed bytes.
// Four adjacent lanes hold one block.
HRX_DEVICE void store_q8_1(const Tensor<4>& blocks, char* row, int channel, const Run& run, bool stores) {
  constexpr int kBlockBytes = 36, kLanes = kBlockChannels / kChunkSize;
  float largest = 0, sum = 0;
  HRX_UNROLL
  for (float x : run.value) largest = max_number(largest, magnitude(x));
  const float scale = lanes_max<kLanes>(largest) / 127, inverse = scale != 0 ? 1 / scale : 0;
  u32 words[2] = {};
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) {
    const float steps = run.value[i] * inverse;  // halves round away from zero
    const int level =
        magnitude(steps) < 128 ? static_cast<int>(steps + (steps < 0 ? -0.49999997f : 0.49999997f)) : 0;
    words[i / 4] |= static_cast<u32>(level & 0xff) << i % 4 * 8;
    sum += level;
  }
  const u32 header = float_to_float16(scale) | u32{float_to_float16(lanes_sum<kLanes>(sum) * scale)} << 16;
  if (!stores) return;

  const i64 byte_stride_bytes = blocks.stride_bytes[kChannel];
  const auto store_word = [&](int byte, u32 word) HRX_INLINE_LAMBDA {
    char* address = row + (channel / kBlockChannels * kBlockBytes + byte) * byte_stride_bytes;
    if (byte_stride_bytes == 1 && reinterpret_cast<u64>(address) % 4 == 0) {
      at<u32>(address) = word;
      return;
    }
    HRX_NO_UNROLL
    for (int i = 0; i < 4; ++i) at<u8>(address + i * byte_stride_bytes) = word >> 8 * i;
  };
  const int in_block = channel % kBlockChannels;
  if (in_block == 0) store_word(0, header);
  store_word(4 + in_block, words[0]);
  store_word(8 + in_block, words[1]);
}

// The final result: V's scale, the gate, then the Q8 copy of exactly what `out` receives. Every lane of the
// wave calls this together, with adjacent runs in adjacent lanes; only those that `store` write.
HRX_DEVICE void store_result(const AttentionParams& p, const Sequence& sequence, QueryRow row, int channel,
                             Run result, bool stores) {
  if (stores) {
    HRX_UNROLL
    for (float& x : result.value) x = fused(x, p.v_scale, 0);  // adding +0 keeps an empty row +0
    if (HRX_RARELY(p.gate.data))
      result = gated(result, load_run(p.gate, sequence.locate_row(p.gate, row), channel));
    HRX_UNROLL
    for (float& x : result.value) x = keep_representable(x, p.out.dtype);
    store_run(p.out, sequence.locate_row(p.out, row), channel, result);
  }
  if (HRX_RARELY(p.out_q8.data)) {
    if (p.out.dtype != DType::float32) result = widen(narrow(result, p.out.dtype), p.out.dtype);
    store_q8_1(p.out_q8, sequence.locate_row(p.out_q8, row), channel, result, stores);
  }
}

// store_result's bits for four channels, given `plain_out`.
template <class Element>
HRX_DEVICE u64 pack_plain_result(const AttentionParams& p, const float* means) {
  const auto result = [&](int i) HRX_INLINE_LAMBDA {
    return keep_representable(fused(means[i], p.v_scale, 0), Element::dtype);
  };
  return pack_pair<Element>(result(0), result(1)) | u64{pack_pair<Element>(result(2), result(3))} << 32;
}

// A workgroup's state goes to the final LSE or, if it saw one split of several, to the merge.
// Returns the factor for the row's mean. Of several threads that hold the row, one `records`.
template <bool MaySplit = true>
HRX_DEVICE float emit_state(const AttentionParams& p, const Work& work, QueryRow row, SoftmaxState state,
                            bool records = true) {
  if (!MaySplit || work.split < 0) {
    return finish_row(state, sink_state(p.sinks, row.head),
                      records && p.lse.data ? work.sequence.locate_row(p.lse, row) : nullptr);
  }
  char* partial = locate_split(p, p.split_states, work.sequence, row, work.token_stride_slots, work.split);
  if (records) at<SoftmaxState>(partial) = state;
  return 1;
}

// Called as store_result is.
HRX_DEVICE void emit_run(const AttentionParams& p, const Work& work, QueryRow row, int channel,
                         const Run& run, bool stores) {
  if (work.split < 0) {
    store_result(p, work.sequence, row, channel, run, stores);
  } else if (stores) {
    char* means = locate_split(p, p.split_means, work.sequence, row, work.token_stride_slots, work.split);
    store_aligned_floats(means + channel * sizeof(float), run);
  }
}

}  // namespace hrx::attention
