// Applies scores.h to a wave's tile of scores. A fully visible tile with no bias needs none of this.
#pragma once

#include "attention/flash_shape.h"
#include "attention/scores.h"

namespace hrx::attention {

template <class Shape>
struct ScoreTile {
  typename Shape::Scores& scores;
  int first_key;

  // Scale, softcap and ALiBi, in the contract's order.
  HRX_DEVICE void scale_and_bias(const AttentionParams& p, const Work& work, const float* row_scales) {
    const int lane = pinned(lane_index());
    for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
      const float row_scale = p.q.dtype == DType::float32 ? row_scales[Shape::row_of(lane, tile, slot)] : 1;
      const float scale = p.scale * row_scale;
      for_each_in_row(scores[tile], lane, slot, [&](float& score, int) HRX_INLINE_LAMBDA { score *= scale; });
    });
    if (p.softcap != 0) {
      for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
        for_each_in_row(scores[tile], lane, slot,
                        [&](float& score, int) HRX_INLINE_LAMBDA { score = cap_score(score, p.softcap); });
      });
    }
    if (p.alibi_slopes.data) {
      for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
        const QueryRow row = work.row(p, Shape::row_of(lane, tile, slot));
        const float slope = load_float(p.alibi_slopes, row.head);
        const int position = work.sequence.position(row.token) - first_key;
        for_each_in_row(scores[tile], lane, slot, [&](float& score, int key) HRX_INLINE_LAMBDA {
          score = add_alibi(score, slope, position, key);
        });
      });
    }
  }

  // Returns whether the mask hid any of this lane's scores.
  HRX_DEVICE bool apply_mask(const AttentionParams& p, const Work& work) {
    const int lane = pinned(lane_index());
    const int lane_key = first_key + accumulator_column(lane, 0), keys_left = work.keys.end - lane_key;
    bool hid = false;
    with_mask_reader(p.mask.dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
      for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
        const QueryRow row = work.row(p, Shape::row_of(lane, tile, slot));
        // A running address: one for each element would not fit the registers.
        const char* address = locate(p.mask, work.sequence.batch, row.head, row.token, lane_key);
        int previous = 0;
        for_each_in_row(scores[tile], 0, slot, [&](float& score, int ahead) HRX_INLINE_LAMBDA {
          address += (ahead - previous) * p.mask.stride_bytes[kMaskKey];
          previous = ahead;
          const float bias = ahead < keys_left ? read(address) : kHidden;
          score = add_mask(score, bias);
          hid |= bias == kHidden;
        });
      });
    });
    return hid;
  }

  // Hides what lies outside each row's window, or outside the workgroup's keys.
  HRX_DEVICE void apply_window(const AttentionParams& p, const Work& work) {
    const int lane = pinned(lane_index());
    for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
      const int token = work.row(p, Shape::row_of(lane, tile, slot)).token;
      const KeyRange window = work.sequence.window(p, token, token);
      const KeyRange in_tile = {window.begin - first_key, lesser(window.end, work.keys.end) - first_key};
      for_each_in_row(scores[tile], lane, slot, [&](float& score, int key) HRX_INLINE_LAMBDA {
        score = in_tile.contains(key) ? score : kHidden;
      });
    });
  }
};

}  // namespace hrx::attention
