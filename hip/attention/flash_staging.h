// Brings Q, K and V tiles into LDS.
#pragma once

#include "attention/flash_shape.h"
#include "attention/key_walk.h"

namespace hrx::attention {

template <class Shape>
struct QueryStage {
  using Tile = RowTile<Shape::kRows, Shape::kHeadDim>;

  // The tile is ready after the next publish_copies(). `row_scales` is written for float32 queries only.
  static HRX_DEVICE void load(const AttentionParams& p, const Work& work, Tile& tile, float* row_scales) {
    const auto locate_row = [&](int index, int ahead) HRX_INLINE_LAMBDA {
      const QueryRow row = work.row(p, index + ahead);
      return SourceRow{locate(p.q, work.sequence.batch, row.token, row.head), true};
    };
    const int live_chunks = p.q.extent[kChannel] / kChunkSize;
    if (p.q.dtype == DType::float32) {
      narrow_rows(locate_row, live_chunks, tile, row_scales);
    } else {
      TileCopy<Tile, Shape::kThreads> copy;
      copy.start(tile, locate_row, live_chunks);
      copy.finish(tile);
    }
  }

 private:
  // Each row is scaled by a power of two that brings its largest element near 1, so that narrowing can
  // neither overflow nor flush it; the scores take the inverse.
  template <class Source>
  static HRX_DEVICE void narrow_rows(const Source& source, int live_chunks, Tile& tile, float* row_scales) {
    constexpr int kLanes = 8, kRuns = Shape::kHeadDim / kChunkSize / kLanes;
    const int first_chunk = thread_index() % kLanes;
    HRX_NO_UNROLL
    for (int row = thread_index() / kLanes; row < Shape::kRows; row += Shape::kThreads / kLanes) {
      const char* address = source(row, 0).address;
      Run runs[kRuns] = {};
      float largest = 0;
      HRX_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        const int chunk = first_chunk + i * kLanes;
        if (chunk < live_chunks) runs[i] = load_aligned_floats(address + chunk * sizeof(Run));
        HRX_UNROLL
        for (float x : runs[i].value) largest = max_number(largest, magnitude(x));
      }
      const int exponent = clamp(exponent_of(lanes_max<kLanes>(largest)), -126, 126);
      HRX_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        tile.chunk(row, first_chunk + i * kLanes) =
            narrow(scaled(runs[i], power_of_two(-exponent)), Shape::Element::dtype);
      }
      if (first_chunk == 0) row_scales[row] = power_of_two(exponent);
    }
  }
};

template <class Shape>
class KeyValueStage {
 public:
  struct Tiles {
    RowTile<Shape::kKeys, Shape::kHeadDim> k;
    ColumnTile<Shape::kKeys, Shape::kHeadDim> v;
  };

  HRX_DEVICE KeyValueStage(const AttentionParams& p, const Work& work)
      : k_head_(locate(p.k, work.sequence.batch, 0, work.kv_head)),
        v_head_(locate(p.v, work.sequence.batch, 0, work.kv_head)) {}

  HRX_DEVICE void start(const AttentionParams& p, const KeyTile& tile, Tiles& tiles) {
    constexpr int kChunks = Shape::kHeadDim / kChunkSize;
    constexpr u64 kAllLive = KeyWalk<Shape::kKeys, Shape::kThreads>::kAllLive;
    const int k_chunks = p.k.extent[kChannel] / kChunkSize, v_chunks = p.v.extent[kChannel] / kChunkSize;
    if (tile.live == kAllLive && k_chunks == kChunks && v_chunks == kChunks) {
      k_copy_.start(tiles.k, rows<true>(p.k, k_head_, tile), kChunks);
      v_copy_.start(tiles.v, rows<true>(p.v, v_head_, tile), kChunks);
    } else {
      k_copy_.start(tiles.k, rows<false>(p.k, k_head_, tile), k_chunks);
      v_copy_.start(tiles.v, rows<false>(p.v, v_head_, tile), v_chunks);
    }
  }

  HRX_DEVICE void finish(Tiles& tiles) const {
    k_copy_.finish(tiles.k);
    v_copy_.finish(tiles.v);
  }

 private:
  template <bool AllLive>
  static HRX_DEVICE auto rows(const Tensor<4>& cache, const char* head, const KeyTile& tile) {
    const i64 token_stride_bytes = cache.stride_bytes[kToken];
    const char* first = head + tile.first_key * token_stride_bytes;
    return [=, live = tile.live](int row, int ahead) HRX_INLINE_LAMBDA {
      return SourceRow{first + row * token_stride_bytes + ahead * token_stride_bytes,
                       AllLive || (live >> row >> ahead & 1)};
    };
  }

  const char* k_head_;
  const char* v_head_;
  TileCopy<decltype(Tiles::k), Shape::kThreads> k_copy_;
  TileCopy<decltype(Tiles::v), Shape::kThreads> v_copy_;
};

}  // namespace hrx::attention
