// Indexer scores for any types and head size, without the matrix units. A thread takes one query and pool.
#pragma once

#include "sparse/pools.h"

namespace hrx::sparse {

template <class Config>
struct GeneralScores {
  using Params = IndexerParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;
  static constexpr int kHeadsTogether = 4;  // they share each read of the key

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const int pool_tiles = ceil_div(p.out.extent[kPool], kThreads);
    const int row = group_index() / pool_tiles, pool = group_index() % pool_tiles * kThreads + thread_index();
    const int batch = row / p.out.extent[kToken], token = row % p.out.extent[kToken];
    if (pool >= p.out.extent[kPool]) return;
    const SourceRow key = find_key(p, batch, pool, find_horizon(p, batch).pools(token));
    at<float>(locate(p.out, batch, token, pool)) =
        key.live ? score(p, batch, token, key.address) : -kInfinity;
  }

  static HRX_DEVICE float score(const Params& p, int batch, int token, const char* key) {
    const int heads = p.q.extent[kHead];
    float sum = 0;
    for (int first_head = 0; first_head < heads; first_head += kHeadsTogether) {
      float dots[kHeadsTogether] = {};
      for (int channel = 0; channel < p.q.extent[kChannel]; channel += kChunkSize) {
        const Run key_run = load_run(p.k, key, channel);
        HRX_UNROLL
        for (int h = 0; h < kHeadsTogether; ++h) {
          const Run query =
              load_run(p.q, locate(p.q, batch, token, lesser(first_head + h, heads - 1)), channel);
          HRX_UNROLL
          for (int i = 0; i < kChunkSize; ++i) dots[h] = fused(query.value[i], key_run.value[i], dots[h]);
        }
      }
      HRX_UNROLL
      for (int h = 0; h < kHeadsTogether; ++h) {
        if (first_head + h < heads)
          sum = fused(load_float(p.weights, batch, token, first_head + h), relu(dots[h]), sum);
      }
    }
    return sum * p.scale;
  }
};

}  // namespace hrx::sparse
