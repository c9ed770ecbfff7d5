// A tile on its way to LDS through registers. Included after the target's intrinsics.
#pragma once

#include "arch/base.h"

namespace hrx {

// `Held` is what a thread keeps of 8 channels of one row: some words, all zero for a row that is not live.
// A thread takes as many adjacent rows at a time as the tile's store() wants.
template <class Tile, int Threads, class Held>
struct RegisterStage {
  static constexpr int kTogether = Tile::kRowsTogether;
  using Layout = CopyLayout<Tile::kRows / kTogether, Tile::kChunks, Threads>;
  Held held[Layout::kRowPasses][Layout::kChunkPasses][kTogether];

  // `source` is as for TileCopy; `load(held, row, chunk)` must not wait for what it reads.
  template <class Source, class Load>
  HRX_DEVICE void start(const Source& source, int live_chunks, const Load& load) {
    // Rows of a length that is known only at run time are the rare case, which should hold no registers.
    const bool whole_rows = live_chunks == Tile::kChunks;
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
          HRX_UNROLL
          for (u32& word : held[pass][c][r].word) word = 0;
          const bool whole_pass = (c + 1) * Layout::kChunkStep <= Tile::kChunks;
          const bool exists = whole_rows ? whole_pass || Layout::in_tile(chunk) : chunk < live_chunks;
          if (row.live && exists) load(held[pass][c][r], row, chunk);
        }
      }
    }
  }

  // `convert(chunk_out, held, chunk)` gives the 16-bit values.
  template <class Convert>
  HRX_DEVICE void finish(Tile& tile, const Convert& convert) const {
    HRX_UNROLL
    for (int pass = 0; pass < Layout::kRowPasses; ++pass) {
      HRX_UNROLL
      for (int c = 0; c < Layout::kChunkPasses; ++c) {
        const int chunk = Layout::first_chunk() + c * Layout::kChunkStep;
        if (!Layout::in_tile(chunk)) continue;
        Chunk rows[kTogether];
        HRX_UNROLL
        for (int r = 0; r < kTogether; ++r) convert(rows[r], held[pass][c][r], chunk);
        tile.store(Layout::first_row() + pass * Layout::kRowStep, chunk, rows);
      }
    }
  }
};

}  // namespace hrx
