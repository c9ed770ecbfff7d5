// NVIDIA sm_80 and later: lane layouts and staging. A 16x16 tile is two m16n8k16 products side by side.
#pragma once

#include "arch/nvidia_intrinsics.h"

#include "arch/base.h"

namespace hrx {

constexpr int kRowSlots = 2;
constexpr bool kZeroProductsMoveSums = false;
constexpr bool kTruncatingIsCheaper = false;
constexpr bool kWaysKeepEachOthersRegisters = false;

constexpr int kOperandWords = 4;
template <class Element>
struct Operand {
  u32 word[kOperandWords];
};

HRX_DEVICE constexpr int row_slot(int element) { return element / 2 % 2; }
HRX_DEVICE int accumulator_row(int lane, int slot) { return lane / 4 + slot * 8; }
HRX_DEVICE int accumulator_column(int lane, int element) {
  return lane % 4 * 2 + element % 2 + element / 4 * 8;
}

HRX_DEVICE float row_max(float x) {
  x = max_number(x, __shfl_xor_sync(kAllLanes, x, 1));
  return max_number(x, __shfl_xor_sync(kAllLanes, x, 2));
}
HRX_DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// Lane i of each four adjacent lanes ends with what they all held at index i.
HRX_DEVICE void transpose_in_quads(u32 (&words)[4]) {
  const auto exchange = [](u32& low, u32& high, int mask) HRX_INLINE_LAMBDA {
    const bool upper = lane_index() & mask;
    const u32 received = __shfl_xor_sync(kAllLanes, upper ? low : high, mask);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(words[0], words[1], 1);
  exchange(words[2], words[3], 1);
  exchange(words[0], words[2], 2);
  exchange(words[1], words[3], 2);
}

// A lane's 8 packed values of one row, out of kRowSlots accumulators, become the 8 adjacent ones from
// run_column.
HRX_DEVICE void gather_run(u32 (&words)[4]) { transpose_in_quads(words); }
HRX_DEVICE int run_column(int lane) { return lane % 4 * kChunkSize; }

template <class T>
HRX_DEVICE u32 pack_pair_to_even(float first, float second) {
  return pack_pair<T>(first, second);
}

// Narrows a result into the left operand of the next product.
template <class T, bool Truncates = false>
HRX_DEVICE Operand<T> to_left_operand(const Accumulator& tile) {
  static_assert(!Truncates);
  Operand<T> operand;
  HRX_UNROLL
  for (int i = 0; i < 4; ++i) operand.word[i] = pack_pair<T>(tile.value[2 * i], tile.value[2 * i + 1]);
  return operand;
}

template <bool Hiding = false, class T>
HRX_DEVICE void multiply_add(Accumulator& c, const Operand<T>& a, const Operand<T>& b) {
  mma_16x8x16<T::dtype>(c.value, a.word, b.word);
  mma_16x8x16<T::dtype>(c.value + 4, a.word, b.word + 2);
}

// Row-major, with each row's chunks permuted by the row number so that ldmatrix meets no bank conflict.
template <class Element, int Rows, int Columns>
struct alignas(128) SwizzledTile {
  static constexpr int kRows = Rows;
  static constexpr int kChunks = Columns / kChunkSize;
  static constexpr int kRowsTogether = 1;
  Chunk chunks[Rows][kChunks];

  HRX_DEVICE Chunk& chunk(int row, int index) { return chunks[row][index ^ row % 8]; }

  // `row` (0 to 15) and `half` (0 or 1) say which chunk of the 16x16 tile this lane points to.
  template <bool Transposed>
  HRX_DEVICE Operand<Element> load(int first_row, int first_column, u32 row, u32 half) const {
    const u32 lane_bytes = (row * kChunks + (half ^ row % 8)) * kChunkBytes;
    const u32 column_bytes = first_column * 2;
    Operand<Element> operand;
    load_matrices<Transposed>(operand.word,
                              shared_address(chunks) + (lane_bytes ^ column_bytes % 128) +
                                  (first_row * kChunks * kChunkBytes + column_bytes / 128 * 128));
    return operand;
  }
};

template <class Element, int Rows, int Columns>
struct RowTile : SwizzledTile<Element, Rows, Columns> {
  HRX_DEVICE Operand<Element> left_operand(int first_row, int first_column) const {
    const u32 lane = lane_index();
    return this->template load<false>(first_row, first_column, lane % 16, lane / 16);
  }
  HRX_DEVICE Operand<Element> right_operand(int first_row, int first_column) const {
    const u32 lane = lane_index();
    return this->template load<false>(first_row, first_column, lane % 8 + lane / 16 * 8, lane / 8 % 2);
  }
};

template <class Element, int Rows, int Columns>
struct ColumnTile : SwizzledTile<Element, Rows, Columns> {
  HRX_DEVICE Operand<Element> right_operand(int first_row, int first_column) const {
    const u32 lane = lane_index();
    return this->template load<true>(first_row, first_column, lane % 16, lane / 16);
  }
};

template <class Element, int Rows, int Columns>
using BlockColumnTile = ColumnTile<Element, Rows, Columns>;

// Rows that serve as both kinds of operand (MLA's K, whose first `Transposed` columns are V).
template <class Element, int Rows, int Columns, int Transposed>
struct DualTile : RowTile<Element, Rows, Columns> {
  HRX_DEVICE const RowTile<Element, Rows, Columns>& by_row() const { return *this; }
  HRX_DEVICE const ColumnTile<Element, Rows, Columns>& columns() const {
    return reinterpret_cast<const ColumnTile<Element, Rows, Columns>&>(*this);
  }
};

constexpr bool kCopiesWaitInRegisters = false;

template <class Tile, int Threads>
struct TileCopy {
  using Layout = CopyLayout<Tile::kRows, Tile::kChunks, Threads>;
  static_assert(Layout::kRowStep % 8 == 0, "all of a thread's rows must share one swizzle");

  // A source that is read now. One in LDS would otherwise be read row by row, between the copies.
  template <class Source>
  static HRX_DEVICE auto locate(const Source& source) {
    SourceRow rows[Layout::kRowPasses];
    HRX_UNROLL
    for (int pass = 0; pass < Layout::kRowPasses; ++pass)
      rows[pass] = source(Layout::first_row(), pass * Layout::kRowStep);
    return [=](int, int ahead) HRX_INLINE_LAMBDA { return rows[ahead / Layout::kRowStep]; };
  }

  // `source(row, ahead)` locates row `row + ahead`; `ahead` is a constant, which keeps addressing cheap.
  template <Padding = Padding::zeros, class Source>
  HRX_DEVICE void start(Tile& tile, const Source& source, int live_chunks) {
    const u32 first = shared_address(&tile.chunk(Layout::first_row(), Layout::first_chunk()));
    HRX_UNROLL
    for (int pass = 0; pass < Layout::kRowPasses; ++pass) {
      const SourceRow row = source(Layout::first_row(), pass * Layout::kRowStep);
      HRX_UNROLL
      for (int c = 0; c < Layout::kChunkPasses; ++c) {
        const int ahead = c * Layout::kChunkStep;
        const int chunk = Layout::first_chunk() + ahead;
        if (!Layout::in_tile(chunk)) continue;
        copy_async(first + (pass * Layout::kRowStep * Tile::kChunks + ahead) * kChunkBytes,
                   row.address(Layout::first_chunk() * kChunkBytes) + ahead * kChunkBytes,
                   row.live && chunk < live_chunks);
      }
    }
  }

  HRX_DEVICE void finish(Tile&) const {}
};

template <class T>
struct LateCopy {
  HRX_DEVICE void start(T& to, const T& from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(&to)), "l"(&from),
                 "n"(sizeof(T))
                 : "memory");
  }
  HRX_DEVICE void finish(T&) const {}
};

// After this, every finished copy is visible to the whole workgroup.
HRX_DEVICE void publish_copies() {
  wait_for_async_copies();
  barrier();
}

}  // namespace hrx
