// Hands a workgroup's results to the epilogue. They pass through LDS, where the waves that shared a
// tile's keys are merged and the accumulators' lane layout becomes runs of adjacent channels.
#pragma once

#include "attention/epilogue.h"
#include "attention/flash_softmax.h"

namespace hrx::attention {

template <class Shape>
struct FlashOutput {
  static constexpr int kPassChannels = 64;
  static constexpr int kPassTiles = kPassChannels / kTileSize;
  static constexpr int kPassRuns = kPassChannels / kChunkSize;

  alignas(kChunkBytes) float means[Shape::kKeyWaves][Shape::kRows][kPassChannels + 4];
  SoftmaxState states[Shape::kKeyWaves][Shape::kRows];
  float factors[Shape::kKeyWaves][Shape::kRows];
  QueryRow rows[Shape::kRows];

  HRX_DEVICE void write(const AttentionParams& p, const Work& work, OnlineSoftmax<Shape>& softmax) {
    for_each_row<Shape>([&](int tile, int slot) HRX_INLINE_LAMBDA {
      const SoftmaxState state = softmax.normalize(tile, slot);
      if (Shape::channel_wave() == 0 && accumulator_column(lane_index(), 0) == 0) {
        states[Shape::key_wave()][Shape::row_of(lane_index(), tile, slot)] = state;
      }
    });
    barrier();
    HRX_NO_UNROLL
    for (int row = thread_index(); row < work.rows; row += Shape::kThreads) merge_states(p, work, row);

    HRX_NO_UNROLL
    for (int first_channel = 0; first_channel < p.out.extent[kChannel]; first_channel += kPassChannels) {
      if (first_channel > 0) barrier();
      deposit(softmax, first_channel);
      barrier();
      HRX_NO_UNROLL
      for (int item = thread_index(); item - lane_index() < work.rows * kPassRuns; item += Shape::kThreads) {
        const int row = lesser(item / kPassRuns, work.rows - 1), in_pass = item % kPassRuns * kChunkSize;
        const bool stores = item / kPassRuns == row && first_channel + in_pass < p.out.extent[kChannel];
        emit_run(p, work, rows[row], first_channel + in_pass, merged_run(row, in_pass), stores);
      }
    }
  }

 private:
  HRX_DEVICE void merge_states(const AttentionParams& p, const Work& work, int row) {
    SoftmaxState whole = states[0][row];
    HRX_UNROLL
    for (int wave = 1; wave < Shape::kKeyWaves; ++wave) whole = whole.joined(states[wave][row]);
    rows[row] = work.row(p, row);
    const float factor = emit_state(p, work, rows[row], whole);
    HRX_UNROLL
    for (int wave = 0; wave < Shape::kKeyWaves; ++wave) {
      factors[wave][row] = states[wave][row].share_of(whole) * factor;
    }
  }

  HRX_DEVICE void deposit(const OnlineSoftmax<Shape>& softmax, int first_channel) {
    const int lane = lane_index();
    HRX_UNROLL
    for (int column = 0; column < Shape::kChannelTiles; ++column) {
      if (Shape::first_channel() + column / kPassTiles * kPassChannels != first_channel) continue;
      HRX_UNROLL
      for (int tile = 0; tile < Shape::kRowTiles; ++tile) {
        HRX_UNROLL
        for (int e = 0; e < Accumulator::kElements; ++e) {
          means[Shape::key_wave()][Shape::row_of(lane, tile, row_slot(e))]
               [column % kPassTiles * kTileSize + accumulator_column(lane, e)] =
                   softmax.values[tile][column].value[e];
        }
      }
    }
  }

  // A row with no visible key comes out as +0: its means are zero, and the sum starts at +0.
  HRX_DEVICE Run merged_run(int row, int in_pass) const {
    Run merged = {};
    HRX_UNROLL
    for (int wave = 0; wave < Shape::kKeyWaves; ++wave) {
      const Run mean = load_aligned_floats(&means[wave][row][in_pass]);
      const float factor = factors[wave][row];
      HRX_UNROLL
      for (int i = 0; i < kChunkSize; ++i) {
        merged.value[i] = fused(factor == 0 ? 0 : mean.value[i], factor, merged.value[i]);
      }
    }
    return merged;
  }
};

}  // namespace hrx::attention
