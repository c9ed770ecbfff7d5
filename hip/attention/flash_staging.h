// Brings K and V into LDS tile by tile: from adjacent or scattered rows, as they are or out of a quantised
// format.
#pragma once

#include "attention/flash_quantized.h"
#include "attention/flash_shape.h"
#include "attention/key_walk.h"

namespace hrx::attention {

template <class Shape, bool ValuesInKeys = Shape::kValuesInKeys>
struct KeyValueTiles {
  using Element = typename Shape::Element;
  RowTile<Element, Shape::kKeys, Shape::kKeyColumns> k;
  Either<Shape::kQuantized, BlockColumnTile<Element, Shape::kKeys, Shape::kValueColumns>,
         ColumnTile<Element, Shape::kKeys, Shape::kValueColumns>>
      v;

  HRX_DEVICE const auto& values() const { return v; }
};

template <class Shape>
struct KeyValueTiles<Shape, true> {
  DualTile<typename Shape::Element, Shape::kKeys, Shape::kKeyColumns, Shape::kValueColumns> k;

  HRX_DEVICE const auto& values() const { return k.columns(); }
};

// As QuantizedCopy, for a 16-bit cache.
template <class Shape>
class PlainCopy {
  using Tiles = KeyValueTiles<Shape>;

 public:
  HRX_DEVICE explicit PlainCopy(const AttentionParams&) {}

  template <class Rows>
  HRX_DEVICE void start(const AttentionParams& p, Tiles& tiles, const Rows& rows) {
    const int first = Shape::first_launch_channel(p);
    const auto keys = k_.locate(rows(p.k, 0));
    const auto values = v_.locate(rows(p.v, first));
    k_.template start<Padding::finite>(tiles.k, keys, live_chunks(p.q.extent[kChannel]));
    if constexpr (!Shape::kValuesInKeys)
      v_.template start<Padding::finite>(tiles.v, values, live_chunks(p.out.extent[kChannel] - first));
  }

  HRX_DEVICE void finish(const AttentionParams&, Tiles& tiles) const {
    k_.finish(tiles.k);
    if constexpr (!Shape::kValuesInKeys) v_.finish(tiles.v);
  }

 private:
  static HRX_DEVICE int live_chunks(u32 channels) { return greater<int>(channels / kChunkSize, 1); }

  TileCopy<decltype(Tiles::k), Shape::kThreads> k_;
  TileCopy<ColumnTile<typename Shape::Element, Shape::kKeys, Shape::kValueColumns>, Shape::kThreads> v_;
};

template <class Shape>
class KeyStream {
  using Tiles = KeyValueTiles<Shape>;
  static constexpr bool kTakesPieces = !Shape::kQuantized && !Shape::kTakesLists;  // of a repacked cache

 public:
  using Buffers = Tiles[Shape::kStages];

  HRX_DEVICE KeyStream(const AttentionParams& p, const Work& work, Buffers& buffers, KeyScan& scan)
      : p_(p), work_(work), buffers_(buffers), scan_(scan), copy_(reread(p)), walk_(p, work) {}

  // Calls `body(tile, k, v)` for each tile that some row sees. The next one is in flight meanwhile.
  template <class Body>
  HRX_DEVICE void for_each_tile(const Body& body) {
    // With one buffer a tile can be in flight only in registers.
    constexpr bool kStartsEarly = Shape::kStages > 1 || Shape::kQuantized || kCopiesWaitInRegisters;
    const auto whole_kind = Selector::for_loop(kind_of_whole_tiles(p_));
    KeyTile current = {};
    int buffer = 0;
    do {
      const KeyTile next = walk_.next(p_, work_, scan_);
      const int next_buffer = (buffer ^ 1) & (Shape::kStages - 1);
      Tiles& filling = buffers_[next_buffer];
      if (kStartsEarly) start(next, whole_kind, filling);
      if (current.live) body(current, buffers_[buffer].k, buffers_[buffer].values());
      if (Shape::kStages == 1) barrier();
      if (!kStartsEarly) start(next, whole_kind, filling);
      if (next.live) copy_.finish(p_, filling);
      // Of a quantised kernel's copies, only that of the queries may still be under way.
      (Shape::kQuantized && current.live) ? barrier() : publish_copies();
      current = next;
      buffer = next_buffer;
    } while (current.live);
  }

