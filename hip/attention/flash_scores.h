// Applies scores.h to a wave's tile of scores. A fully visible tile with no bias needs none of this.
#pragma once

#include "attention/key_walk.h"
#include "attention/tile.h"

namespace hrx::attention {

// `Listed` allows for slots that are not their own keys.
template <class Shape, bool Listed>
struct ScoreTile {
  using Rows = typename Shape::Scores::Rows;
  using KeyBits = Either<(Shape::kKeyTiles > 2), u64, u32>;
  static constexpr int kBits = 8 * sizeof(KeyBits);

  typename Shape::Scores& scores;
  int first_key;  // or slot, with a list

  // Scale, softcap and ALiBi, in the contract's order.
  HRX_DEVICE void scale_and_bias(const AttentionParams& p, const Work& work, const float* row_scales) {
    HRX_SIDE_PATH("scale and bias");
    const int lane = pinned(lane_index());
    scores *= Rows::of([&](int row) HRX_INLINE_LAMBDA {
      return p.scale * (p.q.dtype == DType::float32 ? row_scales[group_row<Shape>(lane, row)] : 1);
    });
    if (p.softcap != 0) {
      HRX_SIDE_PATH("softcap");
      scores.map([&](float score, int) HRX_INLINE_LAMBDA { return cap_score(score, p.softcap); });
    }
    apply_alibi(p, work, lane);
  }

  HRX_DEVICE void apply_alibi(const AttentionParams& p, const Work& work, int lane) {
    if (!p.alibi_slopes.data) return;
    HRX_SIDE_PATH("ALiBi");
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      const QueryRow query = work.row(p, group_row<Shape>(lane, row));
      const float slope = load_float(p.alibi_slopes, work.sequence.batch, query.head);
      const int position = work.sequence.position(query.token);
      scores.each_in_row(row, lane, [&](float& score, int column) HRX_INLINE_LAMBDA {
        score =
            add_alibi(score, slope, position, Listed ? work.key(p, first_key + column) : first_key + column);
      });
    }
  }

  // Returns whether the mask hid any of this lane's scores.
  //
  // A load that may be skipped would be a branch with a wait of its own. So a slot without a key reads a key
  // that exists, and eight loads are in flight together; hide_dead_slots or apply_window hides that slot.
  HRX_DEVICE bool apply_mask(const AttentionParams& p, const Work& work) {
    HRX_SIDE_PATH("mask");
    const int lane = pinned(lane_index()), last_slot = pinned_uniform(work.slots.range.end) - 1;
    float least = 0;
    HRX_UNROLL
    for (int row_tile = 0; row_tile < Shape::kRowTiles; ++row_tile) {
      // Pinned, or what follows from them for one tile of rows would be kept for the next.
      const int first_slot = row_tile ? pinned_uniform(first_key) : first_key;
      const DType dtype =
          row_tile ? static_cast<DType>(pinned_uniform(static_cast<int>(p.mask.dtype))) : p.mask.dtype;
      const char* mask_rows[kRowSlots];
      HRX_UNROLL
      for (int slot = 0; slot < kRowSlots; ++slot) {
        const QueryRow query = work.row(p, group_row<Shape>(lane, row_tile * kRowSlots + slot));
        mask_rows[slot] = locate(p.mask, work.sequence.batch, query.head, query.token);
      }
      HRX_UNROLL
      for (int tile = 0; tile < Shape::kKeyTiles; ++tile) {
        u32 keys[Accumulator::kElements] = {};
        const char* addresses[Accumulator::kElements];
        const auto address = [&](int e) HRX_INLINE_LAMBDA {
          return mask_rows[row_slot(e)] + keys[e] * p.mask.stride_bytes[kMaskKey];
        };
        HRX_UNROLL
        for (int e = 0; e < Accumulator::kElements; ++e) {
          const int slot = lesser(first_slot + tile * kTileSize + accumulator_column(lane, e), last_slot);
          keys[e] = Listed ? greater(work.key(p, slot), 0) : slot;
          addresses[e] = address(e);
        }
        float biases[Accumulator::kElements];
        with_mask_reader(dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
          HRX_UNROLL
          for (int e = 0; e < Accumulator::kElements; ++e)
            biases[e] = read(kWaysKeepEachOthersRegisters ? address(e) : addresses[e]);
        });
        float (&own)[Accumulator::kElements] = scores[row_tile][tile].value;
        HRX_UNROLL
        for (int e = 0; e < Accumulator::kElements; ++e) {
          own[e] = add_mask(own[e], biases[e]);
          least = lesser(least, biases[e]);
        }
        settle(own);
        settle(least);
      }
    }
    return least == kHidden;
  }

  // With a list, the scan has already applied the one token's window. Bit 0 of `live` is the first slot.
  HRX_DEVICE void hide_dead_slots(u64 live) {
    show_only([&](int) HRX_INLINE_LAMBDA { return live; });
  }

  // Hides what lies outside each row's window, or outside the workgroup's keys.
  HRX_DEVICE void apply_window(const AttentionParams& p, const Work& work) {
    const auto from = [&](int key) HRX_INLINE_LAMBDA {
      return key - first_key < kBits ? ~KeyBits{0} << greater(key - first_key, 0) : 0;
    };
    show_only([&](int row) HRX_INLINE_LAMBDA {
      const int token = work.row(p, row).token;
      const KeyRange seen = work.seen_by_all(p, token, token);
      return from(seen.begin) & ~from(seen.end);
    });
  }

  template <class KeysOfRow>
  HRX_DEVICE void show_only(const KeysOfRow& keys_of_row) {
    HRX_SIDE_PATH("hidden scores");
    const int lane = pinned(lane_index());
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      const KeyBits shown = KeyBits(keys_of_row(group_row<Shape>(lane, row))) >> accumulator_column(lane, 0);
      scores.each_in_row(row, 0, [&](float& score, int key) HRX_INLINE_LAMBDA {
        score = shown >> key & 1 ? score : kHidden;
        // Or all the comparisons come first, and each holds a scalar register.
        if (Shape::kKeyTiles > 2) settle(score);
      });
    }
  }
};

