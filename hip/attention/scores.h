// What happens to one score between the product and the softmax. A hidden score is replaced by -inf,
// never added to, since the key behind it may hold NaN.
#pragma once

#include "attention/work.h"

namespace hrx::attention {

constexpr float kHidden = -kInfinity;

HRX_DEVICE float cap_score(float score, float softcap) {
  return softcap * tanh_fast(score * reciprocal(softcap));
}

// The derivative of cap_score, from its result.
HRX_DEVICE float cap_slope(float capped, float softcap) {
  const float tanh = capped * reciprocal(softcap);
  return fused(-tanh, tanh, 1);
}

HRX_DEVICE float add_alibi(float score, float slope, int position, int key) {
  return fused(-slope, magnitude(static_cast<float>(position - key)), score);
}

HRX_DEVICE float add_mask(float score, float bias) {
  const float sum = score + bias;
  return bias == kHidden ? kHidden : sum < -kFloatMax ? -kFloatMax : sum;
}

// Calls `body(read)`, where `read(address)` gives a mask element as a bias. The choice of type is made
// once, outside the body's loops.
template <class Body>
HRX_DEVICE void with_mask_reader(DType dtype, const Body& body) {
  if (dtype == DType::boolean) {
    body([](const char* address) HRX_INLINE_LAMBDA { return at<u8>(address) ? 0.f : kHidden; });
  } else {
    with_float_reader(dtype, body);
  }
}

// All of those steps for one dot product. `key` is -1 for none.
HRX_DEVICE float finish_score(const AttentionParams& p, const Sequence& sequence, QueryRow row, int key,
                              float dot) {
  if (!sequence.window(p, row.token, row.token).contains(key)) return kHidden;
  float score = dot * p.scale;
  if (p.softcap != 0) score = cap_score(score, p.softcap);
  if (p.alibi_slopes.data) {
    const float slope = load_float(p.alibi_slopes, sequence.batch, row.head);
    score = add_alibi(score, slope, sequence.position(row.token), key);
  }
  if (p.mask.data) {
    with_mask_reader(p.mask.dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
      score = add_mask(score, read(locate(p.mask, sequence.batch, row.head, row.token, key)));
    });
  }
  return score;
}

// What the tokens `first_token` to `last_token` make of one key (-1 for none).
struct Sighting {
  bool seen;     // by some query head of some token
  bool altered;  // the mask hides or biases it for some
};

// A bit for each of 32 keys.
struct alignas(8) Sightings {
  u32 seen, altered;
};

// Looks at every head on the KV head, even where a workgroup's rows hold only some: a broadcast mask and
// its contiguous copy then classify alike, and so give the same bits.
template <bool TakesMask = true>
HRX_DEVICE Sighting sight_key(const AttentionParams& p, const Sequence& sequence, int kv_head,
                              int first_token, int last_token, int key) {
  const int own_token = key - sequence.position(0);
  first_token = greater(first_token, own_token - p.window_right);
  last_token = lesser(last_token, own_token + p.window_left);
  if (key < 0 || last_token < first_token) return {};
  if (!TakesMask || !p.mask.data) return {true, false};

  HRX_SIDE_PATH("mask scan");
  const int heads = p.mask.stride_bytes[kMaskHead] ? p.head_ratio : 1;
  const i64 query_stride_bytes = p.mask.stride_bytes[kMaskQuery];
  const int tokens = query_stride_bytes ? last_token - first_token + 1 : 1;
  Sighting sighting = {};
  with_mask_reader(p.mask.dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
    HRX_NO_UNROLL
    for (int head = 0; head < heads; ++head) {
      const char* address = locate(p.mask, sequence.batch, kv_head * p.head_ratio + head, first_token, key);
      HRX_UNROLL_BY(8)
      for (int token = 0; token < tokens; ++token, address += query_stride_bytes) {
        const float bias = read(address);
        sighting.seen |= bias != kHidden;
        sighting.altered |= bias != 0;
      }
    }
  });
  return sighting;
}

// Whether the softmax can take bare dot products and fold the scale into its exponent.
HRX_DEVICE bool scores_stay_unscaled(const AttentionParams& p) {
  const bool biased =
      p.softcap != 0 || p.alibi_slopes.data || (p.mask.data && p.mask.dtype != DType::boolean);
  return !biased && p.q.dtype != DType::float32 && p.scale > 1e-20f && p.scale < 1e20f;
}

}  // namespace hrx::attention
