// Where a sequence's tiles of keys would leave the GPU idle, the backward splits each one's sum over query
// rows. As in attention/division.h, that follows from the sequence and the device, never from the batch.
#pragma once

#include "attention/division.h"

namespace hrx::gradients {

// A split has so many rows, which outweigh storing and merging its result...
constexpr u32 kLeastSplitRows = 2048;
// ...and so many for each key, so that the rows alone bound the room for partial results.
constexpr u32 kSplitRowsForEachKey = 2;

// `filling_tiles` of one KV head keep the GPU busy.
HRX_HOST_OR_DEVICE u32 row_splits(u32 filling_tiles, u32 tile_keys, u32 keys, u32 rows) {
  const u32 tiles = (keys + tile_keys - 1) / tile_keys;
  if (tiles == 0 || tiles >= filling_tiles) return 1;
  const u32 due_rows = tiles * tile_keys * kSplitRowsForEachKey;
  const u32 most = rows / (due_rows > kLeastSplitRows ? due_rows : kLeastSplitRows);
  const u32 wanted = (filling_tiles - 1) / tiles + 1;
  return most == 0 ? 1 : most < wanted ? most : wanted;
}

// The most (tile, split) pairs of split sequences that have so many rows between them.
HRX_HOST_OR_DEVICE u32 most_row_splits(u32 tile_keys, u32 rows) {
  return rows / (tile_keys * kSplitRowsForEachKey);
}

}  // namespace hrx::gradients
