// The float16 products of the delta rule's scan. A left operand is a row of accumulator tiles, which is
// narrowed on the way; a right operand is in LDS.
//
// `GroupProducts` is the fastest form that the target has when four adjacent waves all make the same call.
// Its products may still be running on return: each call starts one batch.
#pragma once

#include "arch/read_ahead.h"
#include "arch/roles.h"
#include "arch/two_way_tile.h"

namespace hrx {

// Of this lane's part of each row.
template <int Tiles>
HRX_DEVICE void find_lane_peaks(const Accumulator (&tiles)[Tiles], float (&peak)[kRowSlots]) {
  HRX_UNROLL
  for (float& x : peak) x = 0;
  HRX_UNROLL
  for (const Accumulator& tile : tiles) {
    HRX_UNROLL
    for (int e = 0; e < Accumulator::kElements; ++e) {
      peak[row_slot(e)] = max_number(peak[row_slot(e)], __builtin_fabsf(tile.value[e]));
    }
  }
}

template <int Tiles>
HRX_DEVICE void find_row_peaks(const Accumulator (&tiles)[Tiles], float (&peak)[kRowSlots]) {
  find_lane_peaks(tiles, peak);
  HRX_UNROLL
  for (float& x : peak) x = row_max(x);
}

struct WaveProducts {
  template <int Rows, int Columns>
  using OneWay = RowTile<Float16, Rows, Columns>;
  template <int Rows, int Columns>
  using TwoWay = TwoWayTile<Float16, Rows, Columns>;

  // Between writing a tile and the barrier after which it is read.
  // ptxas would otherwise start the next loads into other registers, and wait to copy them.
  static HRX_DEVICE void publish_tiles() { issue_stores(); }

  // Waits for all but the last `Running` batches, after which `sums` may be used.
  template <int Running, int Tiles>
  static HRX_DEVICE void finish(Accumulator (&)[Tiles]) {}

  // sums += left * right^T
  template <int Tiles, int Steps, class Tile>
  static HRX_DEVICE void multiply(Accumulator (&sums)[Tiles], const Accumulator (&left)[Steps],
                                  const Tile& right) {
    add_products<Tiles>(
        left, [&](int tile) HRX_INLINE_LAMBDA -> Accumulator& { return sums[tile]; },
        [&](int step, int tile)
            HRX_INLINE_LAMBDA { return right.right_operand(tile * kTileSize, step * kTileSize); });
  }

  // first_sums = left * first^T and second_sums = left * second^T; both are finished on
  // return. `peak` gets the largest magnitude in each row of `left` as narrowed, and at least the least
  // float16.
  template <int Tiles, int Steps, class Tile>
  static HRX_DEVICE void multiply_twice(Accumulator (&first_sums)[Tiles], Accumulator (&second_sums)[Tiles],
                                        const Accumulator& zeros, const Accumulator (&left)[Steps],
                                        const Tile& first, const Tile& second, float (&peak)[kRowSlots]) {
    fill(first_sums, zeros);
    fill(second_sums, zeros);
    add_products<2 * Tiles>(
        left,
        [&](int tile) HRX_INLINE_LAMBDA -> Accumulator& {
          return (tile < Tiles ? first_sums : second_sums)[tile % Tiles];
        },
        [&](int step, int tile) HRX_INLINE_LAMBDA {
          return (tile < Tiles ? first : second).right_operand(tile % Tiles * kTileSize, step * kTileSize);
        });
    find_lane_peaks(left, peak);
    HRX_UNROLL
    for (float& x : peak) {
      find_now(bit_cast<u32>(x));  // beside the products, which leave most of the issue slots free
      x = max_number(float16_to_float(float_to_float16(row_max(x))), 0x1p-24f);
    }
  }

  // sums = left * right^T, or += with `Adds`, for a lower triangle whose block of columns `j` starts at
  // `column_of(j)`.
  template <bool Adds, int Tiles, class Tile, class ColumnOf>
  static HRX_DEVICE void multiply_lower(Accumulator (&sums)[Tiles], const Accumulator& zeros,
                                        const Accumulator (&left)[Tiles], const Tile& right,
                                        const ColumnOf& column_of) {
    if constexpr (!Adds) fill(sums, zeros);
    HRX_UNROLL
    for (int j = 0; j < Tiles; ++j) {
      const auto narrowed = to_left_operand<Float16>(left[j]);
      HRX_UNROLL
      for (int i = j; i < Tiles; ++i) {
        multiply_add(sums[i], narrowed, right.right_operand(i * kTileSize, column_of(j)));
      }
    }
    schedule_boundary();
  }

  // sums += left * right
  template <int Tiles, int Steps, class Tile>
  static HRX_DEVICE void multiply_columns(Accumulator (&sums)[Tiles], const Accumulator (&left)[Steps],
                                          const Tile& right) {
    add_products<Tiles>(
        left, [&](int tile) HRX_INLINE_LAMBDA -> Accumulator& { return sums[tile]; },
        [&](int step, int tile)
            HRX_INLINE_LAMBDA { return right.by_column.right_operand(step * kTileSize, tile * kTileSize); });
  }

 private:
  // NVIDIA's assembler moves the loads ahead by itself.
  static constexpr int kReadAhead = kCopiesWaitInRegisters ? 2 : 0;

  template <int Tiles, int Steps, class SumsOf, class RightOf>
  static HRX_DEVICE void add_products(const Accumulator (&left)[Steps], const SumsOf& sums_of,
                                      const RightOf& right_of) {
    auto right = read_ahead<Steps, Tiles, kReadAhead>(right_of);
    HRX_UNROLL
    for (int step = 0; step < Steps; ++step) {
      const auto narrowed = to_left_operand<Float16>(left[step]);
      HRX_UNROLL
      for (int tile = 0; tile < Tiles; ++tile) multiply_add(sums_of(tile), narrowed, right.take(step, tile));
    }
    HRX_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) settle(sums_of(tile).value);
  }

  template <int Tiles>
  static HRX_DEVICE void fill(Accumulator (&sums)[Tiles], const Accumulator& with) {
    HRX_UNROLL
    for (Accumulator& tile : sums) tile = with;
  }
};

}  // namespace hrx

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "arch/hopper_delta_products.h"
#else
namespace hrx {
using GroupProducts = WaveProducts;
}
#endif
