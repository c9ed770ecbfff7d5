// gfx11 (RDNA3 and 3.5), wave32: lane layouts and staging. The simulator compiles this file too.
//
// WMMA takes one row of each operand from a lane, repeated in both half-waves, and leaves row
// 2e + lane / 16, column lane % 16 of the result in element e. Two choices make that convenient:
//  - The operands are swapped, so a lane pair owns one row of C and softmax needs one exchange.
//  - Lane i stands for tile row 8 (i % 2) + i / 2, so a lane's elements are 8 adjacent columns.
#pragma once

#if defined(HRX_SIMULATOR)
#include "sim/intrinsics.h"
#else
#include "arch/gfx11_intrinsics.h"
#endif

#include "arch/register_stage.h"

namespace hrx {

constexpr int kRowSlots = 1;

// The sign of a zero product moves a WMMA sum, so a weight of 0 does not hide a finite value.
constexpr bool kZeroProductsMoveSums = true;

// Kernels of one stream never overlap here.
HRX_DEVICE void allow_next_kernel() {}
HRX_DEVICE void wait_for_previous_kernel() {}

struct Operand {
  u32 word[8];
};

HRX_DEVICE int half_wave(int lane) { return lane / 16; }
HRX_DEVICE constexpr int row_slot(int) { return 0; }
HRX_DEVICE int accumulator_row(int lane, int) { return lane % 2 * 8 + lane % 16 / 2; }
HRX_DEVICE int accumulator_column(int lane, int element) { return half_wave(lane) * 8 + element; }
// The lane, in each half-wave, that stands for a row of a 16x16 tile.
HRX_DEVICE int lane_of_row(int row) { return row % 8 * 2 + row % 16 / 8; }

HRX_DEVICE float other_half(float x) { return bit_cast<float>(shuffle_xor<16>(bit_cast<u32>(x))); }
HRX_DEVICE float row_max(float x) { return max_number(x, other_half(x)); }
HRX_DEVICE float row_sum(float x) { return x + other_half(x); }

HRX_DEVICE u16 float_to_bfloat16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? u16{0x7fc0} : static_cast<u16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <class T>
HRX_DEVICE u32 pack_pair(float first, float second) {
  if constexpr (T::dtype == DType::float16) {
    return float_to_float16(first) | u32{float_to_float16(second)} << 16;
  } else {
    // gfx11 has no bfloat16 conversion; rounding ties away from zero costs a third of ties to even.
    return high_halves(bit_cast<u32>(first) + 0x8000, bit_cast<u32>(second) + 0x8000);
  }
}

// Narrows a result into the left operand of the next product.
template <class T>
HRX_DEVICE Operand to_left_operand(const Accumulator& tile) {
  const bool upper = half_wave(lane_index());
  Operand operand;
  HRX_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 own = pack_pair<T>(tile.value[2 * i], tile.value[2 * i + 1]);
    const u32 other = shuffle_xor<16>(own);
    operand.word[i] = upper ? other : own;
    operand.word[i + 4] = upper ? own : other;
  }
  return operand;
}

template <class T>
HRX_DEVICE void multiply_add(Accumulator& c, const Operand& a, const Operand& b) {
  wmma<T::dtype>(b.word, a.word, c.value);
}

// As multiply_add, but finite entries of `b` that meet +0 in `a` cannot move a bit of the sum: the
// positive and the negative entries go in separately, so each zero product has a fixed sign.
template <class T>
HRX_DEVICE void multiply_add_hiding(Accumulator& c, const Operand& a, const Operand& b) {
  Operand part;
  HRX_UNROLL
  for (int i = 0; i < 8; ++i) part.word[i] = packed_max<short>(b.word[i], 0);
  multiply_add<T>(c, a, part);
  HRX_UNROLL
  for (int i = 0; i < 8; ++i) part.word[i] = packed_max<u16>(b.word[i], 0x80008000);
  multiply_add<T>(c, a, part);
}

HRX_DEVICE Operand join_chunks(const Chunk low, const Chunk high) {
  return {{low.word[0], low.word[1], low.word[2], low.word[3], high.word[0], high.word[1], high.word[2],
           high.word[3]}};
}

