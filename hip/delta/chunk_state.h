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

  template <bool Precise>
  HRX_DEVICE void advance(Staged& chunk, bool two_key_terms) {
    const ChunkFactors& factors = chunk.factors;
    TokenTiles residual = {}, output = {};
    if (two_key_terms) read_state<false>(chunk.key_remainders, chunk, residual, output);
    read_state<true>(chunk.keys, chunk, residual, output);
    PerRow state_peak;
    find_peaks(state_, state_peak);

    for_each_element(residual, [&](float& x, int, int token, int slot) HRX_INLINE_LAMBDA {
      x = fused(factors.value_gain[token], chunk.values[token][column(slot)],
                -factors.recall_gain[token] * x * unit_[slot]);
    });
    PerRow peak, inverse, write_unit;
    find_peaks(residual, peak);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const Unit unit = Unit::fitting<kPeakBits>(peak[slot]);
      inverse[slot] = unit.inverse;
      write_unit[slot] = unit.size * factors.inverse_unit;
    }
    scale_rows(residual, inverse);

    TokenTiles writes = {}, from_writes = {};
    multiply_triangle<Precise>(writes, residual, chunk, kInverse);
    multiply_triangle<Precise>(from_writes, writes, chunk, kScores);
    for_each_element(output, [&](float& x, int index, int token, int slot) HRX_INLINE_LAMBDA {
      const float written = element(from_writes, index) * write_unit[slot];
      x = factors.query_gain[token] * fused(x * factors.from_start[token], unit_[slot], written);
    });
    for_each_element(writes,
                     [&](float& x, int, int token, int) HRX_INLINE_LAMBDA { x *= factors.to_end[token]; });
    for_each_element(output, [&](float x, int, int token, int slot)
                                 HRX_INLINE_LAMBDA { chunk.values[token][column(slot)] = x; });

    change_unit(factors.from_start[kChunkTokens - 1], state_peak, writes, write_unit);
    write_state(chunk.keys, writes);
    if (two_key_terms) write_state(chunk.key_remainders, writes);
    if constexpr (Precise) {
      keep_remainders(writes);
      write_state(chunk.keys, writes);
    }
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
    const int lane = pinned(lane_index());
    const int first_key = accumulator_column(lane, 0), keys = states.extent[kStateKey] - first_key;
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const int value = work.first_column + column(slot);
      if (value >= states.extent[kStateValue]) continue;
      char* first = locate(states, work.sequence.state_slot, work.head, first_key, value);
      HRX_UNROLL
      for (int index = 0; index < kKeyTiles * Accumulator::kElements; ++index) {
        const int e = index % Accumulator::kElements;
        const int ahead = index / Accumulator::kElements * kTileSize + accumulator_column(0, e);
        if (row_slot(e) != slot || ahead >= keys) continue;
        visit(at<float>(first + ahead * states.stride_bytes[kStateKey]), element(state_, index), slot);
      }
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

  // K S and Q S, in the state's unit.
  template <bool WithQueries>
  HRX_DEVICE void read_state(const KeyTile& keys, const Staged& chunk, TokenTiles& by_keys,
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

  // Decays the state and brings it and the writes to one unit in which both are under 2^8. The next state,
  // which adds 32 writes along directions under 2, is then under 2^15.
  HRX_DEVICE void change_unit(float decay, const PerRow& state_peak, TokenTiles& writes,
                              const PerRow& write_unit) {
    PerRow write_peak, state_factor, write_factor;
    find_peaks(writes, write_peak);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const float decayed_unit = decay * unit_[slot];
      const Unit unit = Unit::fitting<kPeakBits>(
          max_number(state_peak[slot] * decayed_unit, write_peak[slot] * write_unit[slot]));
      // A factor can overflow only if what it scales is all zero.
      state_factor[slot] = lesser(decayed_unit * unit.inverse, kFloatMax);
      write_factor[slot] = lesser(write_unit[slot] * unit.inverse, kFloatMax);
      unit_[slot] = unit.size;
    }
    scale_rows(writes, write_factor);
    scale_rows(state_, state_factor);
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
