// Which cells and pools a query sees, and where a pool's key lies.
#pragma once

#include "common/elements.h"
#include "sparse/params.h"

namespace hrx::sparse {

// One sequence's queries see the cells before an end, and the pools that lie wholly before it.
struct Horizon {
  int first_end_cell;  // of query 0; may be negative
  int cells_per_token;
  int pool_size;

  HRX_DEVICE int cells(int token) const { return greater(first_end_cell + token * cells_per_token, 0); }
  HRX_DEVICE int pools(int token) const { return cells(token) / pool_size; }
};

template <class Params>
HRX_DEVICE Horizon find_horizon(const Params& p, int batch) {
  const int length =
      p.kv_lens.data ? static_cast<int>(clamp<i64>(load_integer(p.kv_lens, batch), 0, p.kv_len)) : p.kv_len;
  return {p.causal ? length - p.out.extent[kToken] + 1 : length, p.causal, p.pool_size};
}

// Not live for a pool from `end_pool` on, or one whose page is outside the cache.
HRX_DEVICE SourceRow find_key(const IndexerParams& p, int batch, int pool, int end_pool) {
  if (pool >= end_pool) return {p.k.data, false};
  if (!p.block_table.data) return {locate(p.k, batch, pool), true};
  const int page_pools = p.k.extent[kToken];
  const i64 page = load_integer(p.block_table, batch, pool / page_pools);
  if (page < 0 || page >= p.k.extent[kBatch]) return {p.k.data, false};
  return {locate(p.k, page, pool % page_pools), true};
}

// NaN stays NaN, so that a spoilt key does not pass for a poor one.
HRX_DEVICE float relu(float x) { return x < 0 ? 0 : x; }

}  // namespace hrx::sparse
