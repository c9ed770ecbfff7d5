// gfx11 (RDNA3 and 3.5), wave32: lane layouts. The simulator compiles this file too.
//
// WMMA takes one row of each operand from a lane, repeated in both half-waves, and leaves row
// 2e + lane / 16, column lane % 16 of the result in element e. Lane i stands for tile row 8 (i % 2) + i / 2,
// which makes a lane's elements adjacent.
#pragma once

#include "arch/rdna.h"

namespace hrx {

// The sign of a zero product moves a WMMA sum, so a weight of 0 does not hide a finite value.
constexpr bool kZeroProductsMoveSums = true;

constexpr int kOperandWords = 8;
template <class Element>
struct Operand {
  u32 word[kOperandWords];
};

HRX_DEVICE int accumulator_row(u32 lane, int) { return lane % 2 * 8 + lane % 16 / 2; }
// The lane, in each half-wave, that stands for a row of a 16x16 tile.
HRX_DEVICE int lane_of_row(u32 row) { return row % 8 * 2 + row % 16 / 8; }
// Where, among 17 chunks, a ColumnTile keeps that lane's column.
HRX_DEVICE int column_slot(u32 lane) { return lane; }

// From the two chunks of this lane's row.
template <class T>
HRX_DEVICE Operand<T> load_operand(const Chunk* first, int stride_chunks) {
  const Chunk low = load_whole(first[0]);
  const Chunk high = load_whole(first[stride_chunks]);
  return {{low.word[0], low.word[1], low.word[2], low.word[3], high.word[0], high.word[1], high.word[2],
           high.word[3]}};
}

// Narrows a result into the left operand of the next product.
template <class T, bool Truncates = false>
HRX_DEVICE Operand<T> to_left_operand(const Accumulator& tile) {
  const bool upper = half_wave(lane_index());
  Operand<T> operand;
  HRX_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 own = (Truncates ? truncate_pair<T> : pack_pair<T>)(tile.value[2 * i], tile.value[2 * i + 1]);
    const u32 other = shuffle_xor<16>(own);
    operand.word[i] = upper ? other : own;
    operand.word[i + 4] = upper ? own : other;
  }
  return operand;
}

}  // namespace hrx
