// Flash attention on the matrix units. Prefill and decode are two shapes of this one kernel.
#pragma once

#include "attention/flash_output.h"
#include "attention/flash_queries.h"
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
  using Tiles = KeyValueTiles<Shape>;

  template <bool Wanted, class T>
  struct Optional {
    T value;
  };
  template <class T>
  struct Optional<false, T> {};

  using ScoreParts = Chunk[Shape::kWaves][sizeof(Scores) / kChunkBytes][kWaveSize];

 public:
  using Params = AttentionParams;
  static constexpr int kThreads = Shape::kThreads;

  struct Shared {
    union {
      Tiles stages[Shape::kStages];
      Optional<Shape::kQueryInRegisters, QueryTile> passing_query;
      FlashOutput<Shape> output;
    };
    Optional<!Shape::kQueryInRegisters, QueryTile> resident_query;
    Optional<(Shape::kChannelWaves > 1), ScoreParts> score_parts;
    float row_scales[Shape::kRows];
    typename Walk::Scan scan;
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    // Two copies, so that the scan's registers do not crowd the loop that has none; where staging outweighs
    // the scan anyway, or where `pinned` can confine its registers, one is enough.
    constexpr bool kTwoCopies =
        !Shape::kOneLoop && !Shape::kQuantized && Shape::kStages > 1 && !Shape::kValuesInKeys;
    if constexpr (kTwoCopies && Shape::kRowWaves > 1) {
      if (!needs_scan(p)) return run_with<false>(p, shared);
    } else if constexpr (kTwoCopies) {
      // Two ifs keep the plain copy first in the code: behind the other, a short decode on the H100 spends
      // two thirds of its time waiting for instructions. In prefill they would cost registers.
      if (!needs_scan(p)) run_with<false>(p, shared);
      if (!wave_uniform(pinned(needs_scan(reread(p))))) return;
    }
    run_with<true>(Shape::kOneLoop ? p : reread(p), shared);
  }

 private:
  template <bool Scanned>
  static HRX_DEVICE void run_with(const Params& p, Shared& shared) {
    if (p.split_bits) allow_next_kernel();
    const Work work = find_work<Shape::kRows>(p);
    if (work.rows <= 0) return;
    Flash wave(p, work, shared);
    wave.load_queries();
    wave.template attend_to_all<Scanned>();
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
    all_rows_see_ = work.seen_by_all(p, first_token, last_token);
    all_rows_see_.end = wave_uniform(all_rows_see_.end);
    if (Shape::kTakesLists && work.slots.list) some_rows_see_ = work.slots.range;
    if (Shape::first_row() >= work.rows) some_rows_see_ = {};
  }

  HRX_DEVICE Operand query_operand(const QueryTile& tile, int row_tile, int step) const {
    return tile.left_operand(Shape::first_row() + row_tile * kTileSize,
                             Shape::first_depth() + step * kTileSize);
  }

  HRX_DEVICE void load_queries() {
    if constexpr (Shape::kQueryInRegisters) {
      QueryStage<Shape>::load(p_, work_, shared_.passing_query.value, shared_.row_scales);
      publish_copies();
      HRX_UNROLL
      for (int tile = 0; tile < Shape::kRowTiles; ++tile) {
        HRX_UNROLL
        for (int step = 0; step < Shape::kDepthTiles; ++step) {
          queries_.value[tile][step] = query_operand(shared_.passing_query.value, tile, step);
        }
      }
      barrier();
    } else {
      QueryStage<Shape>::load(p_, work_, shared_.resident_query.value, shared_.row_scales);
    }
  }

  // The next tile is in flight while the current one is worked on.
  template <bool Scanned>
  HRX_DEVICE void attend_to_all() {
    // With one buffer a tile can be in flight only in registers.
    constexpr bool kStartsEarly = Shape::kStages > 1 || kCopiesWaitInRegisters;
    Walk walk(work_);
    KeyValueStage<Shape> stage(p_, work_);
    // Both are false where each kind of key has a loop of its own.
    const bool adjacent = Shape::kOneLoop && pinned_uniform(!needs_scan(p_));
    const bool whole_rows = Shape::kOneLoop && pinned_uniform(stage.has_whole_rows(p_));
    KeyTile current = {};
    int buffer = 0;
    do {
      KeyTile next;
      if (adjacent) {
        next = walk.template next<false>(p_, work_, shared_.scan);
      } else {
        HRX_SIDE_PATH("scanned keys");
        next = walk.template next<Scanned>(p_, work_, shared_.scan);
      }
      const int next_buffer = (buffer ^ 1) % Shape::kStages;
      const auto start = [&]() HRX_INLINE_LAMBDA {
        Tiles& tiles = shared_.stages[next_buffer];
        if (whole_rows && next.live == Walk::kAllLive) {
          stage.start_whole(p_, next, tiles);
          schedule_boundary();  // or the compiler joins its last load with the other branch's
        } else if (next.live) {
          HRX_SIDE_PATH("scattered or ragged tile");
          const KeyPlace* places = Walk::places(work_, shared_.scan, next);
          if constexpr (Shape::kOneLoop) {
            stage.start_any(reread(p_), work_, next, adjacent, places, tiles);
          } else {
            stage.template start<Scanned>(p_, next, places, tiles);
          }
        }
      };
      if (kStartsEarly) start();
      if (current.live) attend<Scanned>(current, shared_.stages[buffer]);
      if (Shape::kStages == 1) barrier();
      if (!kStartsEarly) start();
      if (next.live) stage.finish(p_, shared_.stages[next_buffer]);
      publish_copies();
      current = next;
      buffer = next_buffer;
    } while (current.live);
  }

  template <bool Scanned>
  HRX_DEVICE void attend(const KeyTile& tile, const Tiles& tiles) {
    const int first_key = tile.first_slot + Shape::first_key();
    // Waves that share channels meet at a barrier, so none of them may leave early.
    if (Shape::kChannelWaves == 1 && !some_rows_see_.meets(first_key, Shape::kWaveKeys)) return;

    Scores scores = {};
    multiply_keys(scores, tiles);
    if constexpr (Shape::kChannelWaves > 1) add_other_channels(scores);

    constexpr bool kListed = Scanned && Shape::kTakesLists;
    ScoreTile<Shape, kListed> score_tile{scores, first_key};
    if (HRX_RARELY(!unscaled_)) score_tile.scale_and_bias(reread(p_), work_, shared_.row_scales);
    const bool mask_hid = Scanned && tile.needs_mask && wave_any(score_tile.apply_mask(reread(p_), work_));
    const bool listed = kListed && work_.slots.list;
    if (listed && tile.live != Walk::kAllLive) score_tile.hide_dead_slots(tile.live >> Shape::first_key());
    const bool window_hides = !listed && !all_rows_see_.covers(first_key, Shape::kWaveKeys);
    if (window_hides) score_tile.apply_window(reread(p_), work_);

    softmax_.weigh(scores);
    softmax_.accumulate(scores, tiles.values(), mask_hid || window_hides);
  }

  // scores += Q * K^T over this wave's channels.
  HRX_DEVICE void multiply_keys(Scores& scores, const Tiles& tiles) const {
    auto all_keys = read_ahead<Shape::kDepthTiles, Shape::kKeyTiles, Shape::kOperandsAhead>(
        [&](int step, int key_tile) HRX_INLINE_LAMBDA {
          return tiles.k.right_operand(Shape::first_key() + key_tile * kTileSize,
                                       Shape::first_depth() + step * kTileSize);
        });
    HRX_UNROLL
    for (int step = 0; step < Shape::kDepthTiles; ++step) {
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
        const Operand keys = all_keys.take(step, key_tile);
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
    for (int first = 0; first < kCount; first += 4) {
      Chunk part;
      HRX_UNROLL
      for (int i = 0; i < 4; ++i) part.word[i] = bit_cast<u32>(score(first + i));
      store_whole(parts[wave_index()][first / 4][lane_index()], part);
    }
    barrier();
    HRX_UNROLL
    for (int first = 0; first < kCount; first += 4) {
      HRX_UNROLL
      for (int wave = 0; wave < Shape::kChannelWaves; ++wave) {
        const Chunk part = load_whole(parts[first_wave + wave][first / 4][lane_index()]);
        HRX_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float term = bit_cast<float>(part.word[i]);
          score(first + i) = wave == 0 ? term : score(first + i) + term;
        }
      }
    }
  }

  const Params& p_;
  const Work& work_;
  Shared& shared_;
  bool unscaled_;
  KeyRange some_rows_see_, all_rows_see_;
  Optional<Shape::kQueryInRegisters, Operand[Shape::kRowTiles][Shape::kDepthTiles]> queries_;
  OnlineSoftmax<Shape> softmax_;
};

}  // namespace hrx::attention
