// Attention's backward on the matrix units; attention_rows.h has the maths. The sum over keys and the sum
// over queries are two sides of this one loop.
#pragma once

#include "gradients/attention_keys.h"
#include "gradients/attention_queries.h"

namespace hrx::gradients {

template <class Config, template <class> class SideOf>
class FlashBackward {
  using Shape = BackwardShape<Config>;
  using Side = SideOf<Shape>;
  using Element = typename Shape::Element;
  using Scores = typename Shape::Scores;
  using Sums = FloatTile<Shape::kRowTiles, Side::kSumTiles>;
  using Held = OperandTile<Element, Shape::kRowTiles, Shape::kDepthTiles>;
  using HeldTile = RowTile<Element, Shape::kRows, Shape::kHeadDim>;
  using PassingTile = DualTile<Element, Shape::kSteps, Shape::kHeadDim, Shape::kHeadDim>;
  static constexpr int kStages = Config::stages, kAhead = Config::operands_ahead;
  static_assert(kStages > 1 || kCopiesWaitInRegisters);

  struct Stage {
    PassingTile for_scores;
    typename Side::SlopeTile for_slopes;
    typename Side::Staged rows;

    HRX_DEVICE const auto& by_row(int product) const {
      if constexpr (Side::kSumsSlopeTile) {
        return (product == kScore ? for_scores : for_slopes).by_row();
      } else {
        return product == kScore ? for_scores.by_row() : for_slopes;
      }
    }
    // dS weighs the scores' operand, and P the slopes'.
    HRX_DEVICE const auto& weighted_by(int product) const {
      if constexpr (Side::kSumsSlopeTile) {
        return (product == kScore ? for_slopes : for_scores).columns();
      } else {
        return for_scores.columns();
      }
    }
  };
  using Exchange = typename Scores::Passing[Shape::kWaves];

 public:
  using Params = AttentionBackwardParams;
  static constexpr int kThreads = Shape::kThreads;

  struct Shared {
    union {
      HeldTile held;
      struct {
        Stage stages[kStages];
        Optional<(Shape::kTeamWaves > 1), Exchange> exchange;
      } loop;
    };
    typename Side::Lasting lasting;
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    Side side(p);
    if (side.idle()) return;
    side.begin(p);
    Held held[Shape::kWaveProducts];
    load_held(p, side, shared.held, held);

    const bool biased = pinned_uniform(!scores_stay_unscaled(p.forward));
    const bool makes_slopes = agreed(Shape::first_product()) == kSlope;
    const float rate = biased ? 1 : p.forward.scale * kLog2E;
    Sums sums[Side::kSums] = {};
    for_each_tile(p, side, shared, [&](const auto& tile, const Stage& stage) HRX_INLINE_LAMBDA {
      Scores products[kProducts];
      HRX_UNROLL
      for (int part = 0; part < Shape::kWaveProducts; ++part) {
        products[part] = side.starts(part, stage.rows);
        add_dots(products[part], held[part], stage.by_row(Shape::first_product() + part));
      }
      if constexpr (Shape::kTeamWaves > 1) exchange(products, makes_slopes, shared.loop.exchange.value);
      Scores &weights = products[kScore], &slopes = products[kSlope];
      if (HRX_RARELY(biased)) {
        HRX_SIDE_PATH("scale and bias");
        scale_and_cap(reread(p).forward, weights, slopes);
      }
      side.bias_and_hide(p, tile, stage.rows, biased, weights);
      weights.map([&](float score, int) HRX_INLINE_LAMBDA { return exp2_fast(score * rate); });
      side.count(weights);
      HRX_UNROLL
      for (int sum = 0; sum < Side::kSums; ++sum) {
        const int product = Side::weighted_by(sum);
        if (Side::kSumsSlopeTile && Shape::kProductWaves > 1 ? makes_slopes : product == kSlope)
          each_pair(weights, slopes, [](float& x, float by) HRX_INLINE_LAMBDA { x *= by; });
        add_weighted(sums[sum], weights, stage.weighted_by(product));
      }
    });
    side.store(reread(p), sums);
  }

 private:
  static HRX_DEVICE int live_chunks(const Params& p, int product) {
    return key_operand(p, product).extent[kChannel] / kChunkSize;
  }

  static HRX_DEVICE void load_held(const Params& p, const Side& side, HeldTile& tile,
                                   Held (&held)[Shape::kWaveProducts]) {
    HRX_UNROLL
    for (int product = 0; product < kProducts; ++product) {
      TileCopy<HeldTile, kThreads> copy;
      copy.start(
          tile, [&](int row, int ahead) HRX_INLINE_LAMBDA { return side.held_row(p, product, row + ahead); },
          live_chunks(p, product));
      copy.finish(tile);
      publish_copies();
      if (product < Shape::kWaveProducts || product == Shape::first_product()) {
        held[product % Shape::kWaveProducts] = Held::of([&](int row_tile, int step) HRX_INLINE_LAMBDA {
          return tile.left_operand(Shape::first_row() + row_tile * kTileSize,
                                   Shape::first_depth() + step * kTileSize);
        });
      }
      barrier();
    }
  }

