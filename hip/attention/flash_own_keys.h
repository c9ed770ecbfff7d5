// Where no two waves need the same bytes of a quantised cache, as in decode, each reads its own and widens
// them straight into its operands. It then waits for no other wave.
//
// A product takes its terms in any order, and gives its columns in any. So a lane takes adjacent channels,
// and the queries and the results are put in the order that follows.
#pragma once

#include "arch/roles.h"
#include "arch/wave_operands.h"
#include "attention/own_rows.h"

namespace hrx::attention {

// A lane has kChannels of each of kRows of the wave's 16 keys.
template <class Shape, bool OfValues>
struct Dealing {
  using Element = typename Shape::Element;
  static constexpr bool kOfValues = OfValues;
  static constexpr int kWaves = Shape::kWaves;
  static constexpr int kHeadChannels = Shape::kHeadDim, kWaveChannels = Shape::kWaveDepth;
  static constexpr int kTiles = Shape::kDepthTiles;
  static constexpr int kRows = OfValues ? kShareTerms : kRowSlots, kChannels = kTiles * kChunkSize / kRows;
  static constexpr int kRuns = ceil_div(kChannels, kChunkSize);
  using Runs = Chunk[kRows][kRuns];

  static HRX_DEVICE int key(int lane, int row) {
    return OfValues ? share_term(place_in_row(lane), row) : accumulator_row(lane, row);
  }
  static HRX_DEVICE u32 wave_channel() { return Shape::first_channel(); }
  // The lane's first, past the wave's.
  static HRX_DEVICE u32 channel() {
    return OfValues ? first_channel_of(accumulator_row(lane_index(), 0))
                    : place_in_row(lane_index()) * kChannels;
  }

  // One column of each of the wave's tiles of values holds adjacent channels.
  static HRX_DEVICE u32 first_channel_of(u32 column) { return row_by_shares(column) * kTiles; }
  // For the dealing of K.
  static HRX_DEVICE u32 column_of_query(u32 channel) {
    return channel / kWaveChannels * kWaveChannels + channel % kChannels / kShareTerms * kTileSize +
           share_term(channel % kWaveChannels / kChannels, channel % kShareTerms);
  }
};

// A wave's part of K or of V. Bytes that wait in registers are widened to make room for the next; those in
// LDS, only when their product begins.
template <class Shape, bool OfValues>
class OwnTile {
  using Deal = Dealing<Shape, OfValues>;
  using Element = typename Shape::Element;
  using Operands = WaveOperands<Element, Deal::kTiles, Shape::kWaves>;
  using Runs = typename Deal::Runs;

 public:
  struct Shared : OwnRows<Deal>::Shared, Operands::Shared {};

  HRX_DEVICE explicit OwnTile(const AttentionParams& p) : p_(p), rows_({p, OfValues}) {}

  HRX_DEVICE void prepare(Shared& shared) const { rows_.prepare({p_, OfValues}, shared); }
  template <class Source>
  HRX_DEVICE void start(const AttentionParams& p, Shared& shared, const Source& source) {
    rows_.start({p, OfValues}, shared, source);
  }
  HRX_DEVICE void finish(Shared& shared) {
    if constexpr (kCopiesWaitInRegisters) widen(shared);
  }

  HRX_DEVICE void read_tails(Shared& shared) const { rows_.read_tails(shared); }

  // Serves a product as a tile in LDS would, if that takes the operands in order.
  struct View {
    OwnTile& tile;
    Shared& shared;

    HRX_DEVICE Operand<Element> right_operand(int, u32 first_column) const {
      const int index = first_column / kTileSize % Deal::kTiles;
      if (!kCopiesWaitInRegisters && index == 0) tile.widen(shared);
      return tile.operands_.operand(shared, index);
    }
  };

 private:
  HRX_DEVICE void widen(Shared& shared) {
    rows_.read(
        p_, shared,
        [&](CacheFormat format, const auto& bytes) HRX_INLINE_LAMBDA { widen(shared, format, bytes); },
        [&](const Runs& runs) HRX_INLINE_LAMBDA { take(shared, runs); });
  }

  // `pair(row, channel, other row, other channel)` gives two of the lane's values in a word.
  template <class Pair>
  HRX_DEVICE void fill(Shared& shared, const Pair& pair) {
    HRX_UNROLL
    for (int tile = 0; tile < Deal::kTiles; ++tile) {
      Chunk share;
      HRX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int slot = 2 * i / kShareTerms, term = 2 * i % kShareTerms;
        const int channel = OfValues ? slot * Deal::kTiles + tile : tile * kShareTerms + term;
        share.word[i] =
            OfValues ? pair(term, channel, term + 1, channel) : pair(slot, channel, slot, channel + 1);
      }
      operands_.set_share(shared, tile, share);
    }
  }

