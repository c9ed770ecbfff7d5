// The side of attention_flash.h that holds keys and finds dk and dv. Its scores are the forward's,
// transposed.
//
// A key is a row of every tile here, and rows never mix. So one that no query sees may hold anything until it
// is stored as +0.
#pragma once

#include "gradients/attention_shape.h"
#include "gradients/key_work.h"

namespace hrx::gradients {

template <class Shape>
class KeySide {
  using Params = AttentionBackwardParams;
  using Scores = typename Shape::Scores;
  using Rows = typename Shape::Rows;
  static constexpr int kTerms = sizeof(RowTerms) / sizeof(float);
  static constexpr int kOwnTerms = (kTerms * Shape::kSteps + Shape::kThreads - 1) / Shape::kThreads;
  enum { kLse = kProducts, kLog2Total };  // among those

 public:
  // A wave that makes the scores sums P M, for dv; one that makes the slopes sums dS q, for dk.
  static constexpr int kSums = Shape::kWaveProducts, kSumTiles = Shape::kDepthTiles;
  static HRX_DEVICE int weighted_by(int sum) { return Shape::first_product() + sum; }
  static HRX_DEVICE int first_channel() { return Shape::first_depth(); }

  static constexpr bool kSumsSlopeTile = true;
  using SlopeTile = DualTile<typename Shape::Element, Shape::kSteps, Shape::kHeadDim, Shape::kHeadDim>;
  struct Tile {
    int first_row;
    bool live;
  };
  struct Lasting {};
  struct Staged {
    alignas(kChunkBytes) float terms[kTerms][Shape::kSteps];
  };

  HRX_DEVICE explicit KeySide(const Params& p) : work_(find_key_work(p, Shape::kRows)) {}

  HRX_DEVICE bool idle() const { return work_.keys <= 0; }

  HRX_DEVICE void begin(const Params& p) {
    const int first_key = work_.first_key + agreed(Shape::first_row());
    rows_left_ = work_.share_of(work_.readers(p.forward, work_.first_key, work_.first_key + Shape::kRows - 1),
                                Shape::kSteps);
    see_all_keys_ = p.forward.mask.data
                        ? KeyRange{}
                        : work_.readers(p.forward, first_key + Shape::kWaveRows - 1, first_key);
  }

  HRX_DEVICE SourceRow held_row(const Params& p, int product, int index) const {
    const int key = work_.first_key + index;
    return {work_.locate_key(key_operand(p, product), key), key < work_.sequence.kv_len};
  }

  HRX_DEVICE Tile next(const Params&, Lasting&) {
    const int first_row = rows_left_.begin;
    rows_left_.begin += Shape::kSteps;
    return {first_row, first_row < rows_left_.end};
  }

  // Rows past the end repeat the last, and are hidden.
  HRX_DEVICE auto passing_rows(const Params& p, int product, const Tile& tile) const {
    return [&p, product, tile, this](int row, int ahead) HRX_INLINE_LAMBDA {
      return SourceRow{work_.sequence.locate_row(query_operand(p, product), query(p, tile, row + ahead)),
                       true};
    };
  }
  HRX_DEVICE void start_terms(const Params& p, const Tile& tile, Staged& staged) {
    const RowTerms& terms = terms_of(p, work_.sequence, query(p, tile, thread_index() % Shape::kSteps));
    each_term(staged, [&](int own, float& place, int term) HRX_INLINE_LAMBDA {
      arriving_[own].start(place, reinterpret_cast<const float*>(&terms)[term]);
    });
  }
  HRX_DEVICE void finish_terms(Staged& staged) const {
    each_term(staged, [&](int own, float& place, int) HRX_INLINE_LAMBDA { arriving_[own].finish(place); });
  }

  HRX_DEVICE Scores starts(int part, const Staged& staged) const {
    Scores sums = {};
    if (Shape::channel_wave() != 0) return sums;
    const float* terms = staged.terms[Shape::first_product() + part];
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      sums.each_in_row(row, lane_index(),
                       [&](float& sum, int column) HRX_INLINE_LAMBDA { sum = terms[column]; });
    }
    return sums;
  }

