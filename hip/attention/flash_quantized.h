// Brings tiles of a quantised cache into LDS. The bytes wait in registers and become 16-bit values only on
// their way to LDS. K and V need not share a format, and one of them may be plain.
#pragma once

#include "attention/cache_rows.h"

namespace hrx::attention {

// Half of the waves take K and half V, so that each has one format and one array. A lane's share is a block
// of 32 channels from pairs of rows: it finds one address and one scale for all of those channels.
template <class Shape>
class QuantizedCopy {
 public:
  HRX_DEVICE explicit QuantizedCopy(const AttentionParams& p)
      : takes_values_(agreed(wave_index()) >= Shape::kWaves / 2),
        way_(pinned_uniform(way_of(p))),
        read_block_(lesser<u32>(block(), greater(live_runs(p) - 1, 0) / kBlockRuns)) {}

  // `rows(cache, channels to pass over)` gives a TileCopy's source.
  template <class Tiles, class Rows>
  HRX_DEVICE void start(const AttentionParams& p, Tiles&, const Rows& rows) {
    if (!in_team()) return;
    const int way = pinned_uniform(way_);  // or each test of it would hold a scalar register
    const auto source = rows(cache(p), 0);
    const auto for_each_row = [&](const auto& load) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) {
        const SourceRow row = source(first_row(), i / 2 * kPairStep + i % 2 * second_row_step());
        LooseBlock& held = held_[i / 2][i % 2];
        if (row.live) {
          load(held, row);
        } else {
          HRX_UNROLL
          for (int word = 0; word < LooseBlock::kWords; ++word)
            held.raw[word] = word < 4 && way == kQ4 ? 0x88888888 : 0;  // a level of 0, which gives +0
        }
      }
    };
    if (pinned_uniform(way_) <= kQ4) {
      HRX_SIDE_PATH("blocks");
      const int words = way == kQ8 ? 8 : 4;
      for_each_row([&](LooseBlock& held, const SourceRow& row)
                       HRX_INLINE_LAMBDA { held.start(row.address(read_block_ * (2 + 4 * words)), words); });
    }
    if (pinned_uniform(way_) == kFp8) {
      HRX_SIDE_PATH("fp8");
      for_each_row([&](LooseBlock& held, const SourceRow& row) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Chunk bytes =
              load_whole(reinterpret_cast<const Chunk*>(row.address(read_block_ * kBlockChannels))[half]);
          HRX_UNROLL
          for (int i = 0; i < 4; ++i) held.raw[4 * half + i] = bytes.word[i];
        }
      });
    }
    if (pinned_uniform(way_) == kLate) {
      HRX_SIDE_PATH("plain or odd rows");
      for_each_row([&](LooseBlock& held, const SourceRow& row) HRX_INLINE_LAMBDA {
        const u64 place = row.address() - cache(p).data;
        held.raw[0] = place, held.raw[1] = place >> 32, held.raw[2] = true;
      });
    }
  }

  template <class Tiles>
  HRX_DEVICE void finish(const AttentionParams& p, Tiles& tiles) const {
    if (!in_team()) return;
    if constexpr (kValuesTransposed) {
      takes_values_ ? finish_in(p, tiles.v) : finish_in(p, tiles.k);
    } else {
      finish_in(p, takes_values_ ? reinterpret_cast<decltype(tiles.k)&>(tiles.v) : tiles.k);
    }
  }

 private:
  using Element = typename Shape::Element;
  // Otherwise V lies in LDS as K does.
  static constexpr bool kValuesTransposed = BlockColumnTile<16, 64>::kRowsTogether == 2;
  static constexpr int kBlockRuns = kBlockChannels / kChunkSize;
  static constexpr u32 kBlocks = Shape::kKeyColumns / kBlockChannels, kTeamThreads = Shape::kThreads / 2;
  static constexpr u32 kShares = Shape::kKeys / 2 * kBlocks;
  static constexpr int kPairs = (kShares + kTeamThreads - 1) / kTeamThreads;
  static constexpr int kPairStep = 2 * kTeamThreads / kBlocks;  // in rows
  static_assert(Shape::kKeyColumns == Shape::kValueColumns && kTeamThreads >= 8 * kBlocks);

  // Plain rows, and fp8 ones that are not whole aligned blocks, are read late: only their place waits.
  enum Way { kQ8, kQ4, kFp8, kLate };

  static HRX_DEVICE u32 member() { return static_cast<u32>(thread_index()) % kTeamThreads; }
  static HRX_DEVICE bool in_team() {
    return kShares >= kTeamThreads ||
           static_cast<u32>(wave_index()) % (Shape::kWaves / 2) < kShares / kWaveSize;
  }

  HRX_DEVICE const Tensor<4>& cache(const AttentionParams& p) const { return takes_values_ ? p.v : p.k; }
  HRX_DEVICE CacheFormat format(const AttentionParams& p) const {
    return static_cast<CacheFormat>(takes_values_ ? p.v_format : p.k_format);
  }
  HRX_DEVICE int live_runs(const AttentionParams& p) const {
    return (takes_values_ ? p.out.extent[kChannel] : p.q.extent[kChannel]) / kChunkSize;
  }
  HRX_DEVICE Way way_of(const AttentionParams& p) const {
    if (format(p) == CacheFormat::q8_0) return kQ8;
    if (format(p) == CacheFormat::q4_0) return kQ4;
    const i64* stride_bytes = cache(p).stride_bytes;
    const u32 low_bits = reinterpret_cast<u64>(cache(p).data) | stride_bytes[kBatch] | stride_bytes[kToken] |
                         stride_bytes[kHead];
    const bool whole = low_bits % kChunkBytes == 0 && live_runs(p) % kBlockRuns == 0;
    return format(p) == CacheFormat::fp8 && whole ? kFp8 : kLate;
  }

  // Eight neighbouring lanes store at once: two blocks of four pairs. A wave reads up to four blocks of a
  // row.
  static constexpr u32 kWaveBlocks = kBlocks < 4 ? kBlocks : 4;
  static HRX_DEVICE u32 block() {
    return member() % 2 + member() / 8 % (kWaveBlocks / 2) * 2 + member() / 32 % (kBlocks / kWaveBlocks) * 4;
  }
  static HRX_DEVICE u32 pair() {
    return member() / 2 % 4 + member() / (4 * kWaveBlocks) % 2 * 4 + member() / (8 * kBlocks) * 8;
  }
  static HRX_DEVICE int first_run() { return block() * kBlockRuns; }

  // A tile that stores adjacent rows together gets those. Any other gets rows 0, 1, 10 and 11 at once, or the
  // like, which lie in different banks on every target.
  HRX_DEVICE bool rows_adjoin() const { return kValuesTransposed && takes_values_; }
  HRX_DEVICE int second_row_step() const { return rows_adjoin() ? 1 : 4; }
  HRX_DEVICE int first_row() const { return rows_adjoin() ? 2 * pair() : spread_row(); }
  static HRX_DEVICE int spread_row() {
    return pair() % 4 + (pair() / 2 ^ pair() / 4) % 2 * 8 + pair() / 8 * 16;
  }

  template <class Tile>
  static HRX_DEVICE void store(Tile& tile, int pair_index, int run, const Chunk (&rows)[2]) {
    const int ahead = pair_index * kPairStep;
    if constexpr (Tile::kRowsTogether == 2) {
      tile.store(pair() + ahead / 2, first_run() + run, rows);
    } else {
      HRX_UNROLL
      for (int r = 0; r < 2; ++r)
        store_whole(tile.chunk(spread_row() + ahead + 4 * r, first_run() + run), rows[r]);
    }
  }

  template <class Tile>
  HRX_DEVICE void finish_in(const AttentionParams& p, Tile& tile) const {
    const int way = pinned_uniform(way_);
    if (way == kQ8) {
      HRX_SIDE_PATH("q8_0");
      finish_as<CacheFormat::q8_0>(tile);
    } else if (way == kQ4) {
      HRX_SIDE_PATH("q4_0");
      finish_as<CacheFormat::q4_0>(tile);
    } else if (way == kFp8) {
      HRX_SIDE_PATH("fp8");
      finish_as<CacheFormat::fp8>(tile);
    } else {
      HRX_SIDE_PATH("plain or odd rows");
      finish_late(reread(p), tile);
    }
  }

  template <CacheFormat Format, class Tile>
  HRX_DEVICE void finish_as(Tile& tile) const {
    constexpr bool kFp8Bytes = Format == CacheFormat::fp8;
    HRX_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const auto bytes = [&](int r, int run) HRX_INLINE_LAMBDA -> RunBytes {
        const LooseBlock& held = held_[i][r];
        if constexpr (kFp8Bytes) return {{held.raw[2 * run], held.raw[2 * run + 1]}, 0};
        constexpr int kWords = Format == CacheFormat::q8_0 ? 8 : 4;
        return {{held.word(2 * run % kWords, kWords), held.word(2 * run % kWords + 1, kWords)}, held.scale()};
      };
      const auto widen = [&](bool with_care) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int run = 0; run < kBlockRuns; ++run) {
          const RunBytes first = bytes(0, run), second = bytes(1, run);
          // Where widening can put any two values side by side, it transposes them for nothing.
          if constexpr (Tile::kRowsTogether == 2 && (kFp8Bytes || Element::dtype == DType::bfloat16)) {
            if (!kFp8Bytes || !with_care) {
              const Run lows = dequantize(Format, run, first), highs = dequantize(Format, run, second);
              tile.store_pairs(pair() + i * kPairStep / 2, first_run() + run, [&](int c) HRX_INLINE_LAMBDA {
                return kFp8Bytes
                           ? widen_fp8_pair<Element>(first.words[c / 4], c % 4, second.words[c / 4], c % 4)
                           : pack_pair<Element>(lows.value[c], highs.value[c]);
              });
              continue;
            }
          }
          Chunk rows[2];
          HRX_UNROLL
          for (int r = 0; r < 2; ++r)
            dequantize_to<Element>(rows[r], Format, run, r ? second : first, with_care);
          store(tile, i, run, rows);
        }
      };
      bool careful = false;
      HRX_UNROLL
      for (int run = 0; run < 2 * kBlockRuns; ++run)
        careful |= needs_care<Element>(Format, bytes(run % 2, run / 2));
      if (HRX_RARELY(careful)) {
        HRX_SIDE_PATH("fp8 NaN or large scales");
        widen(true);
      } else {
        widen(false);
      }
    }
  }

  template <class Tile>
  HRX_DEVICE void finish_late(const AttentionParams& p, Tile& tile) const {
    HRX_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      Chunk runs[kBlockRuns][2] = {};
      HRX_UNROLL
      for (int index = 0; index < 2 * kBlockRuns; ++index) {
        const u32* held = held_[i][index % 2].raw;
        const char* row = cache(p).data + static_cast<i64>(u64{held[1]} << 32 | held[0]);
        const int run = pinned(first_run()) + index / 2;
        if (!held[2] || run >= live_runs(p)) continue;
        Chunk& chunk = runs[index / 2][index % 2];
        if (format(p) == CacheFormat::plain) {
          copy_chunk(chunk, load_whole(reinterpret_cast<const Chunk*>(row)[run]));
        } else {
          dequantize_to<Element>(chunk, CacheFormat::fp8, run, load_run_bytes(CacheFormat::fp8, row, run));
        }
      }
      HRX_UNROLL
      for (int run = 0; run < kBlockRuns; ++run) store(tile, i, run, runs[run]);
    }
  }

  const bool takes_values_;
  const int way_;
  const u32 read_block_;  // past the end of the rows, the last block is read again
  LooseBlock held_[kPairs][2] = {};
};

}  // namespace hrx::attention
