// Carries some columns of the state through a sequence's chunks, or of its gradient back; see delta_chunk.h.
// A wave holds 16 of them, transposed as in delta/column_tiles.h.
#pragma once

#include "delta/column_tiles.h"
#include "gradients/delta_chunk.h"

namespace hrx::delta::backward {

template <class Config, int Direction>
class Sweeper {
  static constexpr int kThreads = Config::threads, kColumns = Config::columns, kStages = Config::stages;
  static constexpr bool kGoesBack = Direction == kBackwards;
  static constexpr int kFactorChunks = sizeof(ScanFactors) / kChunkBytes;
  // What is narrowed is at most three times its bound.
  static constexpr int kBoundBits = 12;
  static_assert(kColumns == kThreads / kWaveSize * kTileSize && (kStages > 1 || kCopiesWaitInRegisters));
  using Tokens = attention::FloatTile<1, kTokenTiles>;
  using Triangles = Either<kGoesBack, ColumnTile<Float16, kChunkTokens, 2 * kChunkTokens>,
                           RowTile<Float16, kChunkTokens, 2 * kChunkTokens>>;

 public:
  struct Stage {
    DualTile<Float16, kChunkTokens, kWidth, kWidth> keys;
    ColumnTile<Float16, kChunkTokens, kWidth> queries;
    Triangles triangles;
    RowTile<void, kChunkTokens, 2 * kColumns> values;  // float32, so never an operand
    ScanFactors factors;
  };
  struct Shared {
    Stage stages[kStages];
    float peaks[kThreads / kWaveSize];
  };

  HRX_DEVICE Sweeper(const Sequence& sequence, int head, int first_column)
      : sequence_(sequence), head_(head), first_column_(first_column) {}

  HRX_DEVICE void run(const Params& p, Shared& shared) {
    load_state(kGoesBack ? p.grad_final_state : p.forward.initial_state, shared);
    const int chunks = ceil_div(sequence_.length, kChunkTokens), key_head = key_head_of(p.forward, head_);
    const int first_slot = ChunkSlots::first_of(p.forward.sequences, sequence_);
    const auto slot_of = [&](int step) HRX_INLINE_LAMBDA {
      return first_slot + (kGoesBack ? chunks - 1 - step : step);
    };
    Arriving arriving;
    // A chunk is in flight while the one before is worked on.
    HRX_NO_UNROLL
    for (int step = 0; step <= chunks; ++step) {
      Stage& filling = shared.stages[step & (kStages - 1)];
      if (step < chunks) {
        arriving.start(record_of(p, slot_of(step), head_), directions_of(p, slot_of(step), key_head),
                       first_column_, filling);
      }
      if (step > 0)
        advance(shared.stages[~step & (kStages - 1)],
                record_of(p, slot_of(step - 1), head_).sweeps[Direction]);
      if (kStages == 1) barrier();
      if (step < chunks) arriving.finish(filling);
      publish_copies();
    }
    if constexpr (kGoesBack) {
      each_stored(reread(p).grad_initial_state,
                  [&](float& held, float& stored) HRX_INLINE_LAMBDA { stored = held * unit_; });
    }
  }

 private:
  struct Arriving {
    TileCopy<decltype(Stage::keys), kThreads> keys;
    TileCopy<decltype(Stage::queries), kThreads> queries;
    TileCopy<Triangles, kThreads> triangles;
    TileCopy<decltype(Stage::values), kThreads> values;
    LateCopy<Chunk> factors;

    static HRX_DEVICE Chunk& own_chunk(ScanFactors& all) {
      return reinterpret_cast<Chunk*>(&all)[thread_index()];
    }

    HRX_DEVICE void start(Record& record, const Directions& directions, int first_column, Stage& stage) {
      Sweep& sweep = record.sweeps[Direction];
      start_packed(keys, stage.keys, directions.rows[kKeys]);
      if (kGoesBack) start_packed(queries, stage.queries, directions.rows[kQueries]);
      start_packed(triangles, stage.triangles, record.triangles);
      start_packed(values, stage.values, &sweep.values[0][first_column], sizeof(sweep.values[0]));
      if (thread_index() < kFactorChunks) factors.start(own_chunk(stage.factors), own_chunk(sweep.factors));
    }
    HRX_DEVICE void finish(Stage& stage) const {
      keys.finish(stage.keys);
      if (kGoesBack) queries.finish(stage.queries);
      triangles.finish(stage.triangles);
      values.finish(stage.values);
      if (thread_index() < kFactorChunks) factors.finish(own_chunk(stage.factors));
    }
  };

