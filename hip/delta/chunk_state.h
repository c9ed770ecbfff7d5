// Sixteen value columns of a state, in one wave's accumulators, and their step through a chunk; see chunk.h.
#pragma once

#include "delta/chunk_by_tokens.h"
#include "delta/chunk_keys.h"

namespace hrx::delta {

template <class Config>
class ChunkState {
  static constexpr int kKeyDim = Config::head_dim, kKeyTiles = kKeyDim / kTileSize;
  static constexpr bool kPerChannel = Config::per_channel;
  static constexpr int kPeakBits = 7;
  static constexpr float kSteepFall = kPerChannel ? 0x1p-12f : 0x1p-15f;
  static_assert(kKeyDim % Config::columns == 0);
  using Staged = StagedChunk<kKeyDim, Config::columns, kPerChannel>;

 public:
  HRX_DEVICE void load(const Tensor<4>& states, const ScanWork& work) {
    if (states.data) {
      for_each_stored(states, work, [](float& memory, float& held, int) HRX_INLINE_LAMBDA { held = memory; });
    }
    choose_units();
    settle(zeros_.value);
  }

  HRX_DEVICE void store(const Tensor<4>& states, const ScanWork& work) {
    for_each_stored(states, work, [&](float& memory, float& held, int slot) HRX_INLINE_LAMBDA {
      memory = held * unit_[slot];
    });
  }

  // Replaces the chunk's values by its outputs. With one buffer, it ends a tick between its halves.
  HRX_DEVICE void advance(const DeltaParams& p, const ScanWork& work, int chunk, Staged& staged) {
    const bool float32_keys = Config::float32_keys && keys_have_two_terms(p);
    // Pinned, so that gfx11 does not hold a copy of the state for each side.
    const bool steep = wave_uniform(pinned(advance_unless_steep(staged, float32_keys)));
    if (HRX_RARELY(steep)) {
      HRX_SIDE_PATH("steep");
      scale_rows(state_, unit_);
      advance_by_tokens(p, work, chunk, state_, staged.values);
      choose_units();
    }
  }

 private:
  // For a state that is in none.
  HRX_DEVICE void choose_units() {
    PerRow peak, inverse;
    find_row_peaks(state_, peak);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const Unit unit = Unit::fitting<kPeakBits>(peak[slot]);
      unit_[slot] = unit.size;
      inverse[slot] = unit.inverse;
    }
    scale_rows(state_, inverse);
  }

  template <class Visit>
  HRX_DEVICE void for_each_stored(const Tensor<4>& states, const ScanWork& work, const Visit& visit) {
    const int first_key = accumulator_column(pinned(lane_index()), 0);
    const int first_value = work.first_column + value_column<Config::columns>(0);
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
    if (HRX_RARELY(states.extent[kStateKey] != kKeyDim || states.extent[kStateValue] != kKeyDim ||
                   stride_bytes[kStateKey] != kKeyDim * sizeof(float) ||
                   stride_bytes[kStateValue] != sizeof(float))) {
      walk(stride_bytes[kStateKey], stride_bytes[kStateValue], states.extent[kStateKey] - first_key,
           states.extent[kStateValue] - first_value);
    } else {
      walk(kKeyDim * sizeof(float), sizeof(float), kKeyDim, kKeyDim);
    }
  }

  static HRX_DEVICE void keep_remainders(TokenTiles& tiles) {
    for_each_element(tiles, [](float& x, int, int, int) HRX_INLINE_LAMBDA { x = float16_remainder(x); });
  }

