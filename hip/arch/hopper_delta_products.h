// delta_products.h on sm_90a. With wgmma, four waves read a right operand from LDS once instead of once each,
// and do other work while it is multiplied. Accumulators keep the layout of mma.sync, so the two mix.
#pragma once

#include "arch/hopper.h"

namespace hrx {

struct GroupProducts {
  template <int Rows, int Columns>
  using OneWay = PanelTile<Float16, Rows, Columns>;

  template <int Rows, int Columns>
  struct TwoWay {
    union {
      PanelTile<Float16, Rows, Columns> by_row;
      PanelTile<Float16, Rows, Columns, ColumnTile> by_column;
    };
    HRX_DEVICE void store_by_row(int row, int index, const Chunk (&pair)[2]) {
      by_row.chunk(row, index) = pair[0];
      by_row.chunk(row + 1, index) = pair[1];
    }
    HRX_DEVICE void store_by_column(int, int, const Chunk (&)[2]) {}  // one copy serves both ways
  };

  static HRX_DEVICE void publish_tiles() { order_for_async_units(); }

  template <int Running, int Tiles>
  static HRX_DEVICE void finish(Accumulator (&sums)[Tiles]) {
    wait_for_products<Running>();
    hold(sums);
  }

  template <int Steps, class Tile>
  static HRX_DEVICE void multiply_twice(Accumulator (&first_sums)[2], Accumulator (&second_sums)[2],
                                        const Accumulator&, const Accumulator (&left)[Steps],
                                        const Tile& first, const Tile& second, float (&peak)[kRowSlots]) {
    Operand<Float16> narrowed[Steps];
    open_batch(left, narrowed);
    HRX_UNROLL
    for (int step = 0; step < Steps; ++step) {
      multiply_32(first_sums, step > 0, narrowed[step], part_of(first, 0, step * kTileSize));
      multiply_32(second_sums, step > 0, narrowed[step], part_of(second, 0, step * kTileSize));
    }
    commit_products();
    find_narrowed_peaks(narrowed, peak);
    finish<0>(first_sums);
    hold(second_sums);
  }

  template <bool Adds, int Tiles, class Tile, class ColumnOf>
  static HRX_DEVICE void multiply_lower(Accumulator (&sums)[Tiles], const Accumulator&,
                                        const Accumulator (&left)[Tiles], const Tile& right,
                                        const ColumnOf& column_of) {
    Operand<Float16> narrowed[Tiles];
    open_batch(left, narrowed);
    HRX_UNROLL
    for (int j = 0; j < Tiles; ++j) {
      HRX_UNROLL
      for (int i = Tiles - 1; i >= j; --i)
        multiply_16(sums[i], Adds || j > 0, narrowed[j], part_of(right, i * kTileSize, column_of(j)));
    }
    commit_products();
  }

  template <int Steps, class Tile>
  static HRX_DEVICE void multiply_columns(Accumulator (&sums)[8], const Accumulator (&left)[Steps],
                                          const Tile& right) {
    Operand<Float16> narrowed[Steps];
    hold(sums);
    open_batch(left, narrowed);
    HRX_UNROLL
    for (int step = 0; step < Steps; ++step) {
      wgmma<Float16, 128, true, true>(sums, narrowed[step], part_of(right.by_column, step * kTileSize, 0));
    }
    commit_products();
  }

 private:
  template <class Tile>
  static HRX_DEVICE u32 part_of(const Tile& tile, int first_row, int first_column) {
    return tile.descriptor() + Tile::offset(first_row, first_column);
  }

  static HRX_DEVICE u32 larger_halves(u32 a, u32 b) {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  // From the float16 pairs, in half the instructions. Even words are a lane's first row, odd ones its second.
  template <int Steps>
  static HRX_DEVICE void find_narrowed_peaks(const Operand<Float16> (&narrowed)[Steps],
                                             float (&peak)[kRowSlots]) {
    constexpr u32 kLeastPair = 0x00010001;  // covers what narrowing takes to zero
    u32 pairs[kRowSlots] = {kLeastPair, kLeastPair};
    HRX_UNROLL
    for (int i = 0; i < 4 * Steps; ++i)
      pairs[i % 2] = larger_halves(pairs[i % 2], narrowed[i / 4].word[i % 4]);
    u32 rows =
        larger_halves(__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[0], pairs[1], 0x7632));
    rows = larger_halves(rows, shuffle_xor<1>(rows));
    rows = larger_halves(rows, shuffle_xor<2>(rows)) & 0x7fff7fff;
    find_now(rows);
    peak[0] = float16_to_float(rows);
    peak[1] = float16_to_float(rows >> 16);
  }

  template <int Steps>
  static HRX_DEVICE void open_batch(const Accumulator (&left)[Steps], Operand<Float16> (&narrowed)[Steps]) {
    HRX_UNROLL
    for (int step = 0; step < Steps; ++step) {
      narrowed[step] = to_left_operand<Float16>(left[step]);
      HRX_UNROLL
      for (u32& word : narrowed[step].word) asm volatile("" : "+r"(word));
    }
    begin_products();
  }

#define HRX_TILE(use, tile)                                                                           \
  use(tile.value[0]), use(tile.value[1]), use(tile.value[2]), use(tile.value[3]), use(tile.value[4]), \
      use(tile.value[5]), use(tile.value[6]), use(tile.value[7])
#define HRX_FACTORS \
  "r"(left.word[0]), "r"(left.word[1]), "r"(left.word[2]), "r"(left.word[3]), "l"(descriptor(right))
#define HRX_WGMMA_16(use, adds)                                                                         \
  asm volatile(                                                                                         \
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, " \
      "%12, " #adds ", 1, 1, 0;"                                                                        \
      : HRX_TILE(use, sums)                                                                             \
      : HRX_FACTORS)
#define HRX_WGMMA_32(use, adds)                                                                              \
  asm volatile(                                                                                              \
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "                                                  \
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, " #adds ", 1, 1, 0;" \
      : HRX_TILE(use, sums[0]), HRX_TILE(use, sums[1])                                                       \
      : HRX_FACTORS)

  static HRX_DEVICE void multiply_16(Accumulator& sums, bool adds, const Operand<Float16>& left, u32 right) {
    if (adds) {
      HRX_WGMMA_16("+f", 1);
    } else {
      HRX_WGMMA_16("=f", 0);
    }
  }
  static HRX_DEVICE void multiply_32(Accumulator (&sums)[2], bool adds, const Operand<Float16>& left,
                                     u32 right) {
    if (adds) {
      HRX_WGMMA_32("+f", 1);
    } else {
      HRX_WGMMA_32("=f", 0);
    }
  }

#undef HRX_TILE
#undef HRX_WGMMA_16
#undef HRX_WGMMA_32
#undef HRX_FACTORS
};

}  // namespace hrx
