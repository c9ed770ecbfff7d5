// Indexer scores on the matrix units.
//
// A wave keeps its keys in registers, as the rows of the product, while the queries' heads stream through LDS
// as its columns. The sum over heads is then a row sum, and no score of a single head leaves the registers.
// Each query's heads are padded to whole tiles of 16, so a tile belongs to one query.
#pragma once

#include "arch/read_ahead.h"
#include "attention/cache_rows.h"
#include "sparse/pools.h"

namespace hrx::sparse {

template <class Config>
struct MatrixScores {
  using Params = IndexerParams;
  using Element = typename Config::Element;
  using KeyTile = RowTile<Config::pools, Config::head_dim>;
  using HeadTile = RowTile<Config::rows, Config::head_dim>;
  static constexpr int kThreads = Config::threads;
  static constexpr int kWavePools = Config::pools / (kThreads / kWaveSize);
  static constexpr int kWaveTiles = kWavePools / kTileSize;
  static constexpr int kDepthSteps = Config::head_dim / kTileSize;
  static_assert(Config::rows <= kThreads && Config::pools <= kThreads && Config::queries == 16);

  using Keys = Operand[kWaveTiles][kDepthSteps];
  using Sums = float[kWaveTiles][kRowSlots];

  struct Shared {
    union {
      KeyTile keys;
      HeadTile queries[2];
    };
    float weights[2][Config::rows];
    bool live[Config::pools];
    float factors[Config::pools];
    Span seen[Config::queries];
  };

  struct Work {
    int sequence, batch, first_token, first_pool;
    int token_rows;  // heads, padded
    int rows;

    HRX_DEVICE int token(int row) const { return first_token + row / token_rows; }
    HRX_DEVICE int head(int row) const { return row % token_rows; }
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const int pool_tiles = ceil_div(p.out.extent[kPool], Config::pools);
    const QueryTile queries = find_queries(p.horizon, group_index() / pool_tiles, Config::queries);
    if (queries.tokens <= 0) return;
    const int token_rows = ceil_div(p.q.extent[kHead], kTileSize) * kTileSize;
    const Work work = {queries.sequence,    queries.batch,
                       queries.first_token, group_index() % pool_tiles * Config::pools,
                       token_rows,          queries.tokens * token_rows};

    const int own_token = queries.first_token + lesser(lane_index() % Config::queries, queries.tokens - 1);
    const Span own = whole_pools(queries.cells(p.horizon, own_token), p.horizon.pool_size);
    const Span seen = covering<Config::queries>(own.first < own.end ? own : Span{p.out.extent[kPool], 0});
    if (seen.end <= work.first_pool || seen.first - work.first_pool >= Config::pools) {
      const int pool = work.first_pool + thread_index();
      if (!p.fills_hidden || thread_index() >= Config::pools || pool >= p.out.extent[kPool]) return;
      for (int i = 0; i < queries.tokens; ++i) score_of(p, work, queries.first_token + i, pool) = -kInfinity;
      return;
    }
    if (thread_index() < Config::queries) shared.seen[thread_index()] = own;

    Keys keys;
    load_keys(p, shared, work, seen, keys);
    Sums sums = {};
    // Each turn fetches one tile of rows while it scores the one before.
    for (int next_row = 0, next = 0; next_row < work.rows + Config::rows;
         next_row += Config::rows, next ^= 1) {
      TileCopy<HeadTile, kThreads> copy;
      const float weight = start_queries(p, work, next_row, copy, shared.queries[next]);
      const int first_row = next_row - Config::rows;
      const int rows = next_row == 0 ? 0 : lesser(Config::rows, work.rows - first_row);
      HRX_NO_UNROLL
      for (int row = 0; row < rows; row += kTileSize) {
        add_heads(p, keys, shared.queries[next ^ 1], shared.weights[next ^ 1], row, sums);
        if (work.head(first_row + row + kTileSize) == 0)
          store_scores(p, shared, work, work.token(first_row + row), sums);
      }
      copy.finish(shared.queries[next]);
      if (thread_index() < Config::rows) shared.weights[next][thread_index()] = weight;
      publish_copies();
    }
  }

  // Over each aligned run of `Lanes` lanes.
  template <int Lanes>
  static HRX_DEVICE Span covering(Span span) {
    if constexpr (Lanes == 1) {
      return {wave_uniform(span.first), wave_uniform(span.end)};
    } else {
      return covering<Lanes / 2>({lesser<int>(span.first, shuffle_xor<Lanes / 2>(span.first)),
                                  greater<int>(span.end, shuffle_xor<Lanes / 2>(span.end))});
    }
  }

  static HRX_DEVICE float& score_of(const Params& p, const Work& work, int token, int pool) {
    return at<float>(score_row(p.out, p.horizon, work.batch, token) + pool * p.out.stride_bytes[kPool]);
  }

