// A wave's matrices in registers, their product, and the numbers that go with their rows.
#pragma once

#include "common/elements.h"

namespace hrx::attention {

// A float for each row of which this lane holds a part. The lanes of a row may hold different ones.
template <int RowTiles>
struct RowVector {
  static constexpr int kRows = RowTiles * kRowSlots;
  float value[kRows];

  // Which of the wave's rows that is.
  static HRX_DEVICE int wave_row(int lane, int row) {
    return row / kRowSlots * kTileSize + accumulator_row(lane, row % kRowSlots);
  }

  template <class Function>
  static HRX_DEVICE RowVector of(const Function& of_row) {
    RowVector vector;
    HRX_UNROLL
    for (int row = 0; row < kRows; ++row) vector.value[row] = of_row(row);
    return vector;
  }
  static HRX_DEVICE RowVector all(float x) {
    return of([&](int) HRX_INLINE_LAMBDA { return x; });
  }
  template <class Predicate>
  static HRX_DEVICE bool any(const Predicate& holds) {
    bool found = false;
    HRX_UNROLL
    for (int row = 0; row < kRows; ++row) found |= holds(row);
    return found;
  }

  HRX_DEVICE float& operator[](int row) { return value[row]; }
  HRX_DEVICE float operator[](int row) const { return value[row]; }
};

// Which of the workgroup's rows a row of this wave's scores is.
template <class Shape>
HRX_DEVICE int group_row(int lane, int row) {
  return Shape::first_row() + Shape::Scores::Rows::wave_row(lane, row);
}

// RowTiles x ColumnTiles accumulators of 16 x 16.
template <int RowTiles, int ColumnTiles>
struct FloatTile {
  using Rows = RowVector<RowTiles>;
  Accumulator part[RowTiles][ColumnTiles];

  static HRX_DEVICE FloatTile all(const Accumulator& each) {
    FloatTile tile;
    HRX_UNROLL
    for (int i = 0; i < RowTiles * ColumnTiles; ++i) tile[i / ColumnTiles][i % ColumnTiles] = each;
    return tile;
  }

  HRX_DEVICE auto& operator[](int row_tile) { return part[row_tile]; }
  HRX_DEVICE const auto& operator[](int row_tile) const { return part[row_tile]; }

  // Calls `body(element, column)` for this lane's part of one row. Columns count from that of `lane`'s.
  template <class Body>
  HRX_DEVICE void each_in_row(int row, int lane, const Body& body) {
    HRX_UNROLL
    for (int tile = 0; tile < ColumnTiles; ++tile) {
      HRX_UNROLL
      for (int e = 0; e < Accumulator::kElements; ++e) {
        if (row_slot(e) != row % kRowSlots) continue;
        body(part[row / kRowSlots][tile].value[e], tile * kTileSize + accumulator_column(lane, e));
      }
    }
  }

  // Replaces each element by `function(element, row)`.
  template <class Function>
  HRX_DEVICE void map(const Function& function) {
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      each_in_row(row, 0, [&](float& x, int) HRX_INLINE_LAMBDA { x = function(x, row); });
    }
  }
  HRX_DEVICE void operator*=(const Rows& factors) {
    map([&](float x, int row) HRX_INLINE_LAMBDA { return x * factors[row]; });
  }
  HRX_DEVICE void operator-=(const Rows& origins) {
    map([&](float x, int row) HRX_INLINE_LAMBDA { return x - origins[row]; });
  }

  // The largest of `least` and this lane's part of each row.
  HRX_DEVICE Rows lane_max(Rows least) {
    map([&](float x, int row) HRX_INLINE_LAMBDA { return least[row] = max_number(least[row], x), x; });
    return least;
  }
  HRX_DEVICE void add_lane_sums(Rows& sums) {
    map([&](float x, int row) HRX_INLINE_LAMBDA { return sums[row] += x, x; });
    HRX_UNROLL
    for (float& sum : sums.value) settle(sum);
  }

