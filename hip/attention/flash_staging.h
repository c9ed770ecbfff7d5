// Brings K and V tiles into LDS: from adjacent or scattered rows, as they are or out of a quantised format.
#pragma once

#include "attention/cache_rows.h"
#include "attention/flash_shape.h"
#include "attention/key_walk.h"

namespace hrx::attention {

template <class Tile, class Shape, bool Quantized = Shape::kQuantized>
struct CacheCopy {
  TileCopy<Tile, Shape::kThreads> copy;

  template <class Source>
  HRX_DEVICE void start(Tile& tile, int, const Source& source, int live_chunks) {
    copy.start(tile, source, live_chunks);
  }
  HRX_DEVICE void finish(Tile& tile, int) const { copy.finish(tile); }
};

// The bytes wait in registers and become 16-bit values only in LDS. K and V need not share a format.
template <class Tile, class Shape>
struct CacheCopy<Tile, Shape, true> {
  using Element = typename Shape::Element;
  static constexpr int kScaleWord = 4;
  struct Held {
    u32 word[5];
  };
  RegisterStage<Tile, Shape::kThreads, Held> stage;

  template <class Source>
  HRX_DEVICE void start(Tile&, int format_number, const Source& source, int live_chunks) {
    const auto format = static_cast<CacheFormat>(format_number);
    if (format == CacheFormat::plain) {
      stage.start(source, live_chunks, [](Held& held, const char* row, int chunk) HRX_INLINE_LAMBDA {
        const Chunk& values = *reinterpret_cast<const Chunk*>(row + chunk * kChunkBytes);
        HRX_UNROLL
        for (int i = 0; i < 4; ++i) held.word[i] = values.word[i];
      });
    } else {
      // Blocks are aligned to two bytes and no more.
      stage.start(source, live_chunks, [format](Held& held, const char* row, int chunk) HRX_INLINE_LAMBDA {
        const RunPlace place = place_run(format, chunk);
        HRX_UNROLL
        for (int i = 0; i < 4; ++i) held.word[i] = at<u16>(row + place.first_byte + 2 * i);
        held.word[kScaleWord] = at<u16>(row + place.scale_byte);
      });
    }
  }

  HRX_DEVICE void finish(Tile& tile, int format_number) const {
    const auto format = static_cast<CacheFormat>(format_number);
    if (format == CacheFormat::q8_0) {
      finish_as<CacheFormat::q8_0>(tile);
    } else if (format == CacheFormat::q4_0) {
      finish_as<CacheFormat::q4_0>(tile);
    } else if (format == CacheFormat::fp8) {
      finish_as<CacheFormat::fp8>(tile);
    } else {
      stage.finish(tile, [](Chunk& to, const Held& held, int) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int i = 0; i < 4; ++i) to.word[i] = held.word[i];
      });
    }
  }

  template <CacheFormat Format>
  HRX_DEVICE void finish_as(Tile& tile) const {
    stage.finish(tile, [](Chunk& to, const Held& held, int chunk) HRX_INLINE_LAMBDA {
      Run run = dequantize(Format, chunk, {held.word[0], held.word[1], held.word[2], held.word[3]},
                           held.word[kScaleWord]);
      // A block of float16 values can round past the largest one; an Inf would reach rows that do not see it.
      if constexpr (Element::dtype == DType::float16 && Format != CacheFormat::fp8) {
        HRX_UNROLL
        for (float& x : run.value) x = magnitude(x) > 65504 ? (x < 0 ? -65504.f : 65504.f) : x;
      }
      HRX_UNROLL
      for (int i = 0; i < 4; ++i) to.word[i] = pack_pair<Element>(run.value[2 * i], run.value[2 * i + 1]);
    });
  }
};

template <class Shape, bool ValuesInKeys = Shape::kValuesInKeys>
struct KeyValueTiles {
  RowTile<Shape::kKeys, Shape::kHeadDim> k;
  ColumnTile<Shape::kKeys, Shape::kValueDim> v;

  HRX_DEVICE const auto& values() const { return v; }
};

template <class Shape>
struct KeyValueTiles<Shape, true> {
  DualTile<Shape::kKeys, Shape::kHeadDim, Shape::kValueDim> k;

  HRX_DEVICE const auto& values() const { return k.columns(); }
};

template <class Shape>
class KeyValueStage {
 public:
  using Tiles = KeyValueTiles<Shape>;

  HRX_DEVICE KeyValueStage(const AttentionParams& p, const Work& work)
      : k_head_(locate(p.k, 0, 0, work.kv_head)),
        v_head_(locate(p.v, 0, 0, work.kv_head)),
        first_key_{work.sequence.batch, work.sequence.kv_start} {}

  // When `Scanned`, `places` says where the tile's keys lie; otherwise they are adjacent.
  template <bool Scanned>
  HRX_DEVICE void start(const AttentionParams& p, const KeyTile& tile, const KeyPlace* places, Tiles& tiles) {
    constexpr int kKeyChunks = Shape::kHeadDim / kChunkSize, kValueChunks = Shape::kValueDim / kChunkSize;
    constexpr u64 kAllLive = KeyWalk<Shape::kKeys, Shape::kThreads>::kAllLive;
    const int k_chunks = p.q.extent[kChannel] / kChunkSize, v_chunks = p.out.extent[kChannel] / kChunkSize;
    if (!Shape::kQuantized && tile.live == kAllLive && k_chunks == kKeyChunks && v_chunks == kValueChunks) {
      start_rows<Scanned, true>(p, tile, places, tiles, kKeyChunks, kValueChunks);
    } else {
      start_rows<Scanned, false>(p, tile, places, tiles, k_chunks, v_chunks);
    }
  }

  HRX_DEVICE void finish(const AttentionParams& p, Tiles& tiles) const {
    k_copy_.finish(tiles.k, p.k_format);
    if constexpr (!Shape::kValuesInKeys) v_copy_.finish(tiles.v, p.v_format);
  }

 private:
  template <bool Scanned, bool AllLive>
  HRX_DEVICE void start_rows(const AttentionParams& p, const KeyTile& tile, const KeyPlace* places,
                             Tiles& tiles, int k_chunks, int v_chunks) {
    const auto rows = [&](const Tensor<4>& cache, const char* head) HRX_INLINE_LAMBDA {
      const i64 batch_stride_bytes = cache.stride_bytes[kBatch],
                token_stride_bytes = cache.stride_bytes[kToken];
      const char* first = head + first_key_.page_or_batch * batch_stride_bytes +
                          (first_key_.token + tile.first_slot) * token_stride_bytes;
      return [=, live = tile.live](int row, int ahead) HRX_INLINE_LAMBDA {
        const KeyPlace place = Scanned ? places[row + ahead] : KeyPlace{};
        return SourceRow{
            Scanned ? head + place.page_or_batch * batch_stride_bytes + place.token * token_stride_bytes
                    : first + row * token_stride_bytes + ahead * token_stride_bytes,
            AllLive || (live >> row >> ahead & 1)};
      };
    };
    k_copy_.start(tiles.k, p.k_format, rows(p.k, k_head_), k_chunks);
    if constexpr (!Shape::kValuesInKeys) v_copy_.start(tiles.v, p.v_format, rows(p.v, v_head_), v_chunks);
  }

  const char* k_head_;
  const char* v_head_;
  KeyPlace first_key_;
  CacheCopy<decltype(Tiles::k), Shape> k_copy_;
  CacheCopy<ColumnTile<Shape::kKeys, Shape::kValueDim>, Shape> v_copy_;
};

}  // namespace hrx::attention
