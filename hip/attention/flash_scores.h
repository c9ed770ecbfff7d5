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
    bool hid = false;
    with_mask_reader(p.mask.dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
      for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
        const QueryRow row = work.row(p, Shape::row_of(lane, tile, slot));
        const char* mask_row = locate(p.mask, work.sequence.batch, row.head, row.token);
        for_each_in_row(scores[tile], lane, slot, [&](float& score, int key) HRX_INLINE_LAMBDA {
          const int in_bounds = lesser(first_key + key, work.sequence.kv_len - 1);
          const float bias = read(mask_row + in_bounds * p.mask.stride_bytes[kMaskKey]);
          score = add_mask(score, bias);
          hid |= bias == kHidden;
        });
        schedule_boundary();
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
