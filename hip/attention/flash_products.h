// The two products of a wave's tiles, with K's and V's operands read from LDS ahead of their use.
#pragma once

#include "arch/read_ahead.h"
#include "arch/roles.h"
#include "attention/flash_shape.h"

namespace hrx::attention {

template <class Shape>
class Products {
  using Element = typename Shape::Element;
  using Scores = typename Shape::Scores;

 public:
  // Where waves that divide the channels leave their parts of the scores. Those that own their keys meet only
  // there, so they use two places in turn.
  using ScoreParts = typename Scores::Passing[Shape::kOwnsKeys ? 2 : 1][Shape::kWaves];

  HRX_DEVICE Products() {
    // gfx11 would otherwise clear eight registers for each tile. Some shapes have none to spare.
    if constexpr (Shape::kOwnsKeys ? Shape::kHeadDim <= 128 && Shape::kRowTiles == 1 : Shape::kHeadDim <= 256)
      settle(zeros_.value);
  }

  // Q * K^T over this wave's keys and channels.
  template <class Queries, class Keys>
  HRX_DEVICE Scores scores(const Queries& q, const Keys& k, int first_key) const {
    auto keys = read_ahead<Shape::kDepthTiles, Shape::kKeyTiles, Shape::kOperandsAhead>(
        [&](int step, int key_tile) HRX_INLINE_LAMBDA {
          return k.right_operand(first_key + key_tile * kTileSize, Shape::first_depth() + step * kTileSize);
        });
    Scores sums = Scores::all(zeros_);
    add_product<Shape::kDepthTiles>(sums, q, keys);
    return sums;
  }

  // The parts add in a tree of pairs, so every wave goes on with the same scores, and none reads its own.
  HRX_DEVICE void add_other_channels(Scores& scores, ScoreParts& places) {
    auto& parts = places[place_ ^= Shape::kOwnsKeys];
    scores.pass_on(parts[Shape::own_wave()]);
    barrier_across_roles();
    HRX_UNROLL
    for (int chunk = 0; chunk < Scores::kLaneChunks; ++chunk) {
      float sums[4][Shape::kChannelWaves];  // by the bits in which a wave's number differs from this one's
      HRX_UNROLL
      for (int other = 0; other < Shape::kChannelWaves; ++other) {
        const Chunk part =
            other ? load_whole(parts[Shape::own_wave() ^ other][chunk][lane_index()]) : Chunk{};
        HRX_UNROLL
        for (int i = 0; i < 4; ++i)
          sums[i][other] = other ? bit_cast<float>(part.word[i]) : scores.in_chunk(chunk, i);
      }
      HRX_UNROLL
      for (int i = 0; i < 4; ++i) scores.in_chunk(chunk, i) = tree_sum<Shape::kChannelWaves>(sums[i]);
    }
  }

  // sums += weights * V. `hiding` says that a live key is hidden from some rows.
  template <class Values>
  static HRX_DEVICE void add_weighted(typename Shape::Values& sums, const Scores& weights, const Values& v,
                                      int first_key, bool hiding) {
    const auto column = [&](int key_tile, int column_tile) HRX_INLINE_LAMBDA {
      return v.right_operand(first_key + key_tile * kTileSize,
                             Shape::first_channel() + column_tile * kTileSize);
    };
    auto columns = read_ahead<Shape::kKeyTiles, Shape::kChannelTiles, Shape::kOperandsAhead>(column);
    const auto left = narrowed<Element, kTruncatingIsCheaper>(weights);
    // Two ifs that the compiler cannot join: for an if-else it keeps a second copy of the accumulators.
    int done = false;
    if (kZeroProductsMoveSums && hiding) {
      HRX_SIDE_PATH("hidden scores");
      auto own_columns = read_ahead<Shape::kKeyTiles, Shape::kChannelTiles, 0>(column);
      add_product<Shape::kKeyTiles, true>(sums, left, own_columns);
      done = pinned_uniform(true);
    }
    if (!done) add_product<Shape::kKeyTiles>(sums, left, columns);
  }

 private:
  Accumulator zeros_ = {};
  int place_ = 0;
};

}  // namespace hrx::attention
