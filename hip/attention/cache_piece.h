// Adjacent channels of one row of a quantised cache, between their loads and their widening.
#pragma once

#include "arch/selector.h"
#include "attention/cache_rows.h"
#include "attention/params.h"

namespace hrx::attention {

// K or V. They need not share a format, and one of them may be plain.
struct CacheSide {
  const AttentionParams& p;
  bool of_values;

  HRX_DEVICE const Tensor<4>& rows() const { return of_values ? p.v : p.k; }
  HRX_DEVICE CacheFormat format() const {
    return static_cast<CacheFormat>(of_values ? p.v_format : p.k_format);
  }
  HRX_DEVICE int channels() const { return of_values ? p.out.extent[kChannel] : p.q.extent[kChannel]; }
  // Of both ends of every row.
  HRX_DEVICE u32 alignment() const { return row_alignment(rows()) | rows().extent[kChannel]; }
  HRX_DEVICE bool ends_within_a_chunk() const {
    u32 end = reinterpret_cast<u64>(rows().data) + rows().extent[kChannel] * rows().stride_bytes[kChannel];
    HRX_UNROLL
    for (int axis = 0; axis < kChannel; ++axis)
      end += (rows().extent[axis] - 1) * greater<i64>(rows().stride_bytes[axis], 0);
    return end % kChunkBytes;
  }
  // Past the end of the rows, the last block is read again.
  HRX_DEVICE u32 channel_to_read(u32 channel) const {
    return lesser<u32>(channel / kBlockChannels, greater(channels() - 1, 0) / kBlockChannels) *
               kBlockChannels +
           channel % kBlockChannels;
  }
};

// How one side's pieces are read. Plain rows, and fp8 ones that are not whole aligned blocks, are read late:
// only their place waits.
class PieceWay {
 public:
  enum Way { kQ8, kQ4, kFp8, kOddFp8, kPlain };

  HRX_DEVICE explicit PieceWay(const CacheSide& side, bool any_fp8_waits = false)
      : alignment_(invariant(side.alignment())), way_(Selector::for_loop(way_of(side, any_fp8_waits))) {}

  HRX_DEVICE bool plain() const { return way_ == kPlain; }

  // `for_each(start)` calls `start(piece, its row, its first channel)` for each of the thread's pieces.
  template <class ForEach>
  HRX_DEVICE void start(const CacheSide& side, const ForEach& for_each) const {
    const int way = way_;
    const auto start_live = [&](const auto& load) HRX_INLINE_LAMBDA {
      for_each([&](auto& piece, const SourceRow& row, u32 channel) HRX_INLINE_LAMBDA {
        const u32 zero_levels = way == kQ4 ? 0x88888888 : 0;  // which give +0
        row.live ? load(piece, row, channel) : piece.held.clear(zero_levels);
      });
    };
    if (way_ <= kQ4) {
      HRX_SIDE_PATH("blocks");
      choose_loose_loads(alignment_, [&](bool wide) HRX_INLINE_LAMBDA {
        start_live([&](auto& piece, const SourceRow& row, u32 channel)
                       HRX_INLINE_LAMBDA { piece.start_block(row, channel, way == kQ8 ? 8 : 4, wide); });
      });
    }
    if (way_ == kFp8) {
      HRX_SIDE_PATH("fp8");
      start_live([&](auto& piece, const SourceRow& row, u32 channel)
                     HRX_INLINE_LAMBDA { piece.start_fp8(row.address(channel)); });
    }
    if (way_ >= kOddFp8) {
      HRX_SIDE_PATH("plain or odd rows");
      start_live([&](auto& piece, const SourceRow& row, u32)
                     HRX_INLINE_LAMBDA { piece.keep(RowPlace::of(row, side.rows().data)); });
    }
  }

  // Calls `widen(format)` with a constant, or else `read_late(whether the rows are plain)`.
  template <class Widen, class ReadLate>
  HRX_DEVICE void finish(const Widen& widen, const ReadLate& read_late) const {
    const int way = way_;
    if (way == kQ8) {
      HRX_SIDE_PATH("q8_0");
      widen(CacheFormat::q8_0);
    } else if (way == kQ4) {
      HRX_SIDE_PATH("q4_0");
      widen(CacheFormat::q4_0);
    } else if (way == kFp8) {
      HRX_SIDE_PATH("fp8");
      widen(CacheFormat::fp8);
    } else {
      HRX_SIDE_PATH("plain or odd rows");
      read_late(plain());
    }
  }

 private:
  HRX_DEVICE Way way_of(const CacheSide& side, bool any_fp8_waits) const {
    if (side.format() == CacheFormat::q8_0) return kQ8;
    if (side.format() == CacheFormat::q4_0) return kQ4;
    const bool whole = alignment_ % kChunkBytes == 0 && side.channels() % kBlockChannels == 0;
    return side.format() == CacheFormat::plain ? kPlain : whole || any_fp8_waits ? kFp8 : kOddFp8;
  }

  const int alignment_;
  const Selector way_;
};

// 4 to 32 channels of one block.
template <int Channels>
struct CachePiece {
  static constexpr int kWords = Channels / 4;
  LooseBlock<kWords> held;

  // A whole block has `block_words` after its scale.
  HRX_DEVICE void start_block(const SourceRow& row, u32 channel, int block_words, bool wide) {
    const u32 scale_bytes = channel / kBlockChannels * (2 + 4 * block_words);
    const u32 skipped_bytes = Channels < kBlockChannels ? channel & (4 * block_words - 1) : 0;
    held.start(row, scale_bytes, skipped_bytes, kWords > 4 ? block_words : kWords, wide);
  }

  HRX_DEVICE void start_fp8(const char* address) {
    constexpr int kLoadWords = lesser(kWords, 4);
    struct alignas(4 * kLoadWords) Load {
      u32 word[kLoadWords];
    };
    HRX_UNROLL
    for (int i = 0; i < kWords / kLoadWords; ++i) {
      const Load load = load_whole(reinterpret_cast<const Load*>(address)[i]);
      HRX_UNROLL
      for (int word = 0; word < kLoadWords; ++word) held.raw[i * kLoadWords + word] = load.word[word];
    }
  }

  HRX_DEVICE void keep(RowPlace place) { held.raw[0] = place.bits, held.raw[1] = place.bits >> 32; }
  HRX_DEVICE RowPlace place() const { return {u64{held.raw[1]} << 32 | held.raw[0]}; }

  HRX_DEVICE RunBytes run(CacheFormat format, int index) const {
    const int words = format == CacheFormat::q4_0 ? lesser(kWords, 4) : kWords;
    const int first = 2 * index % words, second = (2 * index + 1) % words;
    if (format == CacheFormat::fp8) return {{held.raw[first], held.raw[second]}, 0};
    return {{held.word(first), held.word(second)}, held.scale()};
  }
};

// One run of a row that is plain, or else fp8.
template <class Element>
HRX_DEVICE void read_late(Chunk& to, const CacheSide& side, bool plain, RowPlace place, int run) {
  copy_chunk(to, {});
  if (!place.live() || run * kChunkSize >= side.channels()) return;
  const char* row = place.address(side.rows().data);
  if (plain) return copy_chunk(to, load_whole(at<Chunk>(row + run * kChunkBytes)));
  const u64 bytes = load_loose(row + run * kChunkSize);
  const RunBytes words = {{static_cast<u32>(bytes), static_cast<u32>(bytes >> 32)}, 0};
  dequantize_to<Element>(to, CacheFormat::fp8, 0, words, true);
}

}  // namespace hrx::attention
