// The side of attention_flash.h that holds queries and finds dq. It walks the keys as the forward does.
#pragma once

#include "attention/flash_scores.h"
#include "gradients/attention_shape.h"

namespace hrx::gradients {

template <class Shape>
class QuerySide {
  using Params = AttentionBackwardParams;
  using Scores = typename Shape::Scores;
  using Rows = typename Shape::Rows;

 public:
  // Each wave of a team takes some channels of dq, which is the sum of dS k.
  static constexpr int kSums = 1, kSumTiles = Shape::kHeadDim / Shape::kTeamWaves / kTileSize;
  static HRX_DEVICE int weighted_by(int) { return kSlope; }
  static HRX_DEVICE int first_channel() { return Shape::team_member() * kSumTiles * kTileSize; }

  static constexpr bool kSumsSlopeTile = false;
  using SlopeTile = RowTile<typename Shape::Element, Shape::kSteps, Shape::kHeadDim>;
  using Tile = KeyTile;
  using Lasting = KeyScan;
  struct Staged {};

  HRX_DEVICE explicit QuerySide(const Params& p)
      : work_(find_work<Shape::kRows, false, false>(p.forward)), walk_(p.forward, work_) {}

  HRX_DEVICE bool idle() const { return work_.rows <= 0; }

  HRX_DEVICE void begin(const Params& p) {
    const int first_row = agreed(Shape::first_row());
    const int first_token = work_.row(p.forward, first_row).token;
    const int last_token = work_.row(p.forward, first_row + Shape::kWaveRows - 1).token;
    all_rows_see_ = work_.seen_by_all(p.forward, first_token, last_token);
    all_rows_see_.end = wave_uniform(all_rows_see_.end);
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      const RowTerms& terms = terms_of(p, work_.sequence, own_row(p, lane_index(), row));
      lse_[row] = terms.lse;
      HRX_UNROLL
      for (int part = 0; part < Shape::kWaveProducts; ++part) {
        const bool of_score = Shape::first_product() + part == kScore;
        const float start = of_score ? score_start(p.forward, terms.lse) : terms.starts[kSlope];
        starts_[part][row] = Shape::channel_wave() == 0 ? start : 0;
      }
    }
  }

  HRX_DEVICE SourceRow held_row(const Params& p, int product, int index) const {
    return {work_.sequence.locate_row(query_operand(p, product), work_.row(p.forward, index)), true};
  }

  HRX_DEVICE Tile next(const Params& p, KeyScan& scan) { return walk_.next(p.forward, work_, scan); }

  HRX_DEVICE auto passing_rows(const Params& p, int product, const Tile& tile) const {
    const Tensor<4>& cache = key_operand(p, product);
    const i64 token_stride_bytes = cache.stride_bytes[kToken];
    const char* first =
        locate(cache, static_cast<u32>(work_.sequence.batch),
               static_cast<u32>(work_.sequence.kv_start + tile.first_slot), static_cast<u32>(work_.kv_head));
    return [=, live = tile.live](u32 row, int ahead) HRX_INLINE_LAMBDA {
      return SourceRow{first + row * token_stride_bytes + ahead * token_stride_bytes,
                       (live >> ahead >> row & 1) != 0};
    };
  }
  HRX_DEVICE void start_terms(const Params&, const Tile&, Staged&) {}
  HRX_DEVICE void finish_terms(Staged&) const {}

  HRX_DEVICE Scores starts(int part, const Staged&) const {
    Scores sums = {};
    sums.map([&](float, int row) HRX_INLINE_LAMBDA { return starts_[part][row]; });
    return sums;
  }

  // From capped scores to the logarithms of their weights, or else from dot products to themselves.
  HRX_DEVICE void bias_and_hide(const Params& p, const Tile& tile, const Staged&, bool biased,
                                Scores& scores) {
    ScoreTile<Shape, false> steps{scores, tile.first_slot};
    if (HRX_RARELY(biased)) steps.apply_alibi(reread(p).forward, work_, pinned(lane_index()));
    if (HRX_RARELY(tile.needs_mask)) steps.apply_mask(reread(p).forward, work_);
    if (!all_rows_see_.covers(tile.first_slot, Shape::kSteps)) steps.apply_window(reread(p).forward, work_);
    if (HRX_RARELY(biased)) {
      HRX_SIDE_PATH("scale and bias");
      scores.map([&](float score, int row) HRX_INLINE_LAMBDA { return log2_weight(score, lse_[row], 0); });
    }
  }

  HRX_DEVICE void count(Scores& weights) { weights.add_lane_sums(lane_totals_); }

  template <class Sums>
  HRX_DEVICE void store(const Params& p, Sums (&sums)[kSums]) const {
    const bool leads_row = Shape::team_member() == 0 && accumulator_column(lane_index(), 0) == 0;
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      const bool stores = group_row<Shape>(lane_index(), row) < work_.rows;
      const QueryRow query = own_row(p, lane_index(), row);
      const float factor =
          finish_query_row(p, work_.sequence, query, row_sum(lane_totals_[row]), stores && leads_row);
      store_gradient_row<typename Shape::Element>(sums[0], row, factor, p.grad_q,
                                                  work_.sequence.locate_row(p.grad_q, query), first_channel(),
                                                  stores);
    }
  }

 private:
  HRX_DEVICE QueryRow own_row(const Params& p, int lane, int row) const {
    return work_.row(p.forward, group_row<Shape>(lane, row));
  }

  const Work work_;
  KeyWalk<Shape::kSteps, Shape::kThreads> walk_;
  KeyRange all_rows_see_;
  Rows starts_[Shape::kWaveProducts], lse_, lane_totals_ = {};
};

}  // namespace hrx::gradients