  HRX_DEVICE void take(Shared& shared, const Runs& runs) {
    fill(shared, [&](int row, int channel, int other_row, int) HRX_INLINE_LAMBDA {
      const auto word = [&](int r) HRX_INLINE_LAMBDA { return runs[r][channel / 8].word[channel % 8 / 2]; };
      return OfValues ? (channel % 2 ? high_halves : low_halves)(word(row), word(other_row)) : word(row);
    });
  }

  template <class Bytes>
  HRX_DEVICE void widen(Shared& shared, CacheFormat format, const Bytes& bytes) {
    constexpr int kAllRuns = Deal::kRows * Deal::kRuns;
    bool careful = false;
    HRX_UNROLL
    for (int i = 0; i < kAllRuns; ++i)
      careful |= needs_care<Element>(format, bytes(i / Deal::kRuns, i % Deal::kRuns));
    careful = may_need_care<Element>(format) && wave_any(careful);
    if (widens_any_pair<Element>(format)) {
      fill(shared, [&](int row, int channel, int other_row, int other_channel) HRX_INLINE_LAMBDA {
        const int run = channel / kChunkSize;
        return widen_pair<Element, kTruncatingIsCheaper>(format, first_run_ + run, bytes(row, run),
                                                         channel % kChunkSize, bytes(other_row, run),
                                                         other_channel % kChunkSize);
      });
    } else {
      Runs runs;
      HRX_UNROLL
      for (int i = 0; i < kAllRuns; ++i) {
        const int row = i / Deal::kRuns, run = i % Deal::kRuns;
        dequantize_to<Element>(runs[row][run], format, first_run_ + run, bytes(row, run), false);
      }
      take(shared, runs);
    }
    if (HRX_RARELY(careful)) {
      HRX_SIDE_PATH("fp8 NaN or large scales");
      HRX_UNROLL
      for (int tile = 0; tile < Deal::kTiles; ++tile) {
        Chunk share = operands_.share(shared, tile);
        HRX_UNROLL
        for (u32& pair : share.word) take_care<Element>(pair, format);
        operands_.set_share(shared, tile, share);
      }
    }
  }

  const AttentionParams& p_;
  // In its block, as far as that says which of q4_0's nibbles are the lane's.
  const int first_run_ = Deal::kChannels < kBlockChannels ? kept(Deal::channel() / 16 % 2 * 2) : 0;
  OwnRows<Deal> rows_;
  Operands operands_;
};

// As QuantizedCopy.
template <class Shape>
class OwnCopy {
  using Keys = OwnTile<Shape, false>;
  using Values = OwnTile<Shape, true>;
  static_assert(Shape::kRowWaves == 1 && Shape::kKeySteps == 1 && Shape::kKeyTiles == 1 &&
                Shape::kHeadDim == Shape::kValueDim && Shape::kWaveDepth <= 128);

 public:
  struct Tiles {
    typename Keys::Shared k;
    typename Values::Shared v;
  };

  HRX_DEVICE explicit OwnCopy(const AttentionParams& p)
      : k_(p), v_(p), late_tails_(!kCopiesWaitInRegisters && invariant(tails_are_late(p))) {}

  // Once for each buffer.
  HRX_DEVICE void prepare(Tiles& tiles) const { k_.prepare(tiles.k); }

  template <class Rows>
  HRX_DEVICE void start(const AttentionParams& p, Tiles& tiles, const Rows& rows) {
    k_.start(p, tiles.k, rows(p.k, 0));
    v_.start(p, tiles.v, rows(p.v, 0));
  }
  HRX_DEVICE void finish(const AttentionParams&, Tiles& tiles) {
    k_.finish(tiles.k);
    v_.finish(tiles.v);
  }

  // After finish(). The `first` turn publishes the queries too.
  HRX_DEVICE void publish(Tiles& tiles, bool first, bool filled) const {
    if (!HRX_RARELY(first | late_tails_)) return publish_copies_in_wave();
    publish_copies();
    if constexpr (!kCopiesWaitInRegisters) {
      if (late_tails_ && filled) k_.read_tails(tiles.k), v_.read_tails(tiles.v);
      wave_barrier();
    }
  }

  HRX_DEVICE typename Keys::View keys(Tiles& tiles) { return {k_, tiles.k}; }
  HRX_DEVICE typename Values::View values(Tiles& tiles) { return {v_, tiles.v}; }

 private:
  Keys k_;
  Values v_;
  const bool late_tails_;
};

}  // namespace hrx::attention
