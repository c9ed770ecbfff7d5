// Flash attention on the matrix units. Prefill and decode are two shapes of this one kernel.
#pragma once

#include "attention/flash_output.h"
#include "attention/flash_scores.h"
#include "attention/flash_staging.h"

namespace hrx::attention {

template <class Config>
class Flash {
  using Shape = FlashShape<Config>;
  using Element = typename Shape::Element;
  using Scores = typename Shape::Scores;
  using Walk = KeyWalk<Shape::kKeys, Shape::kThreads>;
  using QueryTile = typename QueryStage<Shape>::Tile;
  using KeyValueTiles = typename KeyValueStage<Shape>::Tiles;

  template <bool Wanted, class T>
  struct Optional {
    T value;
  };
  template <class T>
  struct Optional<false, T> {};

  using ScoreParts = float[Shape::kWaves][sizeof(Scores) / sizeof(float)][kWaveSize];

 public:
  using Params = AttentionParams;
  static constexpr int kThreads = Shape::kThreads;

  struct Shared {
    union {
      KeyValueTiles stages[2];
      Optional<Shape::kQueryInRegisters, QueryTile> passing_query;
      FlashOutput<Shape> output;
    };
    Optional<!Shape::kQueryInRegisters, QueryTile> resident_query;
    Optional<(Shape::kChannelWaves > 1), ScoreParts> score_parts;
    float row_scales[Shape::kRows];
    typename Walk::Scan scan;
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    // Two copies, so that the mask's registers do not crowd the loop that has none.
    if (p.mask.data) {
      run_with<true>(p, shared);
    } else {
      run_with<false>(reread(p), shared);
    }
  }

 private:
  template <bool Masked>
  static HRX_DEVICE void run_with(const Params& p, Shared& shared) {
    const Work work = find_work<Shape::kRows>(p);
    if (work.rows <= 0) return;
    Flash wave(p, work, shared);
    wave.load_queries();
    wave.template attend_to_all<Masked>();
    shared.output.write(reread(p), work, wave.softmax_);
  }

  HRX_DEVICE Flash(const Params& p, const Work& work, Shared& shared)
      : p_(p),
        work_(work),
        shared_(shared),
        unscaled_(scores_stay_unscaled(p)),
        softmax_(unscaled_ ? p.scale : 1) {
    const int first_token = work.row(p, Shape::first_row()).token;
    const int last_token = work.row(p, Shape::first_row() + Shape::kWaveRows - 1).token;
    some_rows_see_ = work.sequence.window(p, first_token, last_token);
    all_rows_see_ = work.sequence.window(p, last_token, first_token);
    all_rows_see_.end = lesser(all_rows_see_.end, work.keys.end);
    if (Shape::first_row() >= work.rows) some_rows_see_ = {};
  }

  HRX_DEVICE Operand query_operand(const QueryTile& tile, int row_tile, int step) const {
    return tile.left_operand(Shape::first_row() + row_tile * kTileSize,
                             Shape::first_channel() + step * kTileSize);
  }

  HRX_DEVICE void load_queries() {
    if constexpr (Shape::kQueryInRegisters) {
      QueryStage<Shape>::load(p_, work_, shared_.passing_query.value, shared_.row_scales);
      publish_copies();
      HRX_UNROLL
      for (int tile = 0; tile < Shape::kRowTiles; ++tile) {
        HRX_UNROLL
        for (int step = 0; step < Shape::kChannelTiles; ++step) {
          queries_.value[tile][step] = query_operand(shared_.passing_query.value, tile, step);
        }
      }
      barrier();
    } else {
      QueryStage<Shape>::load(p_, work_, shared_.resident_query.value, shared_.row_scales);
    }
  }

  // The next tile is in flight while the current one is worked on.
  template <bool Masked>
  HRX_DEVICE void attend_to_all() {
    Walk walk(work_);
    KeyValueStage<Shape> stage(p_, work_);
    KeyTile current = {};
    int buffer = 0;
    do {
      const KeyTile next = walk.template next<Masked>(p_, work_, shared_.scan);
      if (next.live) stage.start(p_, next, shared_.stages[buffer ^ 1]);
      if (current.live) attend<Masked>(current, shared_.stages[buffer]);
      if (next.live) stage.finish(shared_.stages[buffer ^ 1]);
      publish_copies();
      current = next;
      buffer ^= 1;
    } while (current.live);
  }