// Which of those steps a wave's rows need on each tile of keys.
template <class Shape>
class ScoreRules {
 public:
  HRX_DEVICE ScoreRules(const AttentionParams& p, const Work& work, const float* row_scales)
      : row_scales_(row_scales), unscaled_(invariant(scores_stay_unscaled(p))) {
    const int first_token = work.row(p, Shape::first_row()).token;
    const int last_token = work.row(p, Shape::first_row() + Shape::kWaveRows - 1).token;
    some_rows_see_ = work.sequence.window(p, first_token, last_token);
    all_rows_see_ = work.seen_by_all(p, first_token, last_token);
    if (listed(work)) some_rows_see_ = all_rows_see_ = work.slots.range;
    if (Shape::first_row() >= work.rows) some_rows_see_ = {};
    some_rows_see_ = {invariant(some_rows_see_.begin), invariant(some_rows_see_.end)};
    all_rows_see_ = {invariant(all_rows_see_.begin), invariant(all_rows_see_.end)};
    plain_end_ = invariant(unscaled_ ? all_rows_see_.end : 0);
  }

  HRX_DEVICE bool some_row_sees(const KeyTile& tile, int in_tile) const {
    return some_rows_see_.meets(tile.first_slot + in_tile, Shape::kWaveKeys);
  }

  // Returns whether a live key is hidden from some rows.
  HRX_DEVICE bool apply(const AttentionParams& p, const Work& work, const KeyTile& tile, int in_tile,
                        typename Shape::Scores& scores) const {
    const int first_key = tile.first_slot + in_tile;
    const bool ragged = Shape::kTakesLists && tile.live != kAllLive<Shape::kKeys>;
    const bool plain = KeyRange{all_rows_see_.begin, plain_end_}.covers(first_key, Shape::kWaveKeys);
    if (!HRX_RARELY(!plain || tile.needs_mask || ragged)) return false;
    ScoreTile<Shape, Shape::kTakesLists> steps{scores, first_key};
    if (!unscaled_) steps.scale_and_bias(reread(p), work, row_scales_);
    const bool mask_hid = tile.needs_mask && wave_any(steps.apply_mask(reread(p), work));
    const bool window_hides = !listed(work) && !all_rows_see_.covers(first_key, Shape::kWaveKeys);
    if (listed(work) && ragged) steps.hide_dead_slots(tile.live >> in_tile);
    if (window_hides) steps.apply_window(reread(p), work);
    return mask_hid || window_hides;
  }

 private:
  static HRX_DEVICE bool listed(const Work& work) { return Shape::kTakesLists && work.slots.list; }

  const float* row_scales_;
  int unscaled_;
  KeyRange some_rows_see_, all_rows_see_;
  int plain_end_;  // of the keys whose scores need no step
};

}  // namespace hrx::attention