  // Calls `body(tile, stage)` for each tile of the other side. The next one is in flight meanwhile.
  template <class Body>
  static HRX_DEVICE void for_each_tile(const Params& p, Side& side, Shared& shared, const Body& body) {
    TileCopy<PassingTile, kThreads> score_copy;
    TileCopy<typename Side::SlopeTile, kThreads> slope_copy;
    typename Side::Tile current = {};
    int stage = 0;
    do {
      const auto next = side.next(p, shared.lasting);
      const int next_stage = (stage ^ 1) & (kStages - 1);
      Stage& filling = shared.loop.stages[next_stage];
      if (next.live) {
        score_copy.template start<Padding::finite>(filling.for_scores, side.passing_rows(p, kScore, next),
                                                   live_chunks(p, kScore));
        slope_copy.template start<Padding::finite>(filling.for_slopes, side.passing_rows(p, kSlope, next),
                                                   live_chunks(p, kSlope));
        side.start_terms(p, next, filling.rows);
      }
      if (current.live) body(current, shared.loop.stages[stage]);
      if (kStages == 1) barrier();
      if (next.live) {
        score_copy.finish(filling.for_scores);
        slope_copy.finish(filling.for_slopes);
        side.finish_terms(filling.rows);
      }
      publish_copies();
      current = next;
      stage = next_stage;
    } while (current.live);
  }

  static HRX_DEVICE void add_dots(Scores& sums, const Held& held,
                                  const RowTile<Element, Shape::kSteps, Shape::kHeadDim>& tile) {
    auto rows = read_ahead<Shape::kDepthTiles, Shape::kKeyTiles, kAhead>(
        [&](int step, int row_tile) HRX_INLINE_LAMBDA {
          return tile.right_operand(row_tile * kTileSize, Shape::first_depth() + step * kTileSize);
        });
    add_product<Shape::kDepthTiles>(sums, held, rows);
  }

  static HRX_DEVICE void add_weighted(Sums& sums, const Scores& weights,
                                      const ColumnTile<Element, Shape::kSteps, Shape::kHeadDim>& tile) {
    auto columns =
        read_ahead<Shape::kKeyTiles, Side::kSumTiles, kAhead>([&](int step, int column) HRX_INLINE_LAMBDA {
          return tile.right_operand(step * kTileSize, Side::first_channel() + column * kTileSize);
        });
    add_product<Shape::kKeyTiles>(sums, narrowed<Element>(weights), columns);
  }

  // From a wave's part of one product to the whole of those that it needs, with the same bits in all of the
  // team.
  static HRX_DEVICE void exchange(Scores (&products)[kProducts], bool makes_slopes, Exchange& parts) {
    static_assert(Shape::kWaveProducts == 1 && Shape::kChannelWaves <= 2, "two terms add in either order");
    constexpr bool kAllNeedSlopes = !Side::kSumsSlopeTile;
    const auto take = [&](Scores& sums, int wave, bool adds) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int chunk = 0; chunk < Scores::kLaneChunks; ++chunk) {
        const Chunk part = load_whole(parts[wave][chunk][lane_index()]);
        HRX_UNROLL
        for (int i = 0; i < 4; ++i) {
          float& sum = sums.in_chunk(chunk, i);
          sum = adds ? sum + bit_cast<float>(part.word[i]) : bit_cast<float>(part.word[i]);
        }
      }
    };
    const auto take_whole = [&](int product) HRX_INLINE_LAMBDA {
      const int first_wave = wave_index() - Shape::team_member() + product * Shape::kChannelWaves;
      HRX_UNROLL
      for (int part = 0; part < Shape::kChannelWaves; ++part)
        take(products[product], first_wave + part, part > 0);
    };
    if (kAllNeedSlopes || Shape::kChannelWaves > 1 || !makes_slopes) products[0].pass_on(parts[wave_index()]);
    barrier();
    if constexpr (kAllNeedSlopes) {
      take_whole(kScore);
      take_whole(kSlope);
    } else {
      if constexpr (Shape::kChannelWaves > 1) take(products[0], wave_index() ^ 1, true);
      products[kSlope] = products[0];
      if (makes_slopes) take_whole(kScore);
    }
  }
};

template <class Config>
using FlashQueries = FlashBackward<Config, QuerySide>;
template <class Config>
using FlashKeys = FlashBackward<Config, KeySide>;

}  // namespace hrx::gradients
