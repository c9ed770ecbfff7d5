// A workgroup's queries, as the left operands of its waves: from registers, or else from LDS.
#pragma once

#include "attention/flash_own_keys.h"
#include "attention/flash_shape.h"
#include "attention/work.h"

namespace hrx::attention {

template <class Shape>
class Queries {
  using Element = typename Shape::Element;
  using Tile = RowTile<Element, Shape::kRows, Shape::kKeyColumns>;
  using Held = OperandTile<Element, Shape::kRowTiles, Shape::kDepthTiles>;

 public:
  // LDS that is free again once the constructor returns, and LDS that is not.
  using Passing = Optional<Shape::kQueryInRegisters, Tile>;
  struct Resident {
    Optional<!Shape::kQueryInRegisters, Tile> tile;
    float row_scales[Shape::kRows];  // for float32 queries
  };

  // They are ready after the next publish_copies().
  HRX_DEVICE Queries(const AttentionParams& p, const Work& work, Passing& passing, Resident& resident)
      : resident_(resident) {
    if constexpr (Shape::kQueryInRegisters) {
      load(p, work, passing.value, resident.row_scales);
      publish_copies();
      held_.value = Held::of([&](int row_tile, int step)
                                 HRX_INLINE_LAMBDA { return read(passing.value, row_tile, step); });
      barrier();
    } else {
      load(p, work, resident.tile.value, resident.row_scales);
    }
  }

  HRX_DEVICE Operand<Element> operator()(int row_tile, int step) const {
    if constexpr (Shape::kQueryInRegisters) {
      return held_.value(row_tile, step);
    } else {
      return read(resident_.tile.value, row_tile, step);
    }
  }

 private:
  static HRX_DEVICE Operand<Element> read(const Tile& tile, int row_tile, int step) {
    return tile.left_operand(Shape::first_row() + row_tile * kTileSize,
                             Shape::first_depth() + step * kTileSize);
  }

  static HRX_DEVICE void load(const AttentionParams& p, const Work& work, Tile& tile, float* row_scales) {
    const auto locate_row = [&](int index, int ahead) HRX_INLINE_LAMBDA {
      return SourceRow{work.sequence.locate_row(p.q, work.row(p, index + ahead)), true};
    };
    const int live_chunks = p.q.extent[kChannel] / kChunkSize;
    if (HRX_RARELY(p.q.dtype == DType::float32)) {
      narrow_rows(locate_row, live_chunks, tile, row_scales);
    } else if constexpr (Shape::kOwnsKeys) {
      copy_by_words(locate_row, live_chunks, tile);
    } else {
      TileCopy<Tile, Shape::kThreads> copy;
      copy.start(tile, locate_row, live_chunks);
      copy.finish(tile);
    }
  }

  // Where a word of a row stands for waves that own their keys.
  static HRX_DEVICE u32& own_word(Tile& tile, int row, u32 chunk, int word) {
    const u32 column = Dealing<Shape, false>::column_of_query(chunk * kChunkSize + 2 * word);
    return tile.chunk(row, column / kChunkSize).word[column % kChunkSize / 2];
  }

  template <class Source>
  static HRX_DEVICE void copy_by_words(const Source& source, int live_chunks, Tile& tile) {
    constexpr int kLanes = Shape::kThreads / Shape::kRows, kWords = 4 * Tile::kChunks / kLanes;
    const int row = static_cast<u32>(thread_index()) / kLanes;
    const Chunk* chunks = reinterpret_cast<const Chunk*>(source(row, 0).address());
    LateCopy<u32> copies[kWords];
    HRX_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) {
      const int chunk = static_cast<u32>(thread_index()) % kLanes + i % kWords / 4 * kLanes;
      u32& to = own_word(tile, row, chunk, i % 4);
      if (i >= kWords) {
        chunk < live_chunks ? copies[i - kWords].finish(to) : void(to = 0);
      } else if (chunk < live_chunks) {
        copies[i].start(to, chunks[chunk].word[i % 4]);
      }
    }
  }

  // Each row is scaled by a power of two that brings its largest element near 1, so that narrowing can
  // neither overflow nor flush it; the scores take the inverse.
  template <class Source>
  static HRX_DEVICE void narrow_rows(const Source& source, int live_chunks, Tile& tile, float* row_scales) {
    constexpr int kLanes = 8, kRuns = Tile::kChunks / kLanes;
    const int first_chunk = thread_index() % kLanes;
    HRX_NO_UNROLL  // by whole waves, or ptxas takes all that follows for divergent
    for (int first = agreed(wave_index()) * kWaveSize; first < Shape::kRows * kLanes;
         first += Shape::kThreads) {
      const int row = static_cast<u32>(first + lane_index()) / kLanes;
      const char* address = source(row, 0).address();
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
        const Chunk narrowed = narrow(scaled(runs[i], power_of_two(-exponent)), Element::dtype);
        if constexpr (Shape::kOwnsKeys) {
          HRX_UNROLL
          for (int w = 0; w < 4; ++w) own_word(tile, row, first_chunk + i * kLanes, w) = narrowed.word[w];
        } else {
          tile.chunk(row, first_chunk + i * kLanes) = narrowed;
        }
      }
      if (first_chunk == 0) row_scales[row] = power_of_two(exponent);
    }
  }

  const Resident& resident_;
  Optional<Shape::kQueryInRegisters, Held> held_;
};

}  // namespace hrx::attention