  // From capped scores to the logarithms of their weights, or else from dot products to themselves.
  HRX_DEVICE void bias_and_hide(const Params& p, const Tile& tile, const Staged& staged, bool biased,
                                Scores& scores) {
    if (HRX_RARELY(biased && reread(p).forward.alibi_slopes.data)) apply_alibi(reread(p), tile, scores);
    if (see_all_keys_.covers(tile.first_row, Shape::kSteps)) {
      all_seen_ = true;
    } else {
      HRX_SIDE_PATH("hidden scores");
      if (HRX_RARELY(reread(p).forward.mask.data)) apply_mask(reread(p), tile, scores);
      apply_window(reread(p), tile, scores);
    }
    if (!HRX_RARELY(biased)) return;
    HRX_SIDE_PATH("scale and bias");
    const int lane = pinned(lane_index());
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      scores.each_in_row(row, lane, [&](float& score, int column) HRX_INLINE_LAMBDA {
        score = log2_weight(score, staged.terms[kLse][column], staged.terms[kLog2Total][column]);
      });
    }
  }

  HRX_DEVICE void count(Scores&) {}

  template <class Sums>
  HRX_DEVICE void store(const Params& p, Sums (&sums)[kSums]) const {
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      const int index = group_row<Shape>(lane_index(), row);
      const bool seen = row_max(seen_[row]) != 0 || all_seen_;
      HRX_UNROLL
      for (int sum = 0; sum < kSums; ++sum) {
        const Tensor<4>& grad = gradient_weighted_by(p, weighted_by(sum));
        const float factor = !seen ? 0 : weighted_by(sum) == kScore ? 1 : p.forward.scale;
        if (work_.splits > 1) {
          float* partial = work_.partial_sum(p, work_.split, index, weighted_by(sum)) + first_channel();
          sums[sum].each_in_row(row, lane_index(), [&](float x, int channel) HRX_INLINE_LAMBDA {
            partial[channel] = factor == 0 ? 0 : x * factor;
          });
          continue;
        }
        store_gradient_row<typename Shape::Element>(sums[sum], row, factor, grad,
                                                    work_.locate_key(grad, work_.first_key + index),
                                                    first_channel(), index < work_.keys);
      }
    }
  }

 private:
  // Those that this thread stages.
  template <class Body>
  static HRX_DEVICE void each_term(Staged& staged, const Body& body) {
    HRX_UNROLL
    for (int own = 0; own < kOwnTerms; ++own) {
      const u32 place = thread_index() + own * Shape::kThreads;
      if (place < kTerms * Shape::kSteps) body(own, (&staged.terms[0][0])[place], place / Shape::kSteps);
    }
  }

  HRX_DEVICE QueryRow query(const Params& p, const Tile& tile, int column) const {
    return work_.row(p.forward, lesser(tile.first_row + column, rows_left_.end - 1));
  }
  HRX_DEVICE int key(int lane, int row) const { return work_.first_key + group_row<Shape>(lane, row); }

  // `step(score, read(address(query, key)), query, key)` for each score. Eight loads are in flight together.
  template <class Read, class Address, class Step>
  HRX_DEVICE void apply_loaded(const Params& p, const Tile& tile, Scores& scores, const Read& with_reader,
                               const Address& address, const Step& step) const {
    const int lane = pinned(lane_index());
    HRX_UNROLL
    for (int index = 0; index < Shape::kRowTiles * Shape::kKeyTiles; ++index) {
      const int row_tile = index / Shape::kKeyTiles, column_tile = index % Shape::kKeyTiles;
      const auto query_of = [&](int e) HRX_INLINE_LAMBDA {
        return query(p, tile, column_tile * kTileSize + accumulator_column(pinned(lane), e));
      };
      const auto key_of = [&](int e) HRX_INLINE_LAMBDA {
        return lesser(key(lane, row_tile * kRowSlots + row_slot(e)), work_.sequence.kv_len - 1);
      };
      const char* addresses[Accumulator::kElements];
      float loaded[Accumulator::kElements];
      HRX_UNROLL
      for (int e = 0; e < Accumulator::kElements; ++e) addresses[e] = address(query_of(e), key_of(e));
      with_reader([&](const auto& read) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int e = 0; e < Accumulator::kElements; ++e) loaded[e] = read(addresses[e]);
      });
      float (&own)[Accumulator::kElements] = scores[row_tile][column_tile].value;
      HRX_UNROLL
      for (int e = 0; e < Accumulator::kElements; ++e)
        own[e] = step(own[e], loaded[e], query_of(e), key_of(e));
      settle(own);
    }
  }

  HRX_DEVICE void apply_alibi(const Params& p, const Tile& tile, Scores& scores) const {
    HRX_SIDE_PATH("ALiBi");
    const Tensor<2>& slopes = p.forward.alibi_slopes;
    apply_loaded(
        p, tile, scores, [&](const auto& body) HRX_INLINE_LAMBDA { with_float_reader(slopes.dtype, body); },
        [&](QueryRow row, int) HRX_INLINE_LAMBDA { return locate(slopes, work_.sequence.batch, row.head); },
        [&](float score, float slope, QueryRow row, int key)
            HRX_INLINE_LAMBDA { return add_alibi(score, slope, work_.sequence.position(row.token), key); });
  }

  HRX_DEVICE void apply_mask(const Params& p, const Tile& tile, Scores& scores) const {
    HRX_SIDE_PATH("mask");
    const Tensor<4>& mask = p.forward.mask;
    apply_loaded(
        p, tile, scores, [&](const auto& body) HRX_INLINE_LAMBDA { with_mask_reader(mask.dtype, body); },
        [&](QueryRow row, int key)
            HRX_INLINE_LAMBDA { return locate(mask, work_.sequence.batch, row.head, row.token, key); },
        [](float score, float bias, QueryRow, int) HRX_INLINE_LAMBDA { return add_mask(score, bias); });
  }

  HRX_DEVICE void apply_window(const Params& p, const Tile& tile, Scores& scores) {
    const int lane = pinned(lane_index());
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      const KeyRange readers = work_.readers(p.forward, key(lane, row), key(lane, row));
      const KeyRange in_tile = {readers.begin - tile.first_row, readers.end - tile.first_row};
      scores.each_in_row(row, lane, [&](float& score, int column) HRX_INLINE_LAMBDA {
        score = in_tile.contains(column) ? score : kHidden;
        seen_[row] = score == kHidden ? seen_[row] : 1;
        settle(seen_[row]);
      });
    }
  }

  const KeyWork work_;
  KeyRange rows_left_, see_all_keys_;
  LateCopy<float> arriving_[kOwnTerms];
  Rows seen_ = {};  // 1 where one of this lane's queries saw the key
  bool all_seen_ = false;
};

}  // namespace hrx::gradients
