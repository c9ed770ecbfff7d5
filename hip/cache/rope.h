// Rotary position embedding. A workgroup takes one token, whose heads all share one set of rotations.
#pragma once

#include "cache/angles.h"

namespace hrx::cache {

// Some channels of one row as a tensor of their own, so that runs stop at their end.
HRX_DEVICE Tensor<1> channel_span(const Tensor<4>& tensor, char* row, int first, int count) {
  const i64 channel_stride_bytes = tensor.stride_bytes[kChannel];
  return {row + first * channel_stride_bytes, {channel_stride_bytes}, {count}, tensor.dtype};
}

template <class Config>
struct Rope {
  using Params = RopeParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    Rotation rotations[Config::max_rotary_dim / 2];
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const int batch = group_index() / p.x.extent[kToken], token = group_index() % p.x.extent[kToken];
    const int pair_runs = ceil_div(p.pairs, kChunkSize);
    for (int pair = thread_index(); pair < pair_runs * kChunkSize; pair += kThreads) {
      shared.rotations[pair] = rotation_by(pair < p.pairs ? pair_angle(p, batch, token, pair) : 0);
    }
    barrier();

    // The alias rule lets the two share an address only as the very same view.
    const int copied_channels = p.x.data == p.out.data ? 0 : p.x.extent[kChannel] - 2 * p.pairs;
    const int head_runs = pair_runs + ceil_div(copied_channels, kChunkSize);
    for (int item = thread_index(); item < p.x.extent[kHead] * head_runs; item += kThreads) {
      const int head = item / head_runs, run = item % head_runs;
      char* source = locate(p.x, batch, token, head);
      char* destination = locate(p.out, batch, token, head);
      if (run < pair_runs) {
        rotate_run(p, source, destination, run * kChunkSize, shared.rotations + run * kChunkSize);
      } else {
        const int channel = 2 * p.pairs + (run - pair_runs) * kChunkSize;
        store_run(p.out, destination, channel, load_run(p.x, source, channel));
      }
    }
  }

  // Eight pairs lie in two runs: side by side if interleaved, and otherwise half the rotated channels apart.
  static HRX_DEVICE void rotate_run(const Params& p, char* source, char* destination, int first_pair,
                                    const Rotation* rotations) {
    const int pairs_left = p.pairs - first_pair;
    const int starts[2] = {p.interleaved ? 2 * first_pair : first_pair,
                           p.interleaved ? 2 * first_pair + kChunkSize : first_pair + p.pairs};
    const int counts[2] = {p.interleaved ? 2 * pairs_left : pairs_left,
                           p.interleaved ? 2 * pairs_left - kChunkSize : pairs_left};
    Run runs[2];
    HRX_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Tensor<1> span = channel_span(p.x, source, starts[side], counts[side]);
      runs[side] = load_run(span, span.data, 0);
    }
    if (p.interleaved) {
      HRX_UNROLL
      for (int i = 0; i < kChunkSize; ++i) {
        rotations[i].apply(runs[i / 4].value[i % 4 * 2], runs[i / 4].value[i % 4 * 2 + 1], p.scale);
      }
    } else {
      HRX_UNROLL
      for (int i = 0; i < kChunkSize; ++i) rotations[i].apply(runs[0].value[i], runs[1].value[i], p.scale);
    }
    HRX_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Tensor<1> span = channel_span(p.out, destination, starts[side], counts[side]);
      store_run(span, span.data, 0, runs[side]);
    }
  }
};

}  // namespace hrx::cache
