// gfx12 (RDNA4), wave32: lane layouts. The tests build a simulator from this file too.
//
// WMMA takes half a row of each operand from a lane, and leaves row 8 (lane / 16) + e, column lane % 16 of
// the result in element e. The hardware calls a lane's half k = 0-3 and 8-11, or 4-7 and 12-15. Here it
// holds 8 adjacent channels instead: both operands agree on that, so only the order of the sum differs.
#pragma once

#include "arch/rdna.h"

namespace hrx {

constexpr bool kZeroProductsMoveSums = false;

constexpr int kOperandWords = 4;
template <class Element>
struct Operand {
  u32 word[kOperandWords];
};

HRX_DEVICE int accumulator_row(u32 lane, int) { return lane % 16; }
// The lane, in each half-wave, that stands for a row of a 16x16 tile.
HRX_DEVICE int lane_of_row(u32 row) { return row % 16; }
// Where, among 17 chunks, a ColumnTile keeps that lane's column.
HRX_DEVICE int column_slot(u32 lane) { return lane + lane / 8; }

// From the two chunks of this lane's row.
template <class T>
HRX_DEVICE Operand<T> load_operand(const Chunk* first, int stride_chunks) {
  const Chunk own = load_whole(first[half_wave(lane_index()) * stride_chunks]);
  return {{own.word[0], own.word[1], own.word[2], own.word[3]}};
}

// Narrows a result into the left operand of the next product. Each lane already holds its half of the row.
template <class T, bool Truncates = false>
HRX_DEVICE Operand<T> to_left_operand(const Accumulator& tile) {
  Operand<T> operand;
  HRX_UNROLL
  for (int i = 0; i < 4; ++i)
    operand.word[i] = (Truncates ? truncate_pair<T> : pack_pair<T>)(tile.value[2 * i], tile.value[2 * i + 1]);
  return operand;
}

}  // namespace hrx
