// Sixteen value columns of a state, in one wave's accumulators, and their step through a chunk; see chunk.h.
//
// Everything is held transposed, a value column to a row. Each product's result is then the left operand of
// the next, and a column's power-of-two unit is a row's.
#pragma once

#include "delta/chunk_staging.h"

namespace hrx::delta {

template <int KeyDim, int Columns>
class ChunkState {
  static constexpr int kKeyTiles = KeyDim / kTileSize;
  static constexpr int kPeakBits = 7;
  static constexpr float kSteepFall = 0x1p-15f;
  static_assert(KeyDim % Columns == 0);
  using Staged = StagedChunk<KeyDim, Columns>;
  using KeyTile = typename Staged::KeyTile;
  using TokenTiles = Accumulator[kTokenTiles];
  using PerRow = float[kRowSlots];

 public:
  HRX_DEVICE void load(const Tensor<4>& states, const ScanWork& work) {
    if (states.data) {
      for_each_stored(states, work, [](float& memory, float& held, int) HRX_INLINE_LAMBDA { held = memory; });
    }
    PerRow peak, inverse;
    find_peaks(state_, peak);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const Unit unit = Unit::fitting<kPeakBits>(peak[slot]);
      unit_[slot] = unit.size;
      inverse[slot] = unit.inverse;
    }
    scale_rows(state_, inverse);
  }

  HRX_DEVICE void store(const Tensor<4>& states, const ScanWork& work) {
    for_each_stored(states, work, [&](float& memory, float& held, int slot) HRX_INLINE_LAMBDA {
      memory = held * unit_[slot];
    });
  }

  // Replaces the chunk's values by its outputs.
  HRX_DEVICE void advance(Staged& chunk, bool two_key_terms) {
    // Kept from becoming an if-else chain, in which gfx11 holds two copies of the state.
    const auto holds = [](bool condition) HRX_INLINE_LAMBDA { return wave_uniform(pinned(condition)); };
    const bool precise = chunk.factors.precise;
    bool done = false;
    if (holds(precise)) done = advance_at_once<true>(chunk, two_key_terms);
    if (holds(!precise)) done = advance_at_once<false>(chunk, two_key_terms);
    if (holds(!done)) advance_by_tokens(chunk, two_key_terms);
  }

 private:
  // Among the workgroup's columns.
  static HRX_DEVICE int column(int slot) {
    return wave_index() * kTileSize + accumulator_row(lane_index(), slot);
  }

  template <int Tiles>
  static HRX_DEVICE float& element(Accumulator (&tiles)[Tiles], int index) {
    return tiles[index / Accumulator::kElements].value[index % Accumulator::kElements];
  }

  // Calls `visit(element, its index in this lane, its position along the row, its row slot)`.
  template <int Tiles, class Visit>
  static HRX_DEVICE void for_each_element(Accumulator (&tiles)[Tiles], const Visit& visit) {
    HRX_UNROLL
    for (int index = 0; index < Tiles * Accumulator::kElements; ++index) {
      const int tile = index / Accumulator::kElements, e = index % Accumulator::kElements;
      visit(element(tiles, index), index, tile * kTileSize + accumulator_column(lane_index(), e),
            row_slot(e));
    }
  }

