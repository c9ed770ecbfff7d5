// Brings tiles of a quantised cache into LDS, for waves that share them. The bytes wait in registers and
// become 16-bit values only on their way there.
#pragma once

#include "arch/block_layout.h"
#include "attention/cache_piece.h"

namespace hrx::attention {

// Half of the waves take K and half V, so that each has one format and one array.
template <class Shape>
class QuantizedCopy {
  using Element = typename Shape::Element;
  using Layout = BlockLayout<Shape::kKeys, Shape::kKeyColumns, Shape::kThreads / 2>;
  static constexpr int kBlockRuns = Layout::kBlockRuns, kPairs = Layout::kPairs;
  static_assert(Shape::kKeyColumns == Shape::kValueColumns);

 public:
  struct Tiles {
    RowTile<Element, Shape::kKeys, Shape::kKeyColumns> k;
    BlockColumnTile<Element, Shape::kKeys, Shape::kValueColumns> v;
  };

  HRX_DEVICE explicit QuantizedCopy(const AttentionParams& p)
      : takes_values_(agreed(wave_index()) >= Shape::kWaves / 2), way_(side(p)) {
    HRX_UNROLL
    for (int i = 0; i < kPairs; ++i)
      channels_[i] = side(p).channel_to_read(Layout::block(i) * kBlockChannels);
  }

  // `rows(cache, channels to pass over)` gives a TileCopy's source.
  template <class Rows>
  HRX_DEVICE void start(const AttentionParams& p, Tiles&, const Rows& rows) {
    if (!Layout::has_share()) return;
    const auto source = rows(side(p).rows(), 0);
    way_.start(side(p), [&](const auto& start_piece) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) {
        const int ahead = Layout::rows_ahead(takes_values_, i / 2, i % 2);
        start_piece(blocks_[i / 2][i % 2], source(Layout::first_row(takes_values_), ahead), channels_[i / 2]);
      }
    });
  }

  HRX_DEVICE void finish(const AttentionParams& p, Tiles& tiles) {
    if (!Layout::has_share()) return;
    if constexpr (Layout::kColumnsDiffer) {
      takes_values_ ? finish_in(p, tiles.v) : finish_in(p, tiles.k);
    } else {
      finish_in(p, takes_values_ ? reinterpret_cast<decltype(tiles.k)&>(tiles.v) : tiles.k);
    }
  }

  static HRX_DEVICE const auto& keys(const Tiles& tiles) { return tiles.k; }
  static HRX_DEVICE const auto& values(const Tiles& tiles) { return tiles.v; }

 private:
  HRX_DEVICE CacheSide side(const AttentionParams& p) const { return {p, takes_values_}; }

  template <class Tile>
  HRX_DEVICE void finish_in(const AttentionParams& p, Tile& tile) const {
    way_.finish([&](CacheFormat format) HRX_INLINE_LAMBDA { widen(tile, format); },
                [&](bool plain) HRX_INLINE_LAMBDA { store_late(tile, side(reread(p)), plain); });
  }

  template <class Tile>
  HRX_DEVICE void widen(Tile& tile, CacheFormat format) const {
    HRX_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const auto store = [&](bool with_care) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int run = 0; run < kBlockRuns; ++run) {
          const RunBytes first = blocks_[i][0].run(format, run), second = blocks_[i][1].run(format, run);
          // Where widening can put any two values side by side, it transposes them for nothing.
          if (Tile::kRowsTogether == 2 && widens_any_pair<Element>(format) && !with_care) {
            Layout::store_pairs(tile, i, run, [&](int c) HRX_INLINE_LAMBDA {
              return widen_pair<Element>(format, run, first, c, second, c);
            });
          } else {
            Chunk rows[2];
            dequantize_to<Element>(rows[0], format, run, first, with_care);
            dequantize_to<Element>(rows[1], format, run, second, with_care);
            Layout::store(tile, i, run, rows);
          }
        }
      };
      bool careful = false;
      HRX_UNROLL
      for (int n = 0; n < 2 * kBlockRuns; ++n)
        careful |= needs_care<Element>(format, blocks_[i][n % 2].run(format, n / 2));
      if (HRX_RARELY(careful)) {
        HRX_SIDE_PATH("fp8 NaN or large scales");
        store(true);
      } else {
        store(false);
      }
    }
  }

  template <class Tile>
  HRX_DEVICE void store_late(Tile& tile, const CacheSide& side, bool plain) const {
    HRX_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const auto read = [&](Chunk(&rows)[2], bool as_plain, int run) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int r = 0; r < 2; ++r)
          read_late<Element>(rows[r], side, as_plain, blocks_[i][r].place(),
                             pinned(Layout::first_run(i)) + run);
      };
      if (plain) {
        Chunk runs[kBlockRuns][2];
        HRX_UNROLL
        for (int run = 0; run < kBlockRuns; ++run) read(runs[run], true, run);
        HRX_UNROLL
        for (int run = 0; run < kBlockRuns; ++run) Layout::store(tile, i, run, runs[run]);
        continue;
      }
      HRX_NO_UNROLL  // or the kernel outgrows the reach of RDNA's branches
      for (int run = 0; run < kBlockRuns; ++run) {
        Chunk rows[2];
        read(rows, false, run);
        Layout::store(tile, i, run, rows);
      }
    }
  }

  const bool takes_values_;
  const PieceWay way_;
  u32 channels_[kPairs];
  CachePiece<kBlockChannels> blocks_[kPairs][2] = {};
};

}  // namespace hrx::attention
