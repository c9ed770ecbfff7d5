// A wave's online softmax: the running maximum, sum and weighted values of its rows.
#pragma once

#include "attention/flash_shape.h"
#include "attention/softmax_state.h"

namespace hrx::attention {

template <class Shape>
struct OnlineSoftmax {
  // Weights are carried times 2^kWeightShift. For float16 that keeps small ones clear of the subnormals;
  // for bfloat16 it keeps a float32 sum of 16M values near the type's limit from overflowing.
  static constexpr int kWeightShift = Shape::Element::dtype == DType::float16 ? 14 : -24;

  Accumulator values[Shape::kRowTiles][Shape::kChannelTiles] = {};
  float max[Shape::kRowTiles][kRowSlots];
  float lane_sum[Shape::kRowTiles][kRowSlots] = {};  // this lane's part; rows are summed once, at the end
  float logits_per_score;

  HRX_DEVICE explicit OnlineSoftmax(float logits_per_score) : logits_per_score(logits_per_score) {
    for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA { max[tile][slot] = -kFloatMax; });
  }

  // Turns scores into weights.
  HRX_DEVICE void weigh(typename Shape::Scores& scores) {
    const float rate = logits_per_score * kLog2E;
    float new_max[Shape::kRowTiles][kRowSlots];
    bool grew = false;
    for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
      float largest = max[tile][slot];
      for_each_in_row(scores[tile], 0, slot,
                      [&](float& score, int) HRX_INLINE_LAMBDA { largest = max_number(largest, score); });
      new_max[tile][slot] = row_max(largest);
      grew |= largest > max[tile][slot];
    });
    // A row whose maximum stands is multiplied by exactly 1, so its bits do not depend on this vote.
    if (wave_any(grew)) {
      for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
        const float decay = exp2_fast((max[tile][slot] - new_max[tile][slot]) * rate);
        max[tile][slot] = new_max[tile][slot];
        lane_sum[tile][slot] *= decay;
        for_each_in_row(values[tile], 0, slot, [&](float& value, int) HRX_INLINE_LAMBDA { value *= decay; });
      });
    }
    // One fused multiply-add gives the exponent, but leaves the rounding error of the scaled maximum in it.
    // A row whose maximum is large therefore subtracts that first; the others subtract 0, which is exact.
    // Telling them apart pays only where the softmax outweighs the products; elsewhere all count as large.
    const auto is_large = [&](int tile, int slot) HRX_INLINE_LAMBDA {
      return !Shape::kFusedExponent || magnitude(max[tile][slot] * rate) > 32;
    };
    bool any_large = false;
    for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA { any_large |= is_large(tile, slot); });
    if (!Shape::kFusedExponent || HRX_RARELY(wave_any(any_large))) {
      for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
        const float origin = is_large(tile, slot) ? max[tile][slot] : 0;
        for_each_in_row(scores[tile], 0, slot, [&](float& score, int) HRX_INLINE_LAMBDA { score -= origin; });
      });
    }
    for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
      const float offset = is_large(tile, slot) ? kWeightShift : fused(-max[tile][slot], rate, kWeightShift);
      for_each_in_row(scores[tile], 0, slot, [&](float& score, int) HRX_INLINE_LAMBDA {
        score = exp2_fast(fused(score, rate, offset));
        lane_sum[tile][slot] += score;
      });
    });
  }

  // values += weights * V. `Hiding` is for tiles in which a live key is hidden from some rows.
  template <bool Hiding, class ValueTile>
  HRX_DEVICE void accumulate(const typename Shape::Scores& weights, const ValueTile& v) {
    using Element = typename Shape::Element;
    HRX_UNROLL
    for (int key_tile = 0; key_tile < Shape::kKeyTiles; ++key_tile) {
      Operand narrowed[Shape::kRowTiles];
      HRX_UNROLL
      for (int tile = 0; tile < Shape::kRowTiles; ++tile) {
        narrowed[tile] = to_left_operand<Element>(weights[tile][key_tile]);
      }
      HRX_UNROLL
      for (int column = 0; column < Shape::kChannelTiles; ++column) {
        const Operand columns = v.right_operand(Shape::first_key() + key_tile * kTileSize,
                                                Shape::first_channel() + column * kTileSize);
        HRX_UNROLL
        for (int tile = 0; tile < Shape::kRowTiles; ++tile) {
          if constexpr (Hiding) {
            multiply_add_hiding<Element>(values[tile][column], narrowed[tile], columns);
          } else {
            multiply_add<Element>(values[tile][column], narrowed[tile], columns);
          }
          settle(values[tile][column].value);
        }
      }
    }
  }

  // A row's state. Every lane calls this together.
  HRX_DEVICE SoftmaxState state(int tile, int slot) const {
    const float sum = row_sum(lane_sum[tile][slot]);
    if (sum == 0) return SoftmaxState::none();
    return {max[tile][slot] * logits_per_score, sum * power_of_two(-kWeightShift)};
  }

  // Turns a part's `values` into their share of the mean over `whole`.
  static HRX_DEVICE float share_of_values(const SoftmaxState& part, const SoftmaxState& whole) {
    return part.empty()
               ? 0
               : exp_fast(part.max - whole.max) * reciprocal(whole.sum) * power_of_two(-kWeightShift);
  }
};

}  // namespace hrx::attention
