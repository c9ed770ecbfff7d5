// Hands a workgroup's results to the epilogue. They pass through LDS, where the waves that shared a tile's
// keys are merged and the accumulators' lane layout becomes runs of adjacent channels. A plain result goes
// straight from their registers, with the same bits, where those hold whole runs of it.
#pragma once

#include "attention/epilogue.h"
#include "attention/flash_own_keys.h"
#include "attention/flash_shape.h"
#include "attention/flash_softmax.h"

namespace hrx::attention {

template <class Shape>
struct FlashOutput {
  static constexpr int kPassChannels =
      (Shape::kOwnsKeys || Shape::kRows * Shape::kKeyWaves <= 64) && Shape::kValueDim % 128 == 0 ? 128 : 64;
  static constexpr int kPassRuns = kPassChannels / kChunkSize;
  static_assert(Shape::kRows <= Shape::kThreads);

  alignas(kChunkBytes) float values[Shape::kKeyWaves][Shape::kRows][kPassChannels + 4];
  SoftmaxState states[Shape::kKeyWaves][Shape::kRows];
  float factors[Shape::kKeyWaves][Shape::kRows];

  HRX_DEVICE void write(const AttentionParams& p, const Work& work, OnlineSoftmax<Shape>& softmax) {
    if (Shape::kKeyWaves == 1 && !Shape::kOwnsKeys && p.plain_out && work.split < 0)
      return write_plain(p, work, softmax);
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      const SoftmaxState state = softmax.state(row);
      if (leads_row()) states[Shape::key_wave()][own_row(row)] = state;
    }
    barrier();
    if (thread_index() < work.rows) merge_states(p, work, thread_index());
    const int launch_channel = Shape::first_launch_channel(p);
    const int channels = lesser(p.out.extent[kChannel] - launch_channel, Shape::kValueDim);
    HRX_NO_UNROLL
    for (int first_channel = 0; first_channel < channels; first_channel += kPassChannels) {
      if (first_channel > 0) barrier();
      HRX_UNROLL
      for (int row = 0; row < Rows::kRows; ++row) {
        if constexpr (Shape::kOwnsKeys) {
          if (own_row(row) < work.rows) deposit_across_tiles(softmax.values, row, first_channel);
        } else {
          deposit(softmax.values, row, first_channel);
        }
      }
      barrier();
      HRX_NO_UNROLL
      for (int item = thread_index(); item - lane_index() < work.rows * kPassRuns; item += Shape::kThreads) {
        const int row = lesser(item / kPassRuns, work.rows - 1), in_pass = item % kPassRuns * kChunkSize;
        const bool stores = item / kPassRuns == row && first_channel + in_pass < channels;
        emit_run(p, work, work.row(p, row), launch_channel + first_channel + in_pass,
                 merged_run(row, in_pass), stores);
      }
    }
  }

 private:
  using Element = typename Shape::Element;
  using Rows = typename Shape::Values::Rows;

  static HRX_DEVICE int own_row(int row) { return group_row<Shape>(lane_index(), row); }
  static HRX_DEVICE bool leads_row() {
    return Shape::channel_wave() == 0 && accumulator_column(lane_index(), 0) == 0;
  }