  // K S and Q S, in the state's unit, and each column's largest magnitude, in none.
  HRX_DEVICE void read_state(const Staged& chunk, bool float32_keys, TokenTiles& by_keys,
                             TokenTiles& by_queries, PerRow& peak) {
    GroupProducts::multiply_twice(by_keys, by_queries, zeros_, state_, chunk.keys.by_row, chunk.queries,
                                  peak);
    if (float32_keys) {
      HRX_SIDE_PATH("second terms of keys");
      settle_all(state_);  // narrowed again, which is better than held
      WaveProducts::multiply(by_keys, state_, chunk.key_remainders.by_row);
    }
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) peak[slot] *= unit_[slot];
  }

  // Leaves one batch running.
  template <bool Adds>
  HRX_DEVICE void multiply_triangle(TokenTiles& sums, const TokenTiles& input, const Triangles::Tile& tile,
                                    Triangle which) {
    GroupProducts::multiply_lower<Adds>(sums, zeros_, input, tile, [&](int j) HRX_INLINE_LAMBDA {
      return Triangles::tile_column(which, j * kTileSize);
    });
  }

  // What the second float16 terms of both factors add to a product.
  template <bool Adds>
  HRX_DEVICE void multiply_second_terms(TokenTiles& sums, const TokenTiles& input, const Staged& chunk,
                                        Triangle which) {
    TokenTiles remainders = {input[0], input[1]};
    keep_remainders(remainders);
    multiply_triangle<Adds>(sums, remainders, chunk.high, which);
    multiply_triangle<true>(sums, input, chunk.low, which);
    GroupProducts::finish<0>(sums);
  }

  // a beta v
  static HRX_DEVICE void load_gained_values(Staged& chunk, TokenTiles& values) {
    for_each_element(values, [&](float& x, int, int token, int slot) HRX_INLINE_LAMBDA {
      x = chunk.factors.value_gain[token] *
          load_whole(chunk.values.at(token, value_column<Config::columns>(slot)));
    });
  }

  // Whether, in some column, all that outlasts the chunk is too small for the unit of R.
  HRX_DEVICE bool falls_steeply(const Staged& chunk, TokenTiles& residual, const PerRow& residual_peak,
                                const PerRow& state_peak) {
    const ChunkFactors& factors = chunk.factors;
    PerRow lasting = {};
    const auto add_writes_from = [&](int first_index) HRX_INLINE_LAMBDA {
      for_each_element(residual, [&](float x, int index, int token, int slot) HRX_INLINE_LAMBDA {
        if (index >= first_index) lasting[slot] = raised_to_cover(lasting[slot], x * factors.to_end[token]);
      });
    };
    const auto falls_short = [&](float state_decay) HRX_INLINE_LAMBDA {
      bool steep = false;
      HRX_UNROLL
      for (int slot = 0; slot < kRowSlots; ++slot) {
        const float peak =
            kPerChannel ? max_number(residual_peak[slot], state_peak[slot]) : residual_peak[slot];
        steep |= max_number(row_max(lasting[slot]), state_peak[slot] * state_decay) < peak * kSteepFall;
      }
      return wave_any(steep);
    };
    const float state_decay = kPerChannel ? 0 : factors.decay();
    // The last few writes nearly always settle it. Among Hopper's products, a branch would cost more.
    if constexpr (Config::stages == 1) {
      add_writes_from(kTokenTiles * Accumulator::kElements - 2 * kRowSlots);
      if (!HRX_RARELY(falls_short(state_decay))) return false;
      HRX_SIDE_PATH("steep");
    }
    add_writes_from(0);
    if constexpr (kPerChannel) {
      for_each_element_by_tile(state_, [&](float x, int, int key, int slot) HRX_INLINE_LAMBDA {
        lasting[slot] = raised_to_cover(lasting[slot], x * chunk.channel_decay[key] * unit_[slot]);
      });
    }
    return falls_short(state_decay);
  }

  // Returns whether the chunk is steep in this wave's columns. It then runs on with no decay, writes or
  // outputs, because the other waves may need it for their products.
  HRX_DEVICE bool advance_unless_steep(Staged& chunk, bool float32_keys) {
    const ChunkFactors& factors = chunk.factors;
    TokenTiles by_keys, residual, output;
    PerRow state_peak, residual_peak, inverse, write_unit, write_bound, write_factor;
    Unit residual_unit[kRowSlots];
    if constexpr (Config::stages == 2) load_gained_values(chunk, residual);
    read_state(chunk, float32_keys, by_keys, output, state_peak);
    if constexpr (Config::stages == 1) {
      barrier_across_roles();
      load_gained_values(chunk, residual);
    }
    for_each_element(residual, [&](float& x, int index, int token, int slot) HRX_INLINE_LAMBDA {
      x = fused(-factors.recall_gain[token] * element(by_keys, index), unit_[slot], x);
    });
    find_row_peaks(residual, residual_peak);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      residual_unit[slot] = Unit::fitting<kPeakBits>(residual_peak[slot]);
      inverse[slot] = residual_unit[slot].inverse;
    }
    TokenTiles writes, from_writes, lasting_writes, narrowed = {residual[0], residual[1]};
    scale_rows(narrowed, inverse);
    multiply_triangle<false>(writes, narrowed, chunk.high, kInverse);

    for_each_element(output, [&](float& x, int, int token, int slot) HRX_INLINE_LAMBDA {
      x = (kPerChannel ? x : x * factors.from_start[token]) * unit_[slot];
    });
    const bool steep =
        falls_steeply(chunk, residual, residual_peak, state_peak) || (kPerChannel && factors.by_tokens);
    const float inverse_unit = factors.inverse_unit * (steep ? 0 : 1);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      write_unit[slot] = residual_unit[slot].size * inverse_unit;
      // Makes the state's next unit at least 2^7 of the writes', so that they are under 2^8 in it.
      write_bound[slot] = lesser(write_unit[slot] * 0x1p14f, kFloatMax);
    }
    decay_state(chunk, steep, state_peak, write_bound, write_factor);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) write_factor[slot] *= write_unit[slot];

    const auto add_writes = [&]() HRX_INLINE_LAMBDA {
      for_each_element(output, [&](float& x, int index, int, int slot) HRX_INLINE_LAMBDA {
        x = fused(element(from_writes, index), write_unit[slot], x);
      });
    };
    const int second_terms = wave_uniform(static_cast<int>(factors.second_terms));
    const bool precise = second_terms == kOfAll;
    GroupProducts::finish<0>(writes);
    settle_all(writes);
    settle_all(output);
    if (HRX_RARELY(precise)) {
      HRX_SIDE_PATH("precise");
      settle_all(residual);  // so that the plain way only narrows it
      scale_rows(residual, inverse);
      multiply_second_terms<true>(writes, residual, chunk, kInverse);
      multiply_second_terms<false>(from_writes, writes, chunk, kScores);
      add_writes();
    }
    settle_all(writes);
    settle_all(output);
    for_each_element(lasting_writes, [&](float& x, int index, int token, int slot) HRX_INLINE_LAMBDA {
      x = element(writes, index) * write_factor[slot] * (kPerChannel ? 1 : factors.to_end[token]);
    });
    multiply_triangle<false>(from_writes, writes, chunk.high, kScores);
    GroupProducts::multiply_columns(state_, lasting_writes, chunk.keys);
    GroupProducts::finish<1>(from_writes);
    add_writes();
    for_each_element(
        output, [&](float& x, int, int token, int) HRX_INLINE_LAMBDA { x *= factors.query_gain[token]; });
    store_columns(chunk.values, output);
    GroupProducts::finish<0>(state_);

    // By each wave alone: a branch around a group's product into the state makes ptxas serialise them all.
    if (kPerChannel ? HRX_RARELY(second_terms != kOfNothing) : float32_keys) {
      HRX_SIDE_PATH("second terms of keys");
      WaveProducts::multiply_columns(state_, lasting_writes, chunk.key_remainders);
    }
    if (HRX_RARELY(precise)) {
      HRX_SIDE_PATH("precise");
      keep_remainders(lasting_writes);
      WaveProducts::multiply_columns(state_, lasting_writes, chunk.keys);
    }
    return steep;
  }

  // Also moves to a unit in which the state and `write_peak` are under 2^8. Adding 32 writes of that size,
  // along directions under 2, leaves the state under 2^15.
  HRX_DEVICE void decay_state(const Staged& chunk, bool steep, const PerRow& state_peak,
                              const PerRow& write_peak, PerRow& inverse_unit) {
    const float decay = kPerChannel ? 1 : max_number(chunk.factors.decay(), steep ? 1 : 0);
    PerRow factor;
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const Unit unit = Unit::fitting<kPeakBits>(max_number(state_peak[slot] * decay, write_peak[slot]));
      // The factor can overflow only for a column of zeros.
      factor[slot] = lesser(decay * unit_[slot] * unit.inverse, kFloatMax);
      unit_[slot] = unit.size;
      inverse_unit[slot] = unit.inverse;
    }
    if constexpr (kPerChannel) {
      for_each_element_by_tile(state_, [&](float& x, int, int key, int slot) HRX_INLINE_LAMBDA {
        x *= fused(chunk.channel_decay[key], steep ? 0 : factor[slot], steep ? factor[slot] : 0);
      });
    } else {
      scale_rows(state_, factor);
    }
  }

  Accumulator state_[kKeyTiles] = {};
  PerRow unit_;
  Accumulator zeros_ = {};  // gfx11 would otherwise clear eight registers for each new sum
};

}  // namespace hrx::delta