  template <class Body>
  HRX_DEVICE void each_stored(const Tensor<4>& states, const Body& body) {
    if (!states.data) return;
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const int value = first_column_ + value_column<kColumns>(slot),
                first_key = accumulator_column(pinned(lane_index()), 0);
      char* first = locate(states, sequence_.index, head_, first_key, value);
      const int keys = value < states.extent[kStateValue] ? states.extent[kStateKey] - first_key : 0;
      state_.each_in_row(slot, 0, [&](float& held, int key) HRX_INLINE_LAMBDA {
        if (key < keys) body(held, at<float>(first + key * states.stride_bytes[kStateKey]));
      });
    }
  }

  // Every workgroup of the head must find the same bound, so each looks at the whole state.
  HRX_DEVICE void load_state(const Tensor<4>& states, Shared& shared) {
    float peak = 0;
    static_assert(kThreads >= kWidth);
    if (states.data && thread_index() < states.extent[kStateValue]) {
      HRX_UNROLL_BY(16)
      for (int key = 0; key < states.extent[kStateKey]; ++key)
        peak = raised_to_cover(peak, at<float>(locate(states, sequence_.index, head_, key, thread_index())));
    }
    peak = lanes_max<kWaveSize>(peak);
    if (lane_index() == 0) shared.peaks[wave_index()] = peak;
    barrier();
    HRX_UNROLL
    for (const float other : shared.peaks) peak = max_number(peak, other);
    static_assert(12 * 12 >= kWidth);
    const Unit unit = move_bound(12 * peak);
    each_stored(states, [](float& held, float& stored) HRX_INLINE_LAMBDA { held = stored; });
    state_.map([&](float x, int) HRX_INLINE_LAMBDA { return x * unit.inverse; });
  }

  HRX_DEVICE Unit move_bound(float bound) {
    bound_ = lesser(bound, kFloatMax);
    const Unit unit = Unit::fitting<kBoundBits>(bound_);
    unit_ = unit.size;
    return unit;
  }

