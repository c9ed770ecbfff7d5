// Brings K and V to the products tile by tile: from adjacent or scattered rows, as they are or out of a
// quantised format.
#pragma once

#include "arch/roles.h"
#include "attention/flash_own_keys.h"
#include "attention/flash_quantized.h"
#include "attention/flash_shape.h"
#include "attention/key_walk.h"

namespace hrx::attention {

// As QuantizedCopy, for a 16-bit cache.
template <class Shape>
class PlainCopy {
  using Element = typename Shape::Element;
  using Values = ColumnTile<Element, Shape::kKeys, Shape::kValueColumns>;
  struct TwoTiles {
    RowTile<Element, Shape::kKeys, Shape::kKeyColumns> k;
    Values v;
  };
  struct OneTile {
    DualTile<Element, Shape::kKeys, Shape::kKeyColumns, Shape::kValueColumns> k;
  };

 public:
  using Tiles = Either<Shape::kValuesInKeys, OneTile, TwoTiles>;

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

  static HRX_DEVICE const auto& keys(const Tiles& tiles) { return tiles.k; }
  static HRX_DEVICE const auto& values(const TwoTiles& tiles) { return tiles.v; }
  static HRX_DEVICE const auto& values(const OneTile& tiles) { return tiles.k.columns(); }

 private:
  static HRX_DEVICE int live_chunks(u32 channels) { return greater<int>(channels / kChunkSize, 1); }

  TileCopy<decltype(Tiles::k), Shape::kThreads> k_;
  TileCopy<Values, Shape::kThreads> v_;
};

template <class Shape>
class KeyStream {
  using Copy = Either<Shape::kOwnsKeys, OwnCopy<Shape>,
                      Either<Shape::kQuantized, QuantizedCopy<Shape>, PlainCopy<Shape>>>;
  using Tiles = typename Copy::Tiles;
  static constexpr bool kTakesPieces = !Shape::kQuantized && !Shape::kTakesLists;  // of a repacked cache

 public:
  using Buffers = Tiles[Shape::kStages];

  HRX_DEVICE KeyStream(const AttentionParams& p, const Work& work, Buffers& buffers, KeyScan& scan)
      : p_(p), work_(work), buffers_(buffers), scan_(scan), copy_(reread(p)), walk_(p, work) {
    if constexpr (Shape::kOwnsKeys) {
      HRX_UNROLL
      for (Tiles& tiles : buffers) copy_.prepare(tiles);
    }
  }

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
      if (current.live) body(current, copy_.keys(buffers_[buffer]), copy_.values(buffers_[buffer]));
      if (Shape::kStages == 1) Shape::kOwnsKeys ? wave_barrier() : barrier();
      if (!kStartsEarly) start(next, whole_kind, filling);
      if (next.live) copy_.finish(p_, filling);
      if constexpr (Shape::kOwnsKeys) {
        copy_.publish(filling, !current.live, next.live);
      } else if (!Shape::kQuantized || !current.live) {
        publish_copies();
      } else {
        barrier();  // of a quantised kernel's copies, only that of the queries may be under way
      }
      current = next;
      buffer = next_buffer;
    } while (current.live);
    if (Shape::kOwnsKeys) barrier();  // before the buffers are put to another use
  }

 private:
  enum Kind { kNone, kAdjacent, kScattered, kRagged };
  // Between tokens. gfx11 multiplies 24 bits four times as fast as 32.
  static constexpr u32 kMostAdjacentStrideBytes = (1 << 24) - 1;

  // The keys that a wave owns are adjacent also in pages, if each of those holds whole runs.
  HRX_DEVICE bool waves_have_pages() const { return Shape::kOwnsKeys && walk_.has_runs(); }

  // The way of a ragged tile takes any strides.
  HRX_DEVICE Kind kind_of_whole_tiles(const AttentionParams& p) const {
    const u64 strides_bytes = p.k.stride_bytes[kToken] | p.v.stride_bytes[kToken];
    return keys_are_scattered(p) && !waves_have_pages() ? kScattered
           : strides_bytes <= kMostAdjacentStrideBytes  ? kAdjacent
                                                        : kRagged;
  }

  HRX_DEVICE void start(const KeyTile& tile, Selector whole_kind, Tiles& tiles) {
    const Selector if_live = {tile.live != kAllLive<Shape::kKeys> ? kRagged : whole_kind.value};
    const Selector kind = {if_live * (tile.live != 0)};
    if (kind == kAdjacent) {
      HRX_SIDE_PATH("adjacent tile");
      KeyPlace place = first_place(p_);
      place.token += tile.first_slot + first_row_;
      if (waves_have_pages()) {
        HRX_SIDE_PATH("own page");
        const KeyPlace found = walk_.place(scan_, first_row_, true, {});
        place = {agreed(found.page_or_batch), agreed(found.token)};
      }
      // The formats would take more scalar registers than there are.
      start_rows(Shape::kQuantized ? reread(p_) : p_, tiles,
                 [&](const Tensor<4>& cache, const char* head) HRX_INLINE_LAMBDA {
                   // Pinned: hoisted, each lane's offset would become a 64-bit number.
                   const u32 token_stride_bytes =
                       pinned_uniform(cache.stride_bytes[kToken]) & kMostAdjacentStrideBytes;
                   const u32 batch = place.page_or_batch, token = place.token;
                   const char* first =
                       head + batch * cache.stride_bytes[kBatch] + u64{token} * token_stride_bytes;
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
      start_places(reread(p_), tiles, tile.live, whole_kind == kScattered || waves_have_pages());
    }
  }

  HRX_DEVICE KeyPlace first_place(const AttentionParams& p) const {
    return {work_.sequence.batch - (kTakesPieces ? p.first_batch : 0), work_.sequence.kv_start};
  }

  HRX_DEVICE void start_places(const AttentionParams& p, Tiles& tiles, u64 live, bool scattered) {
    const KeyPlace first = {pinned_uniform(first_place(p).page_or_batch), first_place(p).token};
    start_rows(p, tiles, [&](const Tensor<4>& cache, const char* head) HRX_INLINE_LAMBDA {
      return [&, head](int thread_row, int ahead) HRX_INLINE_LAMBDA {
        const u32 row = pinned(thread_row) + first_row_ + ahead;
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
  const int first_row_ = Shape::kOwnsKeys ? invariant(Shape::first_key()) : 0;  // that this wave copies
  Copy copy_;
  KeyWalk<Shape::kKeys, Shape::kThreads, Shape::kReadsSummaries> walk_;
};

}  // namespace hrx::attention
