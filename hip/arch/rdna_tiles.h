// The product, the LDS tiles and their staging on gfx11 and gfx12. Included after either's lane layouts.
#pragma once

#include "arch/base.h"

namespace hrx {

// With `Hiding`, finite entries of `b` that meet +0 in `a` cannot move a bit of the sum. On gfx11 the
// positive and the negative entries then go in separately, so each zero product has a fixed sign.
template <bool Hiding = false, class T>
HRX_DEVICE void multiply_add(Accumulator& c, const Operand<T>& a, const Operand<T>& b) {
  if constexpr (!Hiding || !kZeroProductsMoveSums) return wmma<T::dtype>(b.word, a.word, c.value);
  Operand<T> part;
  HRX_UNROLL
  for (int i = 0; i < kOperandWords; ++i) part.word[i] = packed_max<short>(b.word[i], 0);
  wmma<T::dtype>(part.word, a.word, c.value);
  HRX_UNROLL
  for (int i = 0; i < kOperandWords; ++i) part.word[i] = packed_max<u16>(b.word[i], 0x80008000);
  wmma<T::dtype>(part.word, a.word, c.value);
}

// Chunk-major, so that a half-wave reads 256 adjacent bytes. The spare chunk spreads writes over the banks.
template <class Element, int Rows, int Columns>
struct RowTile {
  static constexpr int kRows = Rows, kChunks = Columns / kChunkSize, kRowsTogether = 1;
  Chunk chunks[Columns / kChunkSize][Rows + 1];

  HRX_DEVICE Chunk& chunk(u32 row, int index) {
    // One flat index, which a loop over several tiles computes once.
    return reinterpret_cast<Chunk*>(chunks)[index * (Rows + 1) + row / 16 * 16 + lane_of_row(row)];
  }
  HRX_DEVICE void store(int row, int index, const Chunk (&rows)[1]) {
    store_whole(chunk(row, index), rows[0]);
  }

  HRX_DEVICE Operand<Element> right_operand(int first_row, int first_column) const {
    return load_operand<Element>(&chunks[first_column / kChunkSize][first_row + lane_index() % 16], Rows + 1);
  }
  HRX_DEVICE Operand<Element> left_operand(int first_row, int first_column) const {
    return right_operand(first_row, first_column);
  }
};

// Held transposed: a chunk is 8 rows of one column. Spare chunks spread writes over the banks: 16 columns
// take `Slots`, and `Spare` follow each 8 rows.
template <class Element, int Rows, int Columns, int Slots = 18, int Spare = 0>
struct ColumnTile {
  static constexpr int kRows = Rows, kChunks = Columns / kChunkSize, kRowsTogether = 2;
  static constexpr int kBandChunks = Columns / 16 * Slots + Spare;
  Chunk chunks[Rows / kChunkSize][kBandChunks];

  HRX_DEVICE u32& row_pair(u32 pair, u32 column) {
    const u32 chunk = pair / 4 * kBandChunks + column / 16 * Slots + column_slot(lane_of_row(column));
    return reinterpret_cast<u32*>(chunks)[chunk * 4 + pair % 4];
  }
  // `pair_in(column)` gives both rows' values in each of the chunk's columns.
  template <class PairIn>
  HRX_DEVICE void store_pairs(int pair, int index, const PairIn& pair_in) {
    // The columns of one chunk are evenly spaced, which the compiler does not see through the lane layout.
    u32* first = &row_pair(pair, index * kChunkSize);
    const int column_stride_words = 4 * column_slot(lane_of_row(1));
    HRX_UNROLL
    for (int column = 0; column < kChunkSize; ++column)
      store_whole(first[column * column_stride_words], pair_in(column));
  }
  HRX_DEVICE void store(int pair, int index, const Chunk (&rows)[2]) {
    store_pairs(pair, index, [&](int column) HRX_INLINE_LAMBDA {
      const u32 first = rows[0].word[column / 2], second = rows[1].word[column / 2];
      return column % 2 ? high_halves(first, second) : low_halves(first, second);
    });
  }

  HRX_DEVICE Operand<Element> right_operand(int first_row, int first_column) const {
    return load_operand<Element>(
        &chunks[first_row / kChunkSize][first_column / 16 * Slots + column_slot(lane_index() % 16)],
        kBandChunks);
  }
};

template <class Element, int Rows, int Columns>
using BlockColumnTile = ColumnTile<Element, Rows, Columns, Columns == 64 ? 18 : 17, 1>;

// There is no asynchronous copy to LDS.
constexpr bool kCopiesWaitInRegisters = true;

// A thread takes as many adjacent rows at a time as the tile's store() wants.
template <class Tile, int Threads>
struct TileCopy {
  static constexpr int kTogether = Tile::kRowsTogether;
  using Layout = CopyLayout<Tile::kRows / kTogether, Tile::kChunks, Threads>;
  Chunk held[Layout::kRowPasses][Layout::kChunkPasses][kTogether];