  HRX_DEVICE void store_state(Sweep& sweep) {
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      Run runs[kWidthTiles / kRowSlots];
      int count = 0;
      state_.each_in_row(slot, 0, [&](float x, int) HRX_INLINE_LAMBDA {
        runs[count / kChunkSize].value[count % kChunkSize] = x;
        ++count;
      });
      Chunk* row =
          &sweep.state[first_column_ + value_column<kColumns>(slot)][run_column(lane_index()) / kChunkSize];
      HRX_UNROLL
      for (int run = 0; run < kWidthTiles / kRowSlots; ++run) {
        Chunk chunk = to_float16(runs[run]);
        gather_run(chunk.word);
        store_whole(row[run * kRowSlots * kTileSize / kChunkSize], chunk);
      }
    }
    if (first_column_ + thread_index() == 0) sweep.unit = unit_;
  }

  // sums += left * right, where `right(step, tile)` gives the operands.
  template <int Steps, int Tiles, class Right>
  static HRX_DEVICE void multiply(attention::FloatTile<1, Tiles>& sums,
                                  const attention::FloatTile<1, Steps>& left, const Right& right) {
    auto operands = read_ahead<Steps, Tiles, Config::operands_ahead>(right);
    const auto narrow_left = [&](int, int step)
                                 HRX_INLINE_LAMBDA { return to_left_operand<Float16>(left[0][step]); };
    attention::add_product<Steps>(sums, narrow_left, operands);
  }

  // With Z or P, transposed on the way back.
  static HRX_DEVICE Tokens through_triangle(const Tokens& left, const Triangles& triangles,
                                            int first_column) {
    Tokens sums = {};
    multiply(sums, left, [&](int step, int tile) HRX_INLINE_LAMBDA {
      return triangles.right_operand((kGoesBack ? step : tile) * kTileSize,
                                     first_column + (kGoesBack ? tile : step) * kTileSize);
    });
    return sums;
  }

  static HRX_DEVICE Tokens weighted(Tokens tokens, const float (&weights)[kChunkTokens], float factor) {
    for_each_element(
        tokens[0], [&](float& x, int, int token, int) HRX_INLINE_LAMBDA { x = x * weights[token] * factor; });
    return tokens;
  }

  HRX_DEVICE void write_along(const ColumnTile<Float16, kChunkTokens, kWidth>& directions,
                              const Tokens& writes) {
    multiply(state_, writes, [&](int step, int tile) HRX_INLINE_LAMBDA {
      return directions.right_operand(step * kTileSize, tile * kTileSize);
    });
  }

  HRX_DEVICE void advance(Stage& stage, Sweep& sweep) {
    const ScanFactors& factors = stage.factors;
    Tokens y = {}, inputs;
    multiply(y, state_, [&](int step, int tile) HRX_INLINE_LAMBDA {
      return stage.keys.right_operand(tile * kTileSize, step * kTileSize);
    });
    store_state(sweep);
    for_each_element(inputs[0], [&](float& x, int, int token, int slot) HRX_INLINE_LAMBDA {
      x = bit_cast<float>(
          stage.values.chunk(token, value_column<kColumns>(slot) / 4).word[value_column<kColumns>(slot) % 4]);
    });
    const Unit within =
        Unit::fitting<kBoundBits>(lesser(fused(factors.entry_decay, bound_, factors.inputs), kFloatMax));
    Tokens arriving = inputs;
    if constexpr (kGoesBack) {
      arriving.map([&](float x, int) HRX_INLINE_LAMBDA { return x * within.inverse; });
      arriving = through_triangle(arriving, stage.triangles, kChunkTokens);
    }
    for_each_element(y[0], [&](float& x, int index, int token, int) HRX_INLINE_LAMBDA {
      x = fused(x * factors.recall[token], unit_,
                element(arriving[0], index) * (kGoesBack ? within.size : 1));
    });
    Tokens overlap = through_triangle(weighted(y, factors.beta, within.inverse), stage.triangles, 0);

    const float decayed_unit = factors.decay * unit_;
    const Unit next = move_bound(fused(factors.decay, bound_, factors.lasting_inputs));
    state_.map([factor = decayed_unit * next.inverse](float x, int) HRX_INLINE_LAMBDA { return x * factor; });
    if constexpr (kGoesBack) write_along(stage.queries, weighted(inputs, factors.query, next.inverse));
    for_each_element(y[0], [&](float& x, int index, int token, int slot) HRX_INLINE_LAMBDA {
      x = fused(-element(overlap[0], index), within.size, x);
      sweep.values[token][first_column_ + value_column<kColumns>(slot)] = x;
    });
    write_along(stage.keys.columns(), weighted(y, factors.write, next.inverse));
  }

  const Sequence sequence_;
  const int head_, first_column_;
  attention::FloatTile<1, kWidthTiles> state_ = {};  // in `unit_`
  float bound_, unit_;                               // no column of the state is longer than the bound
};

template <class Config>
struct Scan {
  using Params = backward::Params;
  static constexpr int kThreads = Config::threads;

  union Shared {
    typename Sweeper<Config, kForwards>::Shared forwards;
    typename Sweeper<Config, kBackwards>::Shared backwards;
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const int blocks = ceil_div(p.forward.v.extent[kChannel], Config::columns),
              heads = p.forward.v.extent[kHead];
    const int item = group_index() / kDirections, head = item / blocks,
              first_column = item % blocks * Config::columns;
    const Sequence sequence = find_sequence(p.forward.sequences, head / heads);
    if (group_index() % kDirections == kForwards) {
      Sweeper<Config, kForwards>(sequence, head % heads, first_column).run(p, shared.forwards);
    } else {
      Sweeper<Config, kBackwards>(sequence, head % heads, first_column).run(p, shared.backwards);
    }
  }
};

}  // namespace hrx::delta::backward
