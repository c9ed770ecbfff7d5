// Adds the partial dk and dv of row_division.h in their order. It has the keys' kernel's grid, and the splits
// of a tile share its keys.
#pragma once

#include "gradients/key_work.h"

namespace hrx::gradients {

template <class Config>
struct MergeRowSplits {
  using Params = AttentionBackwardParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const KeyWork work = find_key_work(p, p.tile_keys);
    if (work.keys <= 0 || work.splits == 1) return;
    const int runs = p.partial_sums.extent[3] / kChunkSize;
    const int items = work.keys * kProducts * runs;
    HRX_NO_UNROLL
    for (int item = work.split * kThreads + thread_index(); item < items; item += work.splits * kThreads) {
      const int row = static_cast<u32>(item) / runs, channel = (item - row * runs) * kChunkSize;
      const int key = row / kProducts, product = row % kProducts;
      const Tensor<4>& grad = gradient_weighted_by(reread(p), product);
      if (channel >= grad.extent[kChannel]) continue;
      Run sum = {};
      HRX_UNROLL_BY(2)
      for (int split = 0; split < work.splits; ++split) {
        const Run part = load_aligned_floats(work.partial_sum(p, split, key, product) + channel);
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i) sum.value[i] += part.value[i];
      }
      store_run(grad, work.locate_key(grad, work.first_key + key), channel, sum);
    }
  }
};

}  // namespace hrx::gradients
