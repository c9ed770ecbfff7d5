// Brings a tile of a quantised cache into LDS. The bytes wait in registers and become 16-bit values only on
// their way to LDS. K and V need not share a format, and one of them may be plain.
#pragma once

#include "attention/cache_rows.h"

namespace hrx::attention {

// A lane takes two runs of a row, which every quantised format keeps within 16 adjacent bytes. A wave takes
// patches of 8 rows (or pairs of rows, if the tile stores pairs) by 64 channels. Where there are fewer
// patches than waves, the first waves take them, or with `FromLast` the last.
template <class Tile, class Shape, bool FromLast>
class QuantizedCopy {
 public:
  // `source` is as for TileCopy.
  template <class Source>
  HRX_DEVICE void start(Tile&, int format_number, const Source& source, int live_chunks) {
    const auto format = static_cast<CacheFormat>(pinned_uniform(format_number));
    HRX_UNROLL
    for (int i = 0; i < kPasses * kTogether; ++i) {
      HRX_UNROLL
      for (u32& word : held_[i / kTogether][i % kTogether]) word = 0;
    }
    const auto for_each_live = [&](const auto& load) HRX_INLINE_LAMBDA {
      for_each_patch([&](int pass, int group, int run) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int r = 0; r < kTogether; ++r) {
          const SourceRow row = source(group * kTogether, r);
          if (row.live && run < live_chunks) load(held_[pass][r], row.address, run);
        }
      });
    };
    if (format == CacheFormat::q8_0 || format == CacheFormat::q4_0) {
      HRX_SIDE_PATH("blocks");
      for_each_live([&](Held& held, const char* row, int run) HRX_INLINE_LAMBDA {
        const RunPlace place = place_run(format, run);
        start_loose_load<4>(held, row + place.first_byte);
        held[kScaleWord] = load_whole(*reinterpret_cast<const u16*>(row + place.scale_byte));
      });
      return;
    }
    if (format == CacheFormat::fp8 && live_chunks % 2 == 0) {
      HRX_SIDE_PATH("fp8");
      for_each_live([&](Held& held, const char* row, int run)
                        HRX_INLINE_LAMBDA { start_likely_aligned_load(held, row + run * kChunkSize); });
      return;
    }
    HRX_SIDE_PATH("plain or odd rows");
    // Only plain and fp8 rows can end on half of a lane's share.
    for_each_live([&](Held& held, const char* row, int run) HRX_INLINE_LAMBDA {
      const bool both = run + 1 < live_chunks;
      if (format == CacheFormat::plain) {
        load_plain(held, row, run);
        if (both) load_plain(held + 4, row, run + 1);
      } else if (both) {
        start_loose_load<4>(held, row + run * kChunkSize);
      } else {
        start_loose_load<2>(held, row + run * kChunkSize);
      }
    });
  }

  HRX_DEVICE void finish(Tile& tile, int format_number) const {
    const auto format = static_cast<CacheFormat>(pinned_uniform(format_number));
    if (format == CacheFormat::q8_0) {
      HRX_SIDE_PATH("q8_0");
      finish_as<CacheFormat::q8_0>(tile);
    } else {
      if (format == CacheFormat::q4_0) {
        HRX_SIDE_PATH("q4_0");
        finish_as<CacheFormat::q4_0>(tile);
      } else if (format == CacheFormat::fp8) {
        HRX_SIDE_PATH("fp8");
        finish_as<CacheFormat::fp8>(tile);
      } else {
        HRX_SIDE_PATH("plain or odd rows");
        finish_as<CacheFormat::plain>(tile);
      }
    }
  }

 private:
  using Element = typename Shape::Element;
  using Held = u32[8];  // two plain chunks, or a loose load and the scale
  static constexpr int kScaleWord = kLooseWords;
  static constexpr int kTogether = Tile::kRowsTogether;
  static constexpr int kRowPatches = Tile::kChunks / 8;
  static constexpr int kPatches = Tile::kRows / kTogether / 8 * kRowPatches;
  static constexpr int kPasses = (kPatches + Shape::kWaves - 1) / Shape::kWaves;
  static_assert(kPatches < Shape::kWaves || kPatches % Shape::kWaves == 0);

  // Eight neighbouring lanes store at once. Their second four lie four rows down and store their odd run
  // first, which keeps the eight on different banks on every target.
  static HRX_DEVICE u32 odd_run_first() { return static_cast<u32>(lane_index()) / 4 % 2; }

  // Calls `body(pass, row or pair of rows, even run)` for each of this lane's shares.
  template <class Body>
  static HRX_DEVICE void for_each_patch(const Body& body) {
    const u32 lane = lane_index(), wave = FromLast ? Shape::kWaves - 1 - wave_index() : wave_index();
    if (kPatches < Shape::kWaves && wave >= kPatches) return;
    HRX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 patch = wave * kPasses + pass;
      body(pass, patch / kRowPatches * 8 + odd_run_first() * 4 + lane / 8,
           patch % kRowPatches * 8 + lane % 4 * 2);
    }
  }

  static HRX_DEVICE void load_plain(u32* words, const char* row, int run) {
    const Chunk values = load_whole(*reinterpret_cast<const Chunk*>(row + run * kChunkBytes));
    HRX_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = values.word[i];
  }

  template <CacheFormat Format>
  HRX_DEVICE void finish_as(Tile& tile) const {
    for_each_patch([&](int pass, int group, int run) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (u32 turn = 0; turn < 2; ++turn) {
        const bool odd = turn ^ odd_run_first();
        Chunk rows[kTogether];
        HRX_UNROLL
        for (int r = 0; r < kTogether; ++r) convert<Format>(rows[r], held_[pass][r], run, odd);
        tile.store(group, run + odd, rows);
      }
    });
  }

  template <CacheFormat Format>
  static HRX_DEVICE void convert(Chunk& to, const Held& held, int run, bool odd) {
    if constexpr (Format == CacheFormat::plain) {
      HRX_UNROLL
      for (int i = 0; i < 4; ++i) to.word[i] = either(odd, held[i], held[4 + i]);
    } else {
      const u32 words[] = {either(odd, loose_word(held, 0), loose_word(held, 2)),
                           either(odd, loose_word(held, 1), loose_word(held, 3))};
      dequantize_to<Element>(to, Format, run, words, held[kScaleWord]);
    }
  }

  // By value: a choice between two elements would be a run-time index into registers.
  static HRX_DEVICE u32 either(bool odd, u32 of_even, u32 of_odd) { return odd ? of_odd : of_even; }

  Held held_[kPasses][kTogether];
};

}  // namespace hrx::attention