  template <class Visit>
  HRX_DEVICE void for_each_stored(const Tensor<4>& states, const ScanWork& work, const Visit& visit) {
    const int first_key = accumulator_column(pinned(lane_index()), 0);
    const int first_value = work.first_column + column(0);
    char* first = locate(states, work.sequence.state_slot, work.head, first_key, first_value);
    const auto walk = [&](i64 key_stride_bytes, i64 value_stride_bytes, int keys,
                          int values) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int index = 0; index < kKeyTiles * Accumulator::kElements; ++index) {
        const int e = index % Accumulator::kElements;
        const int key = index / Accumulator::kElements * kTileSize + accumulator_column(0, e);
        const int value = accumulator_row(0, row_slot(e));
        if (key >= keys || value >= values) continue;
        visit(at<float>(first + key * key_stride_bytes + value * value_stride_bytes), element(state_, index),
              row_slot(e));
      }
    };
    // For the usual, square and packed state, every offset is a constant.
    const i64* stride_bytes = states.stride_bytes;
    if (states.extent[kStateKey] == KeyDim && states.extent[kStateValue] == KeyDim &&
        stride_bytes[kStateKey] == KeyDim * sizeof(float) && stride_bytes[kStateValue] == sizeof(float)) {
      walk(KeyDim * sizeof(float), sizeof(float), KeyDim, KeyDim);
    } else {
      walk(stride_bytes[kStateKey], stride_bytes[kStateValue], states.extent[kStateKey] - first_key,
           states.extent[kStateValue] - first_value);
    }
  }

  template <int Tiles>
  static HRX_DEVICE void find_peaks(Accumulator (&tiles)[Tiles], PerRow& peak) {
    HRX_UNROLL
    for (float& x : peak) x = 0;
    for_each_element(tiles, [&](float x, int, int, int slot)
                                HRX_INLINE_LAMBDA { peak[slot] = raised_to_cover(peak[slot], x); });
    HRX_UNROLL
    for (float& x : peak) x = row_max(x);
  }

  template <int Tiles>
  static HRX_DEVICE void scale_rows(Accumulator (&tiles)[Tiles], const PerRow& factor) {
    for_each_element(tiles, [&](float& x, int, int, int slot) HRX_INLINE_LAMBDA { x *= factor[slot]; });
  }

  static HRX_DEVICE void keep_remainders(TokenTiles& tiles) {
    for_each_element(tiles, [](float& x, int, int, int) HRX_INLINE_LAMBDA { x = float16_remainder(x); });
  }

  // K S and Q S, in the state's unit, and each column's largest magnitude, in none.
  HRX_DEVICE void read_state(const Staged& chunk, bool two_key_terms, TokenTiles& by_keys,
                             TokenTiles& by_queries, PerRow& peak) {
    HRX_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) by_keys[tile] = by_queries[tile] = {};
    if (two_key_terms) multiply_state<false>(chunk.key_remainders, chunk, by_keys, by_queries);
    multiply_state<true>(chunk.keys, chunk, by_keys, by_queries);
    find_peaks(state_, peak);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) peak[slot] *= unit_[slot];
  }

  template <bool WithQueries>
  HRX_DEVICE void multiply_state(const KeyTile& keys, const Staged& chunk, TokenTiles& by_keys,
                                 TokenTiles& by_queries) const {
    HRX_UNROLL
    for (int step = 0; step < kKeyTiles; ++step) {
      const Operand state = to_left_operand<Float16>(state_[step]);
      HRX_UNROLL
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const int token = tile * kTileSize, key = step * kTileSize;
        multiply_add<Float16>(by_keys[tile], state, keys.by_row.right_operand(token, key));
        if constexpr (WithQueries) {
          multiply_add<Float16>(by_queries[tile], state, chunk.queries.right_operand(token, key));
        }
      }
      schedule_boundary();
    }
  }

  static HRX_DEVICE void add_triangle(TokenTiles& sums, const TokenTiles& input, const Triangles::Tile& tile,
                                      Triangle which) {
    HRX_UNROLL
    for (int j = 0; j < kTokenTiles; ++j) {
      const Operand left = to_left_operand<Float16>(input[j]);
      HRX_UNROLL
      for (int i = j; i < kTokenTiles; ++i) {
        multiply_add<Float16>(
            sums[i], left, tile.right_operand(i * kTileSize, Triangles::tile_column(which, j * kTileSize)));
      }
    }
    schedule_boundary();
  }

  template <bool Precise>
  static HRX_DEVICE void multiply_triangle(TokenTiles& sums, const TokenTiles& input, const Staged& chunk,
                                           Triangle which) {
    if constexpr (Precise) {
      TokenTiles remainders = {input[0], input[1]};
      keep_remainders(remainders);
      add_triangle(sums, remainders, chunk.high, which);
      add_triangle(sums, input, chunk.low, which);
    }
    add_triangle(sums, input, chunk.high, which);
  }

  // Turns K S into R, and finds the unit to narrow it in. Returns whether some column falls too steeply for
  // that.
  HRX_DEVICE bool find_residual(const Staged& chunk, const PerRow& state_peak, TokenTiles& residual,
                                Unit (&unit)[kRowSlots]) const {
    const ChunkFactors& factors = chunk.factors;
    PerRow peak = {}, lasting_peak = {};
    for_each_element(residual, [&](float& x, int, int token, int slot) HRX_INLINE_LAMBDA {
      x = fused(factors.value_gain[token], chunk.values[token][column(slot)],
                -factors.recall_gain[token] * x * unit_[slot]);
      peak[slot] = raised_to_cover(peak[slot], x);
      lasting_peak[slot] = raised_to_cover(lasting_peak[slot], x * factors.to_end[token]);
    });
    bool steep = false;
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      peak[slot] = row_max(peak[slot]);
      unit[slot] = Unit::fitting<kPeakBits>(peak[slot]);
      const float lasting = max_number(row_max(lasting_peak[slot]), state_peak[slot] * factors.decay());
      steep |= lasting < peak[slot] * kSteepFall;
    }
    return wave_any(steep);
  }

  // Returns false for a steep chunk. It then runs on with no decay and no writes, and its outputs land in the
  // padding: leaving early would put a branch in the middle of the hot path.
  template <bool Precise>
  HRX_DEVICE bool advance_at_once(Staged& chunk, bool two_key_terms) {
    const ChunkFactors& factors = chunk.factors;
    TokenTiles residual, output;
    PerRow state_peak, inverse, write_unit, write_bound, read_unit, write_factor;
    Unit residual_unit[kRowSlots];
    int destination[kRowSlots];
    read_state(chunk, two_key_terms, residual, output, state_peak);
    const bool steep = find_residual(chunk, state_peak, residual, residual_unit);
    const float inverse_unit = factors.inverse_unit * (steep ? 0 : 1);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      inverse[slot] = residual_unit[slot].inverse;
      write_unit[slot] = residual_unit[slot].size * inverse_unit;
      // Makes the state's next unit at least 2^7 of the writes', so that they are under 2^8 in it.
      write_bound[slot] = lesser(write_unit[slot] * 0x1p14f, kFloatMax);
      read_unit[slot] = unit_[slot];
      const int own = column(slot);
      destination[slot] = steep ? Columns : own;
    }
    scale_rows(residual, inverse);
    TokenTiles writes = {}, from_writes = {}, lasting_writes;
    multiply_triangle<Precise>(writes, residual, chunk, kInverse);

    decay_state(max_number(factors.decay(), steep ? 1 : 0), state_peak, write_bound, write_factor);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) write_factor[slot] *= write_unit[slot];
    for_each_element(lasting_writes, [&](float& x, int index, int token, int slot) HRX_INLINE_LAMBDA {
      x = element(writes, index) * write_factor[slot] * factors.to_end[token];
    });
    multiply_triangle<Precise>(from_writes, writes, chunk, kScores);
    for_each_element(output, [&](float& x, int index, int token, int slot) HRX_INLINE_LAMBDA {
      const float written = element(from_writes, index) * write_unit[slot];
      x = factors.query_gain[token] * fused(x * factors.from_start[token], read_unit[slot], written);
    });
    write_state(chunk.keys, lasting_writes);
    for_each_element(output, [&](float x, int, int token, int slot)
                                 HRX_INLINE_LAMBDA { chunk.values[token][destination[slot]] = x; });
    if (two_key_terms) write_state(chunk.key_remainders, lasting_writes);
    if constexpr (Precise) {
      keep_remainders(lasting_writes);
      write_state(chunk.keys, lasting_writes);
    }
    return !steep;
  }

  // Gives each row's element for one token to all of the row's lanes.
  static HRX_DEVICE void pick(TokenTiles& tiles, int wanted, PerRow& picked) {
    for_each_element(tiles, [&](float x, int, int token, int slot)
                                HRX_INLINE_LAMBDA { picked[slot] = token == wanted ? x : picked[slot]; });
    HRX_UNROLL
    for (float& x : picked) x = row_sum(x);
  }

  // The plain recurrence, with a new unit for each token. It has no branch that lanes take apart, which would
  // cost gfx11 a second copy of the state.
  HRX_DEVICE void advance_by_tokens(Staged& chunk, bool two_key_terms) {
    const ChunkFactors& factors = chunk.factors;
    TokenTiles by_keys, by_queries;
    PerRow state_peak;
    read_state(chunk, two_key_terms, by_keys, by_queries, state_peak);
    HRX_NO_UNROLL
    for (int now = 0; now < kChunkTokens; ++now) {
      PerRow write = {}, write_peak, inverse, output = {};
      pick(by_keys, now, write);
      HRX_UNROLL
      for (int slot = 0; slot < kRowSlots; ++slot) {
        write[slot] = fused(factors.value_gain[now], chunk.values[now][column(slot)],
                            -factors.feedback[now] * factors.gate[now] * write[slot] * unit_[slot]);
        write_peak[slot] = magnitude(write[slot]);
      }
      decay_state(factors.gate[now], state_peak, write_peak, inverse);
      TokenTiles writes;
      for_each_element(writes, [&](float& x, int, int token, int slot)
                                   HRX_INLINE_LAMBDA { x = token == now ? write[slot] * inverse[slot] : 0; });
      write_state(chunk.keys, writes);
      if (two_key_terms) write_state(chunk.key_remainders, writes);

      read_state(chunk, two_key_terms, by_keys, by_queries, state_peak);
      pick(by_queries, now, output);
      HRX_UNROLL
      for (int slot = 0; slot < kRowSlots; ++slot)
        chunk.values[now][column(slot)] = factors.query_gain[now] * output[slot] * unit_[slot];
    }
  }

  // Also moves to a unit in which the state and `write_peak` are under 2^8. Adding 32 writes of that size,
  // along directions under 2, leaves the state under 2^15.
  HRX_DEVICE void decay_state(float decay, const PerRow& state_peak, const PerRow& write_peak,
                              PerRow& inverse_unit) {
    PerRow factor;
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const Unit unit = Unit::fitting<kPeakBits>(max_number(state_peak[slot] * decay, write_peak[slot]));
      // The factor can overflow only for a column of zeros.
      factor[slot] = lesser(decay * unit_[slot] * unit.inverse, kFloatMax);
      unit_[slot] = unit.size;
      inverse_unit[slot] = unit.inverse;
    }
    scale_rows(state_, factor);
  }

  HRX_DEVICE void write_state(const KeyTile& keys, const TokenTiles& writes) {
    HRX_UNROLL
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const Operand left = to_left_operand<Float16>(writes[tile]);
      HRX_UNROLL
      for (int step = 0; step < kKeyTiles; ++step) {
        multiply_add<Float16>(state_[step], left,
                              keys.by_column.right_operand(tile * kTileSize, step * kTileSize));
        if (step % 4 == 3) schedule_boundary();
      }
    }
  }

  Accumulator state_[kKeyTiles] = {};
  PerRow unit_;
};

}  // namespace hrx::delta