  template <bool Masked>
  HRX_DEVICE void attend(const KeyTile& tile, const KeyValueTiles& tiles) {
    const int first_key = tile.first_key + Shape::first_key();
    // Waves that share channels meet at a barrier, so none of them may leave early.
    if (Shape::kChannelWaves == 1 && !some_rows_see_.meets(first_key, Shape::kWaveKeys)) return;

    Scores scores = {};
    multiply_keys(scores, tiles);
    if constexpr (Shape::kChannelWaves > 1) add_other_channels(scores);

    ScoreTile<Shape> score_tile{scores, first_key};
    if (!unscaled_) score_tile.scale_and_bias(reread(p_), work_, shared_.row_scales);
    const bool mask_hid = Masked && tile.needs_mask && wave_any(score_tile.apply_mask(reread(p_), work_));
    const bool window_hides = !all_rows_see_.covers(first_key, Shape::kWaveKeys);
    if (window_hides) score_tile.apply_window(reread(p_), work_);

    softmax_.weigh(scores);
    // Two ifs that the compiler cannot join: for an if-else it keeps a second copy of the accumulators.
    const bool hiding = kZeroProductsMoveSums && (mask_hid || window_hides);
    if (hiding) softmax_.template accumulate<true>(scores, tiles.v);
    if (!kZeroProductsMoveSums || !wave_uniform(pinned(hiding))) {
      softmax_.template accumulate<false>(scores, tiles.v);
    }
  }

  // scores += Q * K^T over this wave's channels.
  HRX_DEVICE void multiply_keys(Scores& scores, const KeyValueTiles& tiles) const {
    HRX_UNROLL
    for (int step = 0; step < Shape::kChannelTiles; ++step) {
      Operand queries[Shape::kRowTiles];
      HRX_UNROLL
      for (int tile = 0; tile < Shape::kRowTiles; ++tile) {
        if constexpr (Shape::kQueryInRegisters) {
          queries[tile] = queries_.value[tile][step];
        } else {
          queries[tile] = query_operand(shared_.resident_query.value, tile, step);
        }
      }
      HRX_UNROLL
      for (int key_tile = 0; key_tile < Shape::kKeyTiles; ++key_tile) {
        const Operand keys = tiles.k.right_operand(Shape::first_key() + key_tile * kTileSize,
                                                   Shape::first_channel() + step * kTileSize);
        HRX_UNROLL
        for (int tile = 0; tile < Shape::kRowTiles; ++tile) {
          multiply_add<Element>(scores[tile][key_tile], queries[tile], keys);
          settle(scores[tile][key_tile].value);
        }
      }
    }
  }

  // Every wave adds the parts in the same order, so all of them go on with the same scores.
  HRX_DEVICE void add_other_channels(Scores& scores) {
    constexpr int kCount = sizeof(Scores) / sizeof(float), kElements = Accumulator::kElements;
    const auto score = [&](int i) HRX_INLINE_LAMBDA -> float& {
      return scores[i / kElements / Shape::kKeyTiles][i / kElements % Shape::kKeyTiles].value[i % kElements];
    };
    ScoreParts& parts = shared_.score_parts.value;
    const int first_wave = wave_index() - Shape::channel_wave();
    HRX_UNROLL
    for (int i = 0; i < kCount; ++i) parts[wave_index()][i][lane_index()] = score(i);
    barrier();
    HRX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      score(i) = parts[first_wave][i][lane_index()];
      HRX_UNROLL
      for (int wave = 1; wave < Shape::kChannelWaves; ++wave)
        score(i) += parts[first_wave + wave][i][lane_index()];
    }
  }

  const Params& p_;
  const Work& work_;
  Shared& shared_;
  bool unscaled_;
  KeyRange some_rows_see_, all_rows_see_;
  Optional<Shape::kQueryInRegisters, Operand[Shape::kRowTiles][Shape::kChannelTiles]> queries_;
  OnlineSoftmax<Shape> softmax_;
};

}  // namespace hrx::attention