  // Stores a row's first `columns` as `finished(element)`, in 16-byte runs. Every lane calls this together.
  template <class Element, class Finished>
  HRX_DEVICE void store_row(int row, char* address, int columns, const Finished& finished) {
    constexpr int kRuns = (ColumnTiles + kRowSlots - 1) / kRowSlots;
    float results[kRuns * kChunkSize] = {};
    int count = 0;
    each_in_row(row, 0, [&](float x, int) HRX_INLINE_LAMBDA { results[count++] = finished(x); });
    HRX_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Chunk chunk;
      HRX_UNROLL
      for (int i = 0; i < 4; ++i)
        chunk.word[i] = pack_pair_to_even<Element>(results[8 * run + 2 * i], results[8 * run + 2 * i + 1]);
      gather_run(chunk.word);
      const int ahead = run * kRowSlots * kTileSize, column = run_column(lane_index());
      if (column + ahead < columns)
        store_whole(at<Chunk>(address + column * sizeof(u16) + ahead * sizeof(u16)), chunk);
    }
  }

  // How it passes to other waves through LDS: each lane's elements, four to a chunk.
  static constexpr int kLaneChunks = RowTiles * ColumnTiles * 2;
  using Passing = Chunk[kLaneChunks][kWaveSize];
  HRX_DEVICE float& in_chunk(int chunk, int word) {
    return part[chunk / 2 / ColumnTiles][chunk / 2 % ColumnTiles].value[chunk % 2 * 4 + word];
  }
  HRX_DEVICE void pass_on(Passing& passing) {
    HRX_UNROLL
    for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
      Chunk own;
      HRX_UNROLL
      for (int i = 0; i < 4; ++i) own.word[i] = bit_cast<u32>(in_chunk(chunk, i));
      store_whole(passing[chunk][lane_index()], own);
    }
  }
};

// RowTiles x ColumnTiles left operands of 16 x 16.
template <class Element, int RowTiles, int ColumnTiles>
struct OperandTile {
  Operand<Element> part[RowTiles][ColumnTiles];

  template <class Function>
  static HRX_DEVICE OperandTile of(const Function& operand) {
    OperandTile tile;
    HRX_UNROLL
    for (int i = 0; i < RowTiles * ColumnTiles; ++i) {
      tile.part[i / ColumnTiles][i % ColumnTiles] = operand(i / ColumnTiles, i % ColumnTiles);
    }
    return tile;
  }
  HRX_DEVICE const Operand<Element>& operator()(int row_tile, int column_tile) const {
    return part[row_tile][column_tile];
  }
};

template <class Element, bool Truncates = false, int RowTiles, int ColumnTiles>
HRX_DEVICE auto narrowed(const FloatTile<RowTiles, ColumnTiles>& floats) {
  return OperandTile<Element, RowTiles, ColumnTiles>::of([&](int row, int column) HRX_INLINE_LAMBDA {
    return to_left_operand<Element, Truncates>(floats[row][column]);
  });
}

// sums += left * right, where `left(row_tile, step)` and `right.take(step, column_tile)` give the operands.
template <int Steps, bool Hiding = false, int RowTiles, int ColumnTiles, class Left, class Right>
HRX_DEVICE void add_product(FloatTile<RowTiles, ColumnTiles>& sums, const Left& left, Right& right) {
  HRX_UNROLL
  for (int step = 0; step < Steps; ++step) {
    decltype(right.take(0, 0)) lefts[RowTiles];
    HRX_UNROLL
    for (int row = 0; row < RowTiles; ++row) lefts[row] = left(row, step);
    HRX_UNROLL
    for (int column = 0; column < ColumnTiles; ++column) {
      const auto operand = right.take(step, column);
      HRX_UNROLL
      for (int row = 0; row < RowTiles; ++row) {
        multiply_add<Hiding>(sums[row][column], lefts[row], operand);
        settle(sums[row][column].value);
      }
    }
  }
}

}  // namespace hrx::attention
