// The plain recurrence in float32, for the rare chunk that float16 cannot carry; see chunk.h.
#pragma once

#include "arch/roles.h"
#include "delta/column_tiles.h"
#include "delta/decays.h"

namespace hrx::delta {

// One wave takes its columns of `state` through a chunk, from the inputs in global memory, and leaves its
// outputs in its columns of `tile`. Until then, those hold the token's q, k and decays.
template <int KeyTiles, int Columns>
HRX_DEVICE void advance_by_tokens(const DeltaParams& arguments, const ScanWork& work, int chunk,
                                  Accumulator (&state)[KeyTiles], FloatTile<kChunkTokens, Columns>& tile) {
  enum Input { kQuery, kKey, kDecay, kInputs };
  constexpr int kInputRows = kPieceChannels / kTileSize;
  static_assert(KeyTiles <= kInputRows && kInputs * kInputRows <= kChunkTokens);
  const Sequence& sequence = work.sequence;
  TokenTiles outputs = {};
  wave_barrier();
  HRX_NO_UNROLL
  for (int now = 0; now < lesser(kChunkTokens, work.tokens - chunk * kChunkTokens); ++now) {
    HRX_SIDE_PATH("steep");
    const int token = sequence.first_token + chunk * kChunkTokens + now, lane = pinned(lane_index());
    HRX_NO_UNROLL
    for (int input = 0; input < kInputs; ++input) {
      const DeltaParams& p = reread(arguments);
      const int channel = lane % kRowLanes * kChunkSize;
      Run run;
      if (input == kDecay) {
        run = load_decays(p.g, locate(p.g, sequence.batch, token, work.head), channel);
      } else {
        const Tensor<4>& rows = input == kKey ? p.k : p.q;
        run = load_run(rows, locate(rows, sequence.batch, token, key_head_of(p, work.head)), channel);
        const RowLength length = measure_row<kRowLanes>(1, [&](int) HRX_INLINE_LAMBDA { return run; });
        run = scaled(p.l2norm ? normalised(run, length, p.root_eps) : run, input == kKey ? 1 : p.scale);
      }
      if (lane < kRowLanes)
        tile.store(input * kInputRows + lane / 2, first_value_column<Columns>() / kChunkSize + lane % 2, run);
    }
    wave_barrier();
    const auto staged = [&](Input input, int index) HRX_INLINE_LAMBDA {
      const int column = accumulator_column(lane, index % Accumulator::kElements);
      return tile.at(input * kInputRows + index / Accumulator::kElements,
                     first_value_column<Columns>() + column);
    };

    PerRow write = {}, output = {};
    for_each_element_by_tile(state, [&](float& x, int index, int, int slot) HRX_INLINE_LAMBDA {
      x *= staged(kDecay, index);
      write[slot] = fused(staged(kKey, index), x, write[slot]);
    });
    const DeltaParams& p = reread(arguments);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const int column = work.first_column + first_value_column<Columns>() + accumulator_row(lane, slot);
      const float v =
          load_float(p.v, sequence.batch, token, work.head, lesser(column, p.v.extent[kChannel] - 1));
      write[slot] = load_float(p.beta, sequence.batch, token, work.head) *
                    ((column < p.v.extent[kChannel] ? v : 0) - row_sum(write[slot]));
    }
    wave_barrier();  // or the compiler would keep the keys in registers
    for_each_element_by_tile(state, [&](float& x, int index, int, int slot) HRX_INLINE_LAMBDA {
      x = fused(staged(kKey, index), write[slot], x);
      output[slot] = fused(staged(kQuery, index), x, output[slot]);
    });
    HRX_UNROLL
    for (float& x : output) x = row_sum(x);
    for_each_element(outputs, [&](float& x, int, int position, int slot)
                                  HRX_INLINE_LAMBDA { x = position == now ? output[slot] : x; });
    wave_barrier();
  }
  store_columns(tile, outputs);
}

}  // namespace hrx::delta