// Chunk-major, so that a half-wave reads 256 adjacent bytes. The spare chunk spreads writes over the banks.
template <int Rows, int Columns>
struct RowTile {
  static constexpr int kRows = Rows, kChunks = Columns / kChunkSize, kRowsTogether = 1;
  Chunk chunks[Columns / kChunkSize][Rows + 1];

  HRX_DEVICE Chunk& chunk(int row, int index) { return chunks[index][row / 16 * 16 + lane_of_row(row)]; }
  HRX_DEVICE void store(int row, int index, const Chunk (&rows)[1]) {
    copy_chunk(chunk(row, index), rows[0]);
  }

  HRX_DEVICE Operand right_operand(int first_row, int first_column) const {
    const int slot = first_row + lane_index() % 16;
    const int index = first_column / kChunkSize;
    return join_chunks(chunks[index][slot], chunks[index + 1][slot]);
  }
  HRX_DEVICE Operand left_operand(int first_row, int first_column) const {
    return right_operand(first_row, first_column);
  }
};

// Held transposed: a chunk is 8 rows of one column. The two spare chunks spread writes over the banks.
template <int Rows, int Columns>
struct ColumnTile {
  static constexpr int kRows = Rows, kChunks = Columns / kChunkSize, kRowsTogether = 2;
  Chunk chunks[Rows / kChunkSize][Columns / 16][16 + 2];

  HRX_DEVICE u32& row_pair(int pair, int column) {
    return chunks[pair / 4][column / 16][lane_of_row(column)].word[pair % 4];
  }
  HRX_DEVICE void store(int pair, int index, const Chunk (&rows)[2]) {
    HRX_UNROLL
    for (int i = 0; i < 4; ++i) {
      row_pair(pair, index * kChunkSize + 2 * i) = low_halves(rows[0].word[i], rows[1].word[i]);
      row_pair(pair, index * kChunkSize + 2 * i + 1) = high_halves(rows[0].word[i], rows[1].word[i]);
    }
  }

  HRX_DEVICE Operand right_operand(int first_row, int first_column) const {
    const int index = first_row / kChunkSize;
    const int slot = lane_index() % 16;
    return join_chunks(chunks[index][first_column / 16][slot], chunks[index + 1][first_column / 16][slot]);
  }
};

// gfx11 has no asynchronous copy to LDS.
constexpr bool kCopiesWaitInRegisters = true;

template <class Tile, int Threads>
struct TileCopy {
  RegisterStage<Tile, Threads, Chunk> stage;

  // `source(row, ahead)` locates row `row + ahead`; `ahead` is a constant, which keeps addressing cheap.
  template <class Source>
  HRX_DEVICE void start(Tile&, const Source& source, int live_chunks) {
    stage.start(source, live_chunks, [](Chunk& held, const char* row, int chunk) HRX_INLINE_LAMBDA {
      copy_chunk(held, *reinterpret_cast<const Chunk*>(row + chunk * kChunkBytes));
    });
  }

  HRX_DEVICE void finish(Tile& tile) const {
    stage.finish(tile, [](Chunk& to, const Chunk& held, int) HRX_INLINE_LAMBDA { copy_chunk(to, held); });
  }
};

// Rows that serve as both kinds of operand (MLA's K, whose first `Transposed` columns are V). They are read
// from memory once and held in LDS twice.
template <int Rows, int Columns, int Transposed>
struct DualTile {
  static constexpr int kRows = Rows, kChunks = Columns / kChunkSize, kRowsTogether = 2;
  RowTile<Rows, Columns> rows;
  ColumnTile<Rows, Transposed> transposed;

  HRX_DEVICE Operand right_operand(int first_row, int first_column) const {
    return rows.right_operand(first_row, first_column);
  }
  HRX_DEVICE const ColumnTile<Rows, Transposed>& columns() const { return transposed; }

  HRX_DEVICE void store(int pair, int chunk, const Chunk (&pair_rows)[2]) {
    copy_chunk(rows.chunk(2 * pair, chunk), pair_rows[0]);
    copy_chunk(rows.chunk(2 * pair + 1, chunk), pair_rows[1]);
    if (chunk < Transposed / kChunkSize) transposed.store(pair, chunk, pair_rows);
  }
};

// After this, every finished copy is visible to the whole workgroup.
HRX_DEVICE void publish_copies() { barrier(); }

}  // namespace hrx
