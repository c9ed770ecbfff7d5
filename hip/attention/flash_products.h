// The two products of a wave's tiles, with K's and V's operands read from LDS ahead of their use.
#pragma once

#include "arch/read_ahead.h"
#include "attention/flash_shape.h"

namespace hrx::attention {

// sums += left * right, where `left(row_tile, step)` and `right.take(step, column_tile)` give the operands.
template <class Element, int Steps, bool Hiding = false, int RowTiles, int ColumnTiles, class Left,
          class Right>
HRX_DEVICE void add_product(FloatTile<RowTiles, ColumnTiles>& sums, const Left& left, Right& right) {
  HRX_UNROLL
  for (int step = 0; step < Steps; ++step) {
    const auto lefts = OperandTile<Element, RowTiles, 1>::of(
        [&](int row, int) HRX_INLINE_LAMBDA { return left(row, step); });
    HRX_UNROLL
    for (int column = 0; column < ColumnTiles; ++column) {
      const Operand<Element> operand = right.take(step, column);
      HRX_UNROLL
      for (int row = 0; row < RowTiles; ++row) {
        multiply_add<Hiding>(sums[row][column], lefts(row, 0), operand);
        settle(sums[row][column].value);
      }
    }
  }
}

template <class Shape>
class Products {
  using Element = typename Shape::Element;
  using Scores = typename Shape::Scores;

 public:
  // Where waves that divide the channels leave their parts of the scores.
  using ScoreParts = typename Scores::Passing[Shape::kWaves];

  // Q * K^T over this wave's keys and channels.
  template <class Queries, class Keys>
  static HRX_DEVICE Scores scores(const Queries& q, const Keys& k, int first_key, const Accumulator& zeros) {
    auto keys = read_ahead<Shape::kDepthTiles, Shape::kKeyTiles, Shape::kOperandsAhead>(
        [&](int step, int key_tile) HRX_INLINE_LAMBDA {
          return k.right_operand(first_key + key_tile * kTileSize, Shape::first_depth() + step * kTileSize);
        });
    Scores sums;
    HRX_UNROLL
    for (int i = 0; i < Shape::kRowTiles * Shape::kKeyTiles; ++i)
      sums[i / Shape::kKeyTiles][i % Shape::kKeyTiles] = zeros;
    add_product<Element, Shape::kDepthTiles>(sums, q, keys);
    return sums;
  }

  // The parts add in a tree of pairs, so every wave goes on with the same scores, and none reads its own.
  static HRX_DEVICE void add_other_channels(Scores& scores, ScoreParts& parts) {
    scores.pass_on(parts[Shape::own_wave()]);
    barrier();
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
      add_product<Element, Shape::kKeyTiles, true>(sums, left, own_columns);
      done = pinned_uniform(true);
    }
    if (!done) add_product<Element, Shape::kKeyTiles>(sums, left, columns);
  }
};

}  // namespace hrx::attention
