// A wave's online softmax: the running maximum, sum and weighted values of its rows.
#pragma once

#include "attention/softmax_state.h"
#include "attention/tile.h"

namespace hrx::attention {

template <class Shape>
struct OnlineSoftmax {
  using Scores = typename Shape::Scores;
  using Rows = typename Scores::Rows;
  static constexpr bool kIsFloat16 = Shape::Element::dtype == DType::float16;

  // A row's maximum moves only when a weight would be 2^kSlackBits times its own, which makes rescaling rare.
  static constexpr int kSlackBits = 4;
  // Weights are carried times 2^kWeightShift. For float16 that keeps small ones clear of the subnormals;
  // for bfloat16 it keeps a float32 sum of 16M values near the type's limit from overflowing.
  static constexpr int kWeightShift = (kIsFloat16 ? 15 : -24) - kSlackBits;
  // Where weights are truncated, they are first lifted by what that takes on average, half of their last
  // place. A power of two stays exact. The lift is in the exponent, and comes out of the sum at the end.
  static constexpr float kLog2Lift = !kTruncatingIsCheaper ? 0 : kIsFloat16 ? 0x1p-11f : 0x1p-8f;
  static constexpr float kInverseLift = 1 - kLog2Lift * kLn2 * (1 - kLog2Lift * kLn2 / 2);
  static constexpr float kExponentShift = kWeightShift + kLog2Lift;

  FloatTile<Shape::kRowTiles, Shape::kChannelTiles> values = {};
  Rows max = Rows::all(-kFloatMax);
  Rows lane_sum = {};  // this lane's part; rows are summed once, at the end
  float logits_per_score;

  HRX_DEVICE explicit OnlineSoftmax(float logits_per_score) : logits_per_score(logits_per_score) {}

  // Turns scores into weights. A row that the votes do not concern is multiplied by exactly 1 and has 0
  // subtracted, so its bits do not depend on them.
  HRX_DEVICE void weigh(Scores& scores) {
    const Rows largest = scores.lane_max(max);
    if (wave_any(Rows::any([&](int row) HRX_INLINE_LAMBDA { return outgrows(row, largest[row]); }))) {
      HRX_SIDE_PATH("rescale");
      values *= follow(largest);
      large_lanes_ = ballot(any_large());
    }
    Rows offsets = Rows::of([&](int row) HRX_INLINE_LAMBDA { return usual_offset(row); });
    if (HRX_RARELY(large_lanes_)) {
      HRX_SIDE_PATH("large scores");
      scores -= large_maxima();
      offsets = any_offsets();
    }
    exponentiate(scores, offsets);
  }

  // Every lane calls this together.
  HRX_DEVICE SoftmaxState state(int row) const {
    const float sum = row_sum(lane_sum[row]);
    if (sum == 0) return SoftmaxState::none();
    return {max[row] * logits_per_score, sum * (power_of_two(-kWeightShift) * kInverseLift)};
  }

  // Turn `values` into their mean, and a part's into their share of the mean over `whole`.
  static HRX_DEVICE float mean_of_values(const SoftmaxState& state) {
    return state.empty() ? 0 : reciprocal(state.sum) * power_of_two(-kWeightShift);
  }
  static HRX_DEVICE float share_of_values(const SoftmaxState& part, const SoftmaxState& whole) {
    return part.empty() ? 0 : exp_fast(part.max - whole.max) * mean_of_values(whole);
  }

 protected:
  HRX_DEVICE float rate() const { return logits_per_score * kLog2E; }

  HRX_DEVICE bool outgrows(int row, float score) const { return (score - max[row]) * rate() > kSlackBits; }

  // Moves the maxima that are outgrown, and returns the factors for their values.
  HRX_DEVICE Rows follow(const Rows& lane_largest) {
    return Rows::of([&](int row) HRX_INLINE_LAMBDA {
      const float largest = row_max(lane_largest[row]), old = max[row];
      max[row] = outgrows(row, largest) ? largest : old;
      const float decay = exp2_fast((old - max[row]) * rate());
      lane_sum[row] *= decay;
      return decay;
    });
  }

  // One fused multiply-add gives the exponent, but leaves the rounding error of the scaled maximum in it.
  // A row whose maximum is large therefore subtracts that first.
  HRX_DEVICE bool is_large(int row) const { return magnitude(max[row] * rate()) > 32; }
  HRX_DEVICE bool any_large() const {
    return Rows::any([&](int row) HRX_INLINE_LAMBDA { return is_large(row); });
  }
  HRX_DEVICE Rows large_maxima() const {
    return Rows::of([&](int row) HRX_INLINE_LAMBDA { return is_large(row) ? max[row] : 0; });
  }

  HRX_DEVICE float usual_offset(int row) const { return fused(-max[row], rate(), kExponentShift); }
  HRX_DEVICE Rows any_offsets() const {
    return Rows::of([&](int row) HRX_INLINE_LAMBDA -> float {
      return is_large(row) ? kExponentShift : usual_offset(row);
    });
  }

  HRX_DEVICE void exponentiate(Scores& scores, const Rows& offset) {
    scores.map([&](float score, int row)
                   HRX_INLINE_LAMBDA { return exp2_fast(fused(score, rate(), offset[row])); });
    scores.add_lane_sums(lane_sum);
  }

 private:
  u32 large_lanes_ = ~0u;  // a bit for each; a row that has seen nothing counts
};

}  // namespace hrx::attention