  // Eight lanes read a key, 16 bytes each at a time.
  static HRX_DEVICE void widen_fp8_keys(const Params& p, const Work& work, Span seen, KeyTile& tile) {
    constexpr int kRowStep = kThreads / 8, kPieces = Config::head_dim / (8 * kChunkBytes);
    constexpr int kLoads = Config::pools / kRowStep * kPieces;
    const auto row_of = [](int load)
                            HRX_INLINE_LAMBDA { return load / kPieces * kRowStep + thread_index() / 8; };
    const auto piece_of = [](int load) HRX_INLINE_LAMBDA { return load % kPieces * 8 + thread_index() % 8; };
    Chunk held[kLoads] = {};
    HRX_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const KeyPlace key = find_key(p, work.sequence, work.first_pool + row_of(load), seen);
      if (key.live && piece_of(load) * kChunkBytes < p.k.extent[kChannel])
        copy_chunk(held[load], load_whole(reinterpret_cast<const Chunk*>(key.address(p))[piece_of(load)]));
    }
    HRX_UNROLL
    for (int half = 0; half < 2 * kLoads; ++half) {
      const u32* words = held[half / 2].word + half % 2 * 2;
      Chunk wide;
      attention::dequantize_to<Element>(wide, CacheFormat::fp8, 0, {{words[0], words[1]}, 0});
      store_whole(tile.chunk(row_of(half / 2), 2 * piece_of(half / 2) + half % 2), wide);
    }
  }

  static HRX_DEVICE void load_keys(const Params& p, Shared& shared, const Work& work, Span seen, Keys& keys) {
    const auto place = [&](int row) HRX_INLINE_LAMBDA {
      return find_key(p, work.sequence, work.first_pool + row, seen);
    };
    const auto note_own_key = [&]() HRX_INLINE_LAMBDA {
      if (thread_index() >= Config::pools) return;
      const KeyPlace key = place(thread_index());
      shared.live[thread_index()] = key.live;
      shared.factors[thread_index()] = key.factor(p);
    };
    if (p.fp8_keys) {
      widen_fp8_keys(p, work, seen, shared.keys);
      note_own_key();
    } else {
      TileCopy<KeyTile, kThreads> copy;
      copy.start(
          shared.keys,
          [&](int row, int ahead) HRX_INLINE_LAMBDA -> SourceRow {
            const KeyPlace key = place(row + ahead);
            return {key.address(p), key.live};
          },
          p.k.extent[kChannel] / kChunkSize);
      note_own_key();
      copy.finish(shared.keys);
    }
    publish_copies();
    HRX_UNROLL
    for (int tile = 0; tile < kWaveTiles; ++tile) {
      HRX_UNROLL
      for (int step = 0; step < kDepthSteps; ++step) {
        keys[tile][step] =
            shared.keys.left_operand(wave_index() * kWavePools + tile * kTileSize, step * kTileSize);
      }
    }
    barrier();  // the queries take the keys' place
  }

  // Returns the weight of the row that has this thread's number.
  static HRX_DEVICE float start_queries(const Params& p, const Work& work, int first_row,
                                        TileCopy<HeadTile, kThreads>& copy, HeadTile& tile) {
    const auto is_live = [&](int row) HRX_INLINE_LAMBDA {
      return row < work.rows && work.head(row) < p.q.extent[kHead];
    };
    copy.start(
        tile,
        [&](int thread_row, int ahead) HRX_INLINE_LAMBDA -> SourceRow {
          const int row = first_row + thread_row + ahead;
          if (!is_live(row)) return {p.q.data, false};
          return {locate(p.q, work.batch, work.token(row), work.head(row)), true};
        },
        p.q.extent[kChannel] / kChunkSize);
    const int row = first_row + thread_index();
    if (thread_index() >= Config::rows || !is_live(row)) return 0;
    return load_float(p.weights, work.batch, work.token(row), work.head(row));
  }

  static HRX_DEVICE void add_heads(const Params& p, const Keys& keys, const HeadTile& queries,
                                   const float* weights, int first_row, Sums& sums) {
    Accumulator dots[kWaveTiles] = {};
    auto all_heads = read_ahead<1, kDepthSteps, Config::operands_ahead>(
        [&](int, int step) HRX_INLINE_LAMBDA { return queries.right_operand(first_row, step * kTileSize); });
    HRX_UNROLL
    for (int step = 0; step < kDepthSteps; ++step) {
      if (step == kDepthSteps / 2 && p.q.extent[kChannel] <= Config::head_dim / 2) break;
      const Operand heads = all_heads.take(0, step);
      HRX_UNROLL
      for (int tile = 0; tile < kWaveTiles; ++tile) {
        multiply_add<Element>(dots[tile], keys[tile][step], heads);
        settle(dots[tile].value);
      }
    }
    HRX_UNROLL
    for (int element = 0; element < Accumulator::kElements; ++element) {
      const float weight = weights[first_row + accumulator_column(lane_index(), element)];
      HRX_UNROLL
      for (int tile = 0; tile < kWaveTiles; ++tile) {
        float& sum = sums[tile][row_slot(element)];
        sum = fused(weight, relu(dots[tile].value[element]), sum);
      }
    }
  }

  // Also clears the sums for the next query.
  static HRX_DEVICE void store_scores(const Params& p, const Shared& shared, const Work& work, int token,
                                      Sums& sums) {
    const int lane = pinned(lane_index());
    const Span seen = shared.seen[token - work.first_token];
    HRX_UNROLL
    for (int tile = 0; tile < kWaveTiles; ++tile) {
      HRX_UNROLL
      for (int slot = 0; slot < kRowSlots; ++slot) {
        const float score = row_sum(sums[tile][slot]);
        sums[tile][slot] = 0;
        const int row = wave_index() * kWavePools + tile * kTileSize + accumulator_row(lane, slot);
        const int pool = work.first_pool + row;
        if (accumulator_column(lane, 0) != 0 || pool >= p.out.extent[kPool]) continue;
        score_of(p, work, token, pool) =
            seen.has(pool) && shared.live[row] ? score * shared.factors[row] : -kInfinity;
      }
    }
  }
};

}  // namespace hrx::sparse
