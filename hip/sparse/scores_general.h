// Indexer scores for any types and head size, without the matrix units. A thread takes one query and pool.
#pragma once

#include "attention/cache_rows.h"
#include "sparse/pools.h"

namespace hrx::sparse {

template <class Config>
struct GeneralScores {
  using Params = IndexerParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;
  static constexpr int kHeadsTogether = 4;  // they share each read of the key
  static_assert(Config::pools == kThreads && Config::queries == 1);

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const int pool_tiles = ceil_div(p.out.extent[kPool], kThreads);
    const QueryTile query = find_queries(p.horizon, group_index() / pool_tiles, 1);
    const int pool = group_index() % pool_tiles * kThreads + thread_index(), token = query.first_token;
    if (query.tokens <= 0 || pool >= p.out.extent[kPool]) return;
    const KeyPlace key =
        find_key(p, query.sequence, pool, whole_pools(query.cells(p.horizon, token), p.horizon.pool_size));
    at<float>(score_row(p.out, p.horizon, query.batch, token) + pool * p.out.stride_bytes[kPool]) =
        key.live ? score(p, query.batch, token, key.address(p)) * key.factor(p) : -kInfinity;
  }

  static HRX_DEVICE float score(const Params& p, int batch, int token, const char* key) {
    const int heads = p.q.extent[kHead];
    float sum = 0;
    for (int first_head = 0; first_head < heads; first_head += kHeadsTogether) {
      float dots[kHeadsTogether] = {};
      for (int channel = 0; channel < p.q.extent[kChannel]; channel += kChunkSize) {
        const Run key_run = attention::load_cache_run(p.k, p.fp8_keys ? CacheFormat::fp8 : CacheFormat::plain,
                                                      key, channel / kChunkSize);
        HRX_UNROLL
        for (int h = 0; h < kHeadsTogether; ++h) {
          const Run query =
              load_run(p.q, locate(p.q, batch, token, lesser(first_head + h, heads - 1)), channel);
          dots[h] = add_dot(dots[h], query, key_run);
        }
      }
      HRX_UNROLL
      for (int h = 0; h < kHeadsTogether; ++h) {
        if (first_head + h < heads)
          sum = fused(load_float(p.weights, batch, token, first_head + h), relu(dots[h]), sum);
      }
    }
    return sum;
  }
};

}  // namespace hrx::sparse