  // Where registers allow, a target reads the source ahead of start().
  template <class Source>
  static HRX_DEVICE Source locate(const Source& source) {
    return source;
  }

  // `source(row, ahead)` locates row `row + ahead`; `ahead` is a constant, which keeps addressing cheap.
  template <Padding Pad = Padding::zeros, class Source>
  HRX_DEVICE void start(Tile&, const Source& source, int live_chunks) {
    // A load that only some lanes make costs a branch, so with finite padding they repeat the last chunk.
    constexpr bool kRepeats = Pad == Padding::finite;
    // Rows of a length that is known only at run time are the rare case, which should hold no registers.
    const bool whole_rows = kRepeats || live_chunks == Tile::kChunks;
    const int first_chunk = whole_rows ? Layout::first_chunk() : pinned(Layout::first_chunk());
    HRX_UNROLL
    for (int pass = 0; pass < Layout::kRowPasses; ++pass) {
      HRX_UNROLL
      for (int r = 0; r < kTogether; ++r) {
        const SourceRow row =
            source(Layout::first_row() * kTogether, pass * Layout::kRowStep * kTogether + r);
        HRX_UNROLL
        for (int c = 0; c < Layout::kChunkPasses; ++c) {
          const int chunk = first_chunk + c * Layout::kChunkStep;
          copy_chunk(held[pass][c][r], {});
          const bool whole_pass = (c + 1) * Layout::kChunkStep <= Tile::kChunks;
          const bool exists = whole_rows ? whole_pass || Layout::in_tile(chunk) : chunk < live_chunks;
          if (!row.live || !exists) continue;
          const u32 read = kRepeats ? lesser<u32>(chunk, live_chunks - 1) : chunk;
          copy_chunk(held[pass][c][r],
                     load_whole(*reinterpret_cast<const Chunk*>(row.address(read * kChunkBytes))));
        }
      }
    }
  }

  HRX_DEVICE void finish(Tile& tile) const {
    HRX_UNROLL
    for (int pass = 0; pass < Layout::kRowPasses; ++pass) {
      HRX_UNROLL
      for (int c = 0; c < Layout::kChunkPasses; ++c) {
        const int chunk = Layout::first_chunk() + c * Layout::kChunkStep;
        if (!Layout::in_tile(chunk)) continue;
        Chunk rows[kTogether];
        HRX_UNROLL
        for (int r = 0; r < kTogether; ++r) copy_chunk(rows[r], held[pass][c][r]);
        tile.store(Layout::first_row() + pass * Layout::kRowStep, chunk, rows);
      }
    }
  }
};

// One float or chunk on its way to LDS, beside the tiles.
template <class T>
struct LateCopy {
  T held = {};

  HRX_DEVICE void start(T&, const T& from) { held = load_whole(from); }
  HRX_DEVICE void finish(T& to) const { store_whole(to, held); }
};

// Rows that serve as both kinds of operand (MLA's K, whose first `Transposed` columns are V). They are read
// from memory once and held in LDS twice.
template <class Element, int Rows, int Columns, int Transposed>
struct DualTile {
  static constexpr int kRows = Rows, kChunks = Columns / kChunkSize, kRowsTogether = 2;
  RowTile<Element, Rows, Columns> rows;
  ColumnTile<Element, Rows, Transposed> transposed;

  HRX_DEVICE Operand<Element> right_operand(int first_row, int first_column) const {
    return rows.right_operand(first_row, first_column);
  }
  HRX_DEVICE const RowTile<Element, Rows, Columns>& by_row() const { return rows; }
  HRX_DEVICE const ColumnTile<Element, Rows, Transposed>& columns() const { return transposed; }

  HRX_DEVICE void store(int pair, int chunk, const Chunk (&pair_rows)[2]) {
    store_whole(rows.chunk(2 * pair, chunk), pair_rows[0]);
    store_whole(rows.chunk(2 * pair + 1, chunk), pair_rows[1]);
    if (chunk < Transposed / kChunkSize) transposed.store(pair, chunk, pair_rows);
  }
};

// After this, every finished copy is visible to the whole workgroup.
HRX_DEVICE void publish_copies() { barrier(); }

}  // namespace hrx
