// Brings tiles of a quantised cache into LDS. The bytes wait in registers and become 16-bit values only on
// their way to LDS. K and V need not share a format, and one of them may be plain.
#pragma once

#include "arch/block_layout.h"
#include "arch/selector.h"
#include "attention/cache_rows.h"

namespace hrx::attention {

// Half of the waves take K and half V, so that each has one format and one array.
template <class Shape>
class QuantizedCopy {
 public:
  HRX_DEVICE explicit QuantizedCopy(const AttentionParams& p)
      : takes_values_(agreed(wave_index()) >= Shape::kWaves / 2),
        row_alignment_(invariant(row_alignment(p))),
        way_(Selector::for_loop(way_of(p))),
        read_blocks_(live_runs(p)) {}

  // `rows(cache, channels to pass over)` gives a TileCopy's source.
  template <class Tiles, class Rows>
  HRX_DEVICE void start(const AttentionParams& p, Tiles&, const Rows& rows) {
    if (!Layout::has_share()) return;
    const int way = way_;
    const auto source = rows(cache(p), 0);
    const auto for_each_row = [&](const auto& load) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i) {
        const SourceRow row =
            source(Layout::first_row(takes_values_), Layout::rows_ahead(takes_values_, i / 2, i % 2));
        LooseBlock& held = held_[i / 2][i % 2];
        const u32 zero_levels = way == kQ4 ? 0x88888888 : 0;  // which give +0
        row.live ? load(held, row, read_blocks_.of_pair[i / 2]) : held.clear(zero_levels);
      }
    };
    if (way_ <= kQ4) {
      HRX_SIDE_PATH("blocks");
      const int words = way == kQ8 ? 8 : 4;
      LooseBlock::choose_loads(row_alignment_, [&](bool wide) HRX_INLINE_LAMBDA {
        for_each_row([&](LooseBlock& held, const SourceRow& row, u32 block)
                         HRX_INLINE_LAMBDA { held.start(row, block * (2 + 4 * words), words, wide); });
      });
    }
    if (way_ == kFp8) {
      HRX_SIDE_PATH("fp8");
      for_each_row([&](LooseBlock& held, const SourceRow& row, u32 block) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Chunk bytes =
              load_whole(reinterpret_cast<const Chunk*>(row.address(block * kBlockChannels))[half]);
          HRX_UNROLL
          for (int i = 0; i < 4; ++i) held.raw[4 * half + i] = bytes.word[i];
        }
      });
    }
    if (way_ >= kOddFp8) {
      HRX_SIDE_PATH("plain or odd rows");
      for_each_row([&](LooseBlock& held, const SourceRow& row, u32) HRX_INLINE_LAMBDA {
        const u64 place = row.address() - cache(p).data;
        held.raw[0] = place, held.raw[1] = place >> 32, held.raw[2] = true;
      });
    }
  }

  template <class Tiles>
  HRX_DEVICE void finish(const AttentionParams& p, Tiles& tiles) {
    if (!Layout::has_share()) return;
    if constexpr (Layout::kColumnsDiffer) {
      takes_values_ ? finish_in(p, tiles.v) : finish_in(p, tiles.k);
    } else {
      finish_in(p, takes_values_ ? reinterpret_cast<decltype(tiles.k)&>(tiles.v) : tiles.k);
    }
  }

 private:
  using Element = typename Shape::Element;
  using Layout = BlockLayout<Shape::kKeys, Shape::kKeyColumns, Shape::kThreads / 2>;
  static constexpr int kBlockRuns = Layout::kBlockRuns, kPairs = Layout::kPairs;
  static_assert(Shape::kKeyColumns == Shape::kValueColumns);

  // Plain rows, and fp8 ones that are not whole aligned blocks, are read late: only their place waits.
  enum Way { kQ8, kQ4, kFp8, kOddFp8, kPlain };

  HRX_DEVICE const Tensor<4>& cache(const AttentionParams& p) const { return takes_values_ ? p.v : p.k; }
  HRX_DEVICE CacheFormat format(const AttentionParams& p) const {
    return static_cast<CacheFormat>(takes_values_ ? p.v_format : p.k_format);
  }
  HRX_DEVICE int live_runs(const AttentionParams& p) const {
    return (takes_values_ ? p.out.extent[kChannel] : p.q.extent[kChannel]) / kChunkSize;
  }
  // A multiple of each power of two that divides the address and the bytes of every quantised row.
  HRX_DEVICE u32 row_alignment(const AttentionParams& p) const {
    const Tensor<4>& rows = cache(p);
    return reinterpret_cast<u64>(rows.data) | rows.stride_bytes[kBatch] | rows.stride_bytes[kToken] |
           rows.stride_bytes[kHead] | rows.extent[kChannel];
  }
  HRX_DEVICE Way way_of(const AttentionParams& p) const {
    if (format(p) == CacheFormat::q8_0) return kQ8;
    if (format(p) == CacheFormat::q4_0) return kQ4;
    const bool whole = row_alignment_ % kChunkBytes == 0 && live_runs(p) % kBlockRuns == 0;
    return format(p) == CacheFormat::plain ? kPlain : whole ? kFp8 : kOddFp8;
  }

  template <class Tile>
  HRX_DEVICE void finish_in(const AttentionParams& p, Tile& tile) const {
    const int way = way_;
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
        return {{held.word(2 * run % kWords), held.word(2 * run % kWords + 1)}, held.scale()};
      };
      const auto widen = [&](bool with_care) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int run = 0; run < kBlockRuns; ++run) {
          const RunBytes first = bytes(0, run), second = bytes(1, run);
          // Where widening can put any two values side by side, it transposes them for nothing.
          if (Tile::kRowsTogether == 2 && (kFp8Bytes || Element::dtype == DType::bfloat16) && !with_care) {
            const Run lows = dequantize(Format, run, first), highs = dequantize(Format, run, second);
            Layout::store_pairs(tile, i, run, [&](int c) HRX_INLINE_LAMBDA {
              return kFp8Bytes
                         ? widen_fp8_pair<Element>(first.words[c / 4], c % 4, second.words[c / 4], c % 4)
                         : pack_pair<Element>(lows.value[c], highs.value[c]);
            });
          } else {
            Chunk rows[2];
            dequantize_to<Element>(rows[0], Format, run, first, with_care);
            dequantize_to<Element>(rows[1], Format, run, second, with_care);
            Layout::store(tile, i, run, rows);
          }
        }
      };
      bool careful = false;
      HRX_UNROLL
      for (int n = 0; n < 2 * kBlockRuns; ++n) careful |= needs_care<Element>(Format, bytes(n % 2, n / 2));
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
    const auto read = [&](Chunk(&rows)[2], int pair, int run, const auto& read_run) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int r = 0; r < 2; ++r) {
        const auto& place = held_[pair][r].raw;
        const char* row = cache(p).data + static_cast<i64>(u64{place[1]} << 32 | place[0]);
        const int in_row = pinned(Layout::first_run(pair)) + run;
        if (place[2] && in_row < live_runs(p)) read_run(rows[r], row, in_row);
      }
    };
    HRX_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      if (way_ == kPlain) {
        Chunk runs[kBlockRuns][2] = {};
        HRX_UNROLL
        for (int run = 0; run < kBlockRuns; ++run) {
          read(runs[run], i, run, [](Chunk& to, const char* row, int in_row) HRX_INLINE_LAMBDA {
            copy_chunk(to, load_whole(at<Chunk>(row + in_row * kChunkBytes)));
          });
        }
        HRX_UNROLL
        for (int run = 0; run < kBlockRuns; ++run) Layout::store(tile, i, run, runs[run]);
        continue;
      }
      HRX_NO_UNROLL  // or the kernel outgrows the reach of RDNA's branches
      for (int run = 0; run < kBlockRuns; ++run) {
        Chunk rows[2] = {};
        read(rows, i, run, [](Chunk& to, const char* row, int in_row) HRX_INLINE_LAMBDA {
          const u64 bytes = load_loose(row + in_row * kChunkSize);
          to.word[0] = bytes, to.word[1] = bytes >> 32;
        });
        HRX_UNROLL
        for (Chunk& to : rows) dequantize_to<Element>(to, CacheFormat::fp8, 0, {{to.word[0], to.word[1]}, 0});
        Layout::store(tile, i, run, rows);
      }
    }
  }

  const bool takes_values_;
  const int row_alignment_;
  const Selector way_;
  const typename Layout::ReadBlocks read_blocks_;
  LooseBlock held_[kPairs][2] = {};
};

}  // namespace hrx::attention
