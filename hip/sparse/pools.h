// Which queries a workgroup takes, which cells and pools each sees, and where a pool's key lies.
#pragma once

#include "common/elements.h"
#include "sparse/params.h"

namespace hrx::sparse {

struct Span {
  int first, end;

  HRX_DEVICE bool has(int index) const { return index >= first && index < end; }
};

// Adjacent queries of one sequence. All that they are told on the device is clamped here.
struct QueryTile {
  int sequence;
  int batch, first_token, tokens;  // in the arrays; there may be no tokens
  int length;                      // of the sequence, in cells
  int end_token;                   // of the sequence

  HRX_DEVICE Span cells(const Horizon& horizon, int token) const {
    const int end = horizon.causal ? greater(length - (end_token - 1 - token), 0) : length;
    if (!horizon.key_ranges.data) return {0, end};
    const auto bound = [&](int which) HRX_INLINE_LAMBDA {
      return static_cast<int>(clamp<i64>(load_integer(horizon.key_ranges, batch, token, which), 0, end));
    };
    return {bound(0), bound(1)};
  }
};

// Those that lie wholly within.
HRX_DEVICE Span whole_pools(Span cells, int pool_size) {
  if (pool_size == 1) return cells;
  return {cells.first / pool_size + (cells.first % pool_size != 0), cells.end / pool_size};
}

// Tile `slot` of the launch's queries. Each packed sequence has a spare slot, which saves a prefix sum.
HRX_DEVICE QueryTile find_queries(const Horizon& horizon, int slot, int tile_tokens) {
  const int end = horizon.first_token + horizon.tokens;
  QueryTile tile;
  if (horizon.cu_seqlens_q.data) {
    const auto boundary = [&](int index) HRX_INLINE_LAMBDA {
      return static_cast<int>(clamp<i64>(load_integer(horizon.cu_seqlens_q, index), 0, horizon.q_len));
    };
    const auto start = [&](int index)
                           HRX_INLINE_LAMBDA { return clamp(boundary(index), horizon.first_token, end); };
    const auto first_slot = [&](int index) HRX_INLINE_LAMBDA {
      return (start(index) - horizon.first_token) / tile_tokens + index;
    };
    int low = 0;
    for (int high = horizon.cu_seqlens_q.extent[0] - 1; high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool starts_later = first_slot(middle) > slot;
      low = starts_later ? low : middle;
      high = starts_later ? middle : high;
    }
    tile.sequence = low;
    tile.batch = 0;
    tile.first_token = start(low) + greater(slot - first_slot(low), 0) * tile_tokens;
    tile.end_token = boundary(low + 1);
  } else {
    const int tiles = ceil_div(horizon.tokens, tile_tokens);
    tile.sequence = tile.batch = horizon.first_batch + slot / tiles;
    tile.first_token = horizon.first_token + slot % tiles * tile_tokens;
    tile.end_token = horizon.q_len;
  }
  tile.tokens = lesser(tile_tokens, lesser(tile.end_token, end) - tile.first_token);
  tile.length =
      horizon.kv_lens.data
          ? static_cast<int>(clamp<i64>(load_integer(horizon.kv_lens, tile.sequence), 0, horizon.kv_len))
          : horizon.kv_len;
  return tile;
}

// `scores` holds the launch's queries alone.
HRX_DEVICE char* score_row(const Tensor<3>& scores, const Horizon& horizon, int batch, int token) {
  return locate(scores, batch - horizon.first_batch, token - horizon.first_token);
}

struct KeyPlace {
  i64 page;
  int row;
  bool live;

  HRX_DEVICE const char* address(const IndexerParams& p) const { return locate(p.k, page, row); }
  // What the key's score is multiplied by.
  HRX_DEVICE float factor(const IndexerParams& p) const {
    return live && p.k_scales.data ? p.scale * load_float(p.k_scales, page, row) : p.scale;
  }
};

// Not live for a pool outside `pools`, or one whose page is outside the cache.
HRX_DEVICE KeyPlace find_key(const IndexerParams& p, int sequence, int pool, Span pools) {
  if (!pools.has(pool)) return {};
  if (!p.block_table.data) return {sequence, pool, true};
  const int page_pools = p.k.extent[kToken];
  const i64 page = load_integer(p.block_table, sequence, pool / page_pools);
  if (page < 0 || page >= p.k.extent[kBatch]) return {};
  return {page, pool % page_pools, true};
}

}  // namespace hrx::sparse
