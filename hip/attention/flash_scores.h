// Applies scores.h to a wave's tile of scores. A fully visible tile with no bias needs none of this.
#pragma once

#include "attention/flash_shape.h"
#include "attention/scores.h"

namespace hrx::attention {

// `Listed` allows for slots that are not their own keys.
template <class Shape, bool Listed>
struct ScoreTile {
  typename Shape::Scores& scores;
  int first_key;  // or slot, with a list

  // Scale, softcap and ALiBi, in the contract's order.
  HRX_DEVICE void scale_and_bias(const AttentionParams& p, const Work& work, const float* row_scales) {
    HRX_SIDE_PATH("scale and bias");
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
        const float slope = load_float(p.alibi_slopes, work.sequence.batch, row.head);
        const int position = work.sequence.position(row.token);
        for_each_in_row(scores[tile], lane, slot, [&](float& score, int column) HRX_INLINE_LAMBDA {
          score = add_alibi(score, slope, position,
                            Listed ? work.key(p, first_key + column) : first_key + column);
        });
      });
    }
  }

  // Returns whether the mask hid any of this lane's scores.
  HRX_DEVICE bool apply_mask(const AttentionParams& p, const Work& work) {
    HRX_SIDE_PATH("mask");
    if constexpr (kPredicatedLoads) {
      return apply_mask_by_element(p, work);
    } else {
      return apply_mask_by_tile(p, work);
    }
  }

  HRX_DEVICE bool apply_mask_by_element(const AttentionParams& p, const Work& work) {
    const int lane = pinned(lane_index());
    const int lane_key = first_key + accumulator_column(lane, 0), keys_left = work.slots.range.end - lane_key;
    bool hid = false;
    // Neighbouring rows share their keys, so a list is read once for all of them.
    int listed[Shape::kKeyTiles * Accumulator::kElements / kRowSlots] = {};
    if constexpr (Listed) {
      int count = 0;
      for_each_in_row(scores[0], 0, 0, [&](float&, int ahead) HRX_INLINE_LAMBDA {
        listed[count++] = work.key(p, lane_key + ahead);
      });
    }
    with_mask_reader(p.mask.dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
      for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
        const QueryRow row = work.row(p, Shape::row_of(lane, tile, slot));
        // A running address: one for each element would not fit the registers.
        const char* address = locate(p.mask, work.sequence.batch, row.head, row.token, lane_key);
        int previous = 0, count = 0;
        for_each_in_row(scores[tile], 0, slot, [&](float& score, int ahead) HRX_INLINE_LAMBDA {
          const bool exists = Listed ? listed[count] >= 0 : ahead < keys_left;
          if (Listed) ahead = listed[count++] - lane_key;
          address += (ahead - previous) * p.mask.stride_bytes[kMaskKey];
          previous = ahead;
          const float bias = exists ? read(address) : kHidden;
          score = add_mask(score, bias);
          hid |= bias == kHidden;
        });
      });
    });
    return hid;
  }

  // A load that may be skipped would be a branch with a wait of its own. So a slot without a key reads a key
  // that exists, and a tile's loads are in flight together; hide_dead_slots or apply_window hides that slot.
  HRX_DEVICE bool apply_mask_by_tile(const AttentionParams& p, const Work& work) {
    static_assert(kRowSlots == 1 && Shape::kRowTiles == 1);
    const int lane = pinned(lane_index());
    const QueryRow row = work.row(p, Shape::row_of(lane, 0, 0));
    const char* mask_row = locate(p.mask, work.sequence.batch, row.head, row.token);
    float least = 0;
    HRX_UNROLL
    for (int tile = 0; tile < Shape::kKeyTiles; ++tile) {
      const char* addresses[Accumulator::kElements];
      HRX_UNROLL
      for (int e = 0; e < Accumulator::kElements; ++e) {
        const int slot =
            lesser(first_key + tile * kTileSize + accumulator_column(lane, e), work.slots.range.end - 1);
        const u32 key = Listed ? greater(work.key(p, slot), 0) : slot;
        addresses[e] = mask_row + key * p.mask.stride_bytes[kMaskKey];
      }
      float biases[Accumulator::kElements];
      with_mask_reader(p.mask.dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int e = 0; e < Accumulator::kElements; ++e) biases[e] = read(addresses[e]);
      });
      HRX_UNROLL
      for (int e = 0; e < Accumulator::kElements; ++e) {
        scores[0][tile].value[e] = add_mask(scores[0][tile].value[e], biases[e]);
        least = lesser(least, biases[e]);
      }
      settle(scores[0][tile].value);
      settle(least);
    }
    return least == kHidden;
  }

  // With a list, the scan has already applied the one token's window. Bit 0 of `live` is the first slot.
  HRX_DEVICE void hide_dead_slots(u64 live) {
    HRX_SIDE_PATH("hidden scores");
    const int lane = Shape::kOneLoop ? pinned(lane_index()) : lane_index();
    for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
      for_each_in_row(scores[tile], lane, slot, [&](float& score, int column) HRX_INLINE_LAMBDA {
        score = live >> column & 1 ? score : kHidden;
      });
    });
  }

  // Hides what lies outside each row's window, or outside the workgroup's keys.
  HRX_DEVICE void apply_window(const AttentionParams& p, const Work& work) {
    HRX_SIDE_PATH("hidden scores");
    const int lane = pinned(lane_index());
    for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
      const int token = work.row(p, Shape::row_of(lane, tile, slot)).token;
      const KeyRange seen = work.seen_by_all(p, token, token);
      const KeyRange in_tile = {seen.begin - first_key, seen.end - first_key};
      for_each_in_row(scores[tile], lane, slot, [&](float& score, int key) HRX_INLINE_LAMBDA {
        score = in_tile.contains(key) ? score : kHidden;
        // Or all the comparisons come first, and each holds a scalar register.
        if (Shape::kKeyTiles > 2) settle(score);
      });
    });
  }
};

}  // namespace hrx::attention
