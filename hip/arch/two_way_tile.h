// The same rows in LDS twice, as a RowTile and as a ColumnTile. One can be filled while the other is read.
#pragma once

#include "arch/arch.h"

namespace hrx {

// Each store takes chunk `index` of the even row `row` and of the row after it.
template <class Element, int Rows, int Columns>
struct TwoWayTile {
  RowTile<Element, Rows, Columns> by_row;
  ColumnTile<Element, Rows, Columns> by_column;

  HRX_DEVICE void store_by_row(int row, int index, const Chunk (&pair)[2]) {
    store_whole(by_row.chunk(row, index), pair[0]);
    store_whole(by_row.chunk(row + 1, index), pair[1]);
  }

  HRX_DEVICE void store_by_column(int row, int index, const Chunk (&pair)[2]) {
    if constexpr (ColumnTile<Element, Rows, Columns>::kRowsTogether == 2) {
      by_column.store(row / 2, index, pair);
    } else {
      store_whole(by_column.chunk(row, index), pair[0]);
      store_whole(by_column.chunk(row + 1, index), pair[1]);
    }
  }
};

}  // namespace hrx
