// Deals a tile of a quantised cache to a team of threads, free of bank conflicts on every target.
#pragma once

#include "arch/arch.h"

namespace hrx {

// A thread's share is a block of 32 channels from pairs of rows: it finds one address and one scale for all
// of those channels. A workgroup has two teams.
template <int Rows, int Columns, u32 Threads>
struct BlockLayout {
  static constexpr int kBlockRuns = kBlockChannels / kChunkSize;
  static constexpr u32 kRowBlocks = Columns / kBlockChannels, kShares = Rows / 2 * kRowBlocks;
  static constexpr int kPairs = (kShares + Threads - 1) / Threads;
  // The team takes 16 rows or more at once. If it is too small for all their blocks, a thread's further pairs
  // lie beside its first, and not below.
  static constexpr u32 kBlocks = kRowBlocks < Threads / 8 ? kRowBlocks : Threads / 8;
  static constexpr int kBlockStep = kBlocks < kRowBlocks ? kBlocks : 0;
  static constexpr int kPairStep = kBlockStep ? 0 : 2 * Threads / kBlocks;  // in rows
  // Otherwise a BlockColumnTile lies in LDS as a RowTile does.
  static constexpr bool kColumnsDiffer = BlockColumnTile<Float16, 16, 64>::kRowsTogether == 2;
  static_assert(!kBlockStep || Rows == 16);

  static HRX_DEVICE bool has_share() {
    return kShares >= Threads || static_cast<u32>(wave_index()) % (Threads / kWaveSize) < kShares / kWaveSize;
  }

  // Eight neighbouring lanes store at once: two blocks of four pairs. A wave reads up to four blocks of a
  // row.
  static constexpr u32 kWaveBlocks = kBlocks < 4 ? kBlocks : 4;
  static HRX_DEVICE u32 block(int pair_index) {
    return member() % 2 + member() / 8 % (kWaveBlocks / 2) * 2 + member() / 32 % (kBlocks / kWaveBlocks) * 4 +
           pair_index * kBlockStep;
  }
  static HRX_DEVICE int first_run(int pair_index) { return block(pair_index) * kBlockRuns; }

  // A tile that stores adjacent rows together gets those.
  static HRX_DEVICE int first_row(bool of_columns) {
    return kColumnsDiffer && of_columns ? 2 * pair() : spread_row();
  }
  static HRX_DEVICE int rows_ahead(bool of_columns, int pair_index, int row) {
    return pair_index * kPairStep + row * (kColumnsDiffer && of_columns ? 1 : 4);
  }

  template <class Tile>
  static HRX_DEVICE void store(Tile& tile, int pair_index, int run, const Chunk (&rows)[2]) {
    if constexpr (Tile::kRowsTogether == 2) {
      tile.store(pair() + pair_index * kPairStep / 2, first_run(pair_index) + run, rows);
    } else {
      HRX_UNROLL
      for (int row = 0; row < 2; ++row)
        store_whole(
            tile.chunk((spread_row() | 4 * row) + pair_index * kPairStep, first_run(pair_index) | run),
            rows[row]);
    }
  }
  template <class Tile, class PairIn>
  static HRX_DEVICE void store_pairs(Tile& tile, int pair_index, int run, const PairIn& pair_in) {
    if constexpr (Tile::kRowsTogether == 2)
      tile.store_pairs(pair() + pair_index * kPairStep / 2, first_run(pair_index) + run, pair_in);
  }

 private:
  static HRX_DEVICE u32 member() { return static_cast<u32>(thread_index()) % Threads; }
  static HRX_DEVICE u32 pair() {
    return member() / 2 % 4 + member() / (4 * kWaveBlocks) % 2 * 4 + member() / (8 * kBlocks) * 8;
  }
  // Rows 0, 1, 10 and 11 at once, or the like, which lie in different banks.
  static HRX_DEVICE int spread_row() {
    return pair() % 4 + (pair() / 2 ^ pair() / 4) % 2 * 8 + pair() / 8 * 16;
  }
};

}  // namespace hrx
