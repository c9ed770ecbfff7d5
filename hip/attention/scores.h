// What happens to one score between the product and the softmax. A hidden score is replaced by -inf,
// never added to, since the key behind it may hold NaN.
#pragma once

#include "attention/work.h"

namespace hrx::attention {

constexpr float kHidden = -kInfinity;

HRX_DEVICE float cap_score(float score, float softcap) {
  return softcap * tanh_fast(score * reciprocal(softcap));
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
  } else if (dtype == DType::float32) {
    body([](const char* address) HRX_INLINE_LAMBDA { return at<float>(address); });
  } else if (dtype == DType::float64) {
    body([](const char* address) HRX_INLINE_LAMBDA { return narrow_double(at<double>(address)); });
  } else {
    body([dtype](const char* address) HRX_INLINE_LAMBDA { return widen(at<u16>(address), dtype); });
  }
}

// Whether the softmax can take bare dot products and fold the scale into its exponent.
HRX_DEVICE bool scores_stay_unscaled(const AttentionParams& p) {
  const bool biased =
      p.softcap != 0 || p.alibi_slopes.data || (p.mask.data && p.mask.dtype != DType::boolean);
  return !biased && p.q.dtype != DType::float32 && p.scale > 1e-20f && p.scale < 1e20f;
}

}  // namespace hrx::attention
