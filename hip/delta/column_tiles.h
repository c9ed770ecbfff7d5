// A wave's sixteen value columns of a state or of a chunk, in accumulators.
//
// They are held transposed, a value column to a row. Each product's result is then the left operand of the
// next, and a column's power-of-two unit is a row's.
#pragma once

#include "delta/chunk.h"

namespace hrx::delta {

using TokenTiles = Accumulator[kTokenTiles];
using PerRow = float[kRowSlots];

// Among the workgroup's columns.
template <int Columns>
HRX_DEVICE int first_value_column() {
  return static_cast<u32>(wave_index()) * kTileSize % Columns;
}
template <int Columns>
HRX_DEVICE int value_column(int slot) {
  return first_value_column<Columns>() + accumulator_row(lane_index(), slot);
}

template <int Tiles>
HRX_DEVICE float& element(Accumulator (&tiles)[Tiles], int index) {
  return tiles[index / Accumulator::kElements].value[index % Accumulator::kElements];
}

// Calls `visit(element, its index in this lane, its position along the row, its row slot)`.
template <int Tiles, class Visit>
HRX_DEVICE void for_each_element(Accumulator (&tiles)[Tiles], const Visit& visit) {
  HRX_UNROLL
  for (int index = 0; index < Tiles * Accumulator::kElements; ++index) {
    const int tile = index / Accumulator::kElements, e = index % Accumulator::kElements;
    visit(element(tiles, index), index, tile * kTileSize + accumulator_column(lane_index(), e), row_slot(e));
  }
}

// The same, for a visit that reads LDS: only one tile's reads are in flight, which spares registers.
template <int Tiles, class Visit>
HRX_DEVICE void for_each_element_by_tile(Accumulator (&tiles)[Tiles], const Visit& visit) {
  for_each_element(tiles, [&](float& x, int index, int position, int slot) HRX_INLINE_LAMBDA {
    if (index % Accumulator::kElements == 0) schedule_boundary();
    visit(x, index, position, slot);
  });
}

template <int Tiles>
HRX_DEVICE void scale_rows(Accumulator (&tiles)[Tiles], const PerRow& factor) {
  for_each_element(tiles, [&](float& x, int, int, int slot) HRX_INLINE_LAMBDA { x *= factor[slot]; });
}

// Nothing is shared between what comes before and after, which spares gfx11 copies around a rare branch.
template <int Tiles>
HRX_DEVICE void settle_all(Accumulator (&tiles)[Tiles]) {
  HRX_UNROLL
  for (Accumulator& tile : tiles) settle(tile.value);
}

template <int Columns>
HRX_DEVICE void store_columns(FloatTile<kChunkTokens, Columns>& tile, TokenTiles& tokens) {
  for_each_element(tokens, [&](float x, int, int token, int slot) HRX_INLINE_LAMBDA {
    store_whole(tile.at(token, value_column<Columns>(slot)), x);
  });
}

}  // namespace hrx::delta