 private:
  enum Kind { kNone, kAdjacent, kScattered, kRagged };
  // Between tokens. gfx11 multiplies 24 bits four times as fast as 32.
  static constexpr u32 kMostAdjacentStrideBytes = (1 << 24) - 1;

  // The way of a ragged tile takes any strides.
  static HRX_DEVICE Kind kind_of_whole_tiles(const AttentionParams& p) {
    const u64 strides_bytes = p.k.stride_bytes[kToken] | p.v.stride_bytes[kToken];
    return keys_are_scattered(p)                       ? kScattered
           : strides_bytes <= kMostAdjacentStrideBytes ? kAdjacent
                                                       : kRagged;
  }

  HRX_DEVICE void start(const KeyTile& tile, Selector whole_kind, Tiles& tiles) {
    const Selector if_live = {tile.live != kAllLive<Shape::kKeys> ? kRagged : whole_kind.value};
    const Selector kind = {if_live * (tile.live != 0)};
    if (kind == kAdjacent) {
      HRX_SIDE_PATH("adjacent tile");
      // The formats would take more scalar registers than there are.
      start_rows(
          Shape::kQuantized ? reread(p_) : p_, tiles,
          [&](const Tensor<4>& cache, const char* head) HRX_INLINE_LAMBDA {
            // Pinned: hoisted, each lane's offset would become a 64-bit number.
            const u32 token_stride_bytes =
                pinned_uniform(cache.stride_bytes[kToken]) & kMostAdjacentStrideBytes;
            const u32 batch = first_place(p_).page_or_batch, token = first_place(p_).token + tile.first_slot;
            const char* first = head + batch * cache.stride_bytes[kBatch] + u64{token} * token_stride_bytes;
            return [=](u32 row, u32 ahead) HRX_INLINE_LAMBDA {
              const u32 ahead_bytes = ahead ? pinned_uniform(ahead * token_stride_bytes) : 0;
              return SourceRow{first, true, row * token_stride_bytes + ahead_bytes};
            };
          });
    }
    if (kind <= kAdjacent) return;
    // From the arguments again, so that the loop keeps nothing in registers for these.
    if (kind == kScattered) {
      HRX_SIDE_PATH("scattered tile");
      start_places(reread(p_), tiles, ~u64{0}, true);
    }
    if (kind == kRagged) {
      HRX_SIDE_PATH("ragged tile");
      start_places(reread(p_), tiles, tile.live, whole_kind == kScattered);
    }
  }

  HRX_DEVICE KeyPlace first_place(const AttentionParams& p) const {
    return {work_.sequence.batch - (kTakesPieces ? p.first_batch : 0), work_.sequence.kv_start};
  }

  HRX_DEVICE void start_places(const AttentionParams& p, Tiles& tiles, u64 live, bool scattered) {
    const KeyPlace first = {pinned_uniform(first_place(p).page_or_batch), first_place(p).token};
    start_rows(p, tiles, [&](const Tensor<4>& cache, const char* head) HRX_INLINE_LAMBDA {
      return [&, head](int thread_row, int ahead) HRX_INLINE_LAMBDA {
        const u32 row = pinned(thread_row) + ahead;
        const KeyPlace place = walk_.place(scan_, row, scattered, first);
        const u32 batch = place.page_or_batch, token = place.token;
        return SourceRow{head + batch * cache.stride_bytes[kBatch] + token * cache.stride_bytes[kToken],
                         live == ~u64{0} || (live >> row & 1)};
      };
    });
    drain_lds_loads();
  }

  // `rows(cache, the address of its KV head)` gives a TileCopy's source.
  template <class Rows>
  HRX_DEVICE void start_rows(const AttentionParams& p, Tiles& tiles, const Rows& rows) {
    const u32 head = work_.kv_head - (kTakesPieces ? p.first_kv_head : 0);
    copy_.start(p, tiles, [&](const Tensor<4>& cache, int first_channel) HRX_INLINE_LAMBDA {
      return rows(cache, locate(cache, 0, 0, head) + first_channel * sizeof(u16));
    });
  }

  const AttentionParams& p_;
  const Work& work_;
  Buffers& buffers_;
  KeyScan& scan_;
  Either<Shape::kQuantized, QuantizedCopy<Shape>, PlainCopy<Shape>> copy_;
  KeyWalk<Shape::kKeys, Shape::kThreads> walk_;
};

}  // namespace hrx::attention