  static HRX_DEVICE void write_plain(const AttentionParams& p, const Work& work,
                                     OnlineSoftmax<Shape>& softmax) {
    if (agreed(Shape::first_row()) >= work.rows) return;
    Rows factors =
        Rows::of([&](int row) HRX_INLINE_LAMBDA { return softmax.mean_of_values(softmax.state(row)); });
    if (HRX_RARELY(p.sinks.data || p.lse.data)) {
      HRX_UNROLL
      for (int row = 0; row < Rows::kRows; ++row) {
        const bool records = own_row(row) < work.rows && leads_row();
        factors[row] *= emit_state<false>(p, work, work.row(p, own_row(row)), softmax.state(row), records);
      }
    }
    float largest = 0;
    softmax.values.map([&](float value, int row) HRX_INLINE_LAMBDA {
      const float result = fused(value, factors[row], 0);
      largest = max_number(largest, magnitude(result));
      return result;
    });
    const bool some_empty = Rows::any([&](int row) HRX_INLINE_LAMBDA { return factors[row] == 0; });
    if (HRX_RARELY(p.v_scale != 1 || wave_any(some_empty || largest > largest_finite(Element::dtype)))) {
      softmax.values.map([&](float x, int row) HRX_INLINE_LAMBDA {
        return factors[row] == 0 ? 0 : keep_representable(fused(x, p.v_scale, 0), Element::dtype);
      });
    }
    const int channel = Shape::first_launch_channel(p) + Shape::first_channel();
    HRX_UNROLL
    for (int row = 0; row < Rows::kRows; ++row) {
      char* out = work.sequence.locate_row(p.out, work.row(p, own_row(row))) + channel * sizeof(u16);
      const int channels = own_row(row) < work.rows ? p.out.extent[kChannel] - channel : 0;
      softmax.values.template store_row<Element>(row, out, channels,
                                                 [](float x) HRX_INLINE_LAMBDA { return x; });
    }
  }

  HRX_DEVICE void merge_states(const AttentionParams& p, const Work& work, int row) {
    SoftmaxState whole = states[0][row];
    HRX_UNROLL
    for (int wave = 1; wave < Shape::kKeyWaves; ++wave) whole = whole.joined(states[wave][row]);
    const float factor = emit_state(p, work, work.row(p, row), whole);
    HRX_UNROLL
    for (int wave = 0; wave < Shape::kKeyWaves; ++wave) {
      factors[wave][row] = OnlineSoftmax<Shape>::share_of_values(states[wave][row], whole) * factor;
    }
  }

  HRX_DEVICE void deposit(typename Shape::Values& sums, int row, u32 first_channel) {
    float* own = values[Shape::key_wave()][own_row(row)] + accumulator_column(lane_index(), 0);
    sums.each_in_row(row, 0, [&](float x, int column) HRX_INLINE_LAMBDA {
      const u32 tile_channel = Shape::first_channel() + column / kTileSize * kTileSize - first_channel;
      if (tile_channel < kPassChannels) own[tile_channel + column % kTileSize] = x;
    });
  }

  // Where waves own their keys, adjacent channels stand in one column of adjacent tiles.
  HRX_DEVICE void deposit_across_tiles(typename Shape::Values& sums, int row, u32 first_channel) {
    const u32 wave_channel = Shape::first_channel() - first_channel;
    if (wave_channel >= kPassChannels) return;
    float* own = values[Shape::key_wave()][own_row(row)] + wave_channel +
                 Dealing<Shape, true>::first_channel_of(accumulator_column(lane_index(), 0));
    HRX_UNROLL
    for (int i = 0; i < Accumulator::kElements * Shape::kChannelTiles / 4; ++i) {
      const int e = i % Accumulator::kElements, tile = i / Accumulator::kElements * 4;
      if (row_slot(e) != row % kRowSlots) continue;
      Chunk chunk;
      HRX_UNROLL
      for (int w = 0; w < 4; ++w) chunk.word[w] = bit_cast<u32>(sums[row / kRowSlots][tile + w].value[e]);
      reinterpret_cast<Chunk&>(own[Dealing<Shape, true>::first_channel_of(accumulator_column(0, e)) + tile]) =
          chunk;
    }
  }

  // A row with no visible key comes out as +0, even beside rows that see NaN.
  HRX_DEVICE Run merged_run(int row, int in_pass) const {
    Run merged = {};
    HRX_UNROLL
    for (int wave = 0; wave < Shape::kKeyWaves; ++wave) {
      const Run part = load_aligned_floats(&values[wave][row][in_pass]);
      const float factor = factors[wave][row];
      HRX_UNROLL
      for (int i = 0; i < kChunkSize; ++i) {
        merged.value[i] = fused(factor == 0 ? 0 : part.value[i], factor, merged.value[i]);
      }
    }
    return merged;
  }
};

}  // namespace hrx::attention
