// How a workgroup of attention's backward is cut up. The numbers come from instances.toml.
#pragma once

#include "arch/read_ahead.h"
#include "attention/tile.h"
#include "gradients/attention_rows.h"

namespace hrx::gradients {

// A workgroup holds `rows` of its own side, queries or keys, and the other side passes by in `steps` at a
// time.
//
// Waves divide the work three ways: by rows, by the two products, and by channels. The last two spare
// registers, as each wave then holds less of the rows and of their gradients, and cost an exchange.
template <class Config>
struct BackwardShape {
  using Element = typename Config::Element;
  static constexpr int kHeadDim = Config::head_dim;
  static constexpr int kRows = Config::rows, kSteps = Config::steps;
  static constexpr int kThreads = Config::threads, kWaves = kThreads / kWaveSize;
  static constexpr int kProductWaves = Config::product_waves, kChannelWaves = Config::channel_waves;
  static constexpr int kTeamWaves = kProductWaves * kChannelWaves;  // on the same rows
  static constexpr int kWaveProducts = kProducts / kProductWaves;

  static constexpr int kWaveRows = kRows / (kWaves / kTeamWaves);
  static constexpr int kRowTiles = kWaveRows / kTileSize;
  static constexpr int kKeyTiles = kSteps / kTileSize;  // the scores' columns, whichever side they are
  static constexpr int kDepthTiles = kHeadDim / kChannelWaves / kTileSize;
  static_assert(kWaveRows % kTileSize == 0 && kSteps % kTileSize == 0 && kHeadDim % 64 == 0);

  using Scores = FloatTile<kRowTiles, kKeyTiles>;
  using Rows = typename Scores::Rows;

  static HRX_DEVICE int team_member() { return static_cast<u32>(wave_index()) % kTeamWaves; }
  static HRX_DEVICE int first_product() { return team_member() / kChannelWaves; }
  static HRX_DEVICE int channel_wave() { return team_member() % kChannelWaves; }
  static HRX_DEVICE int first_depth() { return channel_wave() * kDepthTiles * kTileSize; }
  static HRX_DEVICE int first_row() { return static_cast<u32>(wave_index()) / kTeamWaves * kWaveRows; }
};

// Calls `body(a, b)` for the elements of two tiles, place by place.
template <int RowTiles, int ColumnTiles, class Body>
HRX_DEVICE void each_pair(FloatTile<RowTiles, ColumnTiles>& a, FloatTile<RowTiles, ColumnTiles>& b,
                          const Body& body) {
  HRX_UNROLL
  for (int tile = 0; tile < RowTiles * ColumnTiles; ++tile) {
    const int row = tile / ColumnTiles, column = tile % ColumnTiles;
    HRX_UNROLL
    for (int e = 0; e < Accumulator::kElements; ++e) body(a[row][column].value[e], b[row][column].value[e]);
  }
}

template <class Scores>
HRX_DEVICE void scale_and_cap(const AttentionParams& p, Scores& scores, Scores& slopes) {
  scores.map([&](float score, int) HRX_INLINE_LAMBDA { return score * p.scale; });
  if (p.softcap == 0) return;
  HRX_SIDE_PATH("softcap");
  each_pair(scores, slopes, [&](float& score, float& slope) HRX_INLINE_LAMBDA {
    score = cap_score(score, p.softcap);
    slope *= cap_slope(score, p.softcap);
  });
}

// Stores this lane's part of one row of `sums`, times `factor`. With a factor of 0 it is +0, whatever they
// hold.
template <class Element, int RowTiles, int ColumnTiles>
HRX_DEVICE void store_gradient_row(FloatTile<RowTiles, ColumnTiles>& sums, int row, float factor,
                                   const Tensor<4>& tensor, char* address, int first_channel, bool stores) {
  sums.template store_row<Element>(
      row, address + first_channel * sizeof(u16), stores ? tensor.extent[kChannel] - first_channel : 0,
      [&](float sum) HRX_INLINE_LAMBDA { return factor == 0 ? 0 : sum * factor; });
}

}  // namespace hrx::gradients
