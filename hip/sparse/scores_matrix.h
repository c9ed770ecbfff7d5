// Indexer scores on the matrix units.
//
// A wave keeps its keys in registers, as the rows of the product, while the queries' heads stream through LDS
// as its columns. The sum over heads is then a row sum, and no score of a single head leaves the registers.
// Each query's heads are padded to whole tiles of 16, so a tile belongs to one query.
#pragma once

#include "arch/read_ahead.h"
#include "attention/cache_rows.h"
#include "common/late_float.h"
#include "sparse/pools.h"

namespace hrx::sparse {

template <class Config>
struct MatrixScores {
  using Params = IndexerParams;
  using Element = typename Config::Element;
  using KeyTile = RowTile<Element, Config::pools, Config::head_dim>;
  using HeadTile = RowTile<Element, Config::rows, Config::head_dim>;
  static constexpr int kThreads = Config::threads;
  static constexpr int kWavePools = Config::pools / (kThreads / kWaveSize);
  static constexpr int kWaveTiles = kWavePools / kTileSize;
  static constexpr int kDepthSteps = Config::head_dim / kTileSize;
  static_assert(Config::rows <= kThreads && Config::pools <= kThreads && Config::queries == 16);

  using Keys = Operand<Element>[kWaveTiles][kDepthSteps];
  using Sums = float[kWaveTiles][kRowSlots];

  struct Shared {
    union {
      struct {
        Optional<!kCopiesWaitInRegisters, HeadTile> first_queries;  // arrive beside the keys
        KeyTile tile;
      } keys;
      HeadTile queries[2];
    };
    float weights[2][Config::rows];
    i64 key_offsets_bytes[Config::pools];
    bool live[Config::pools];
    float factors[Config::pools];
    Span seen[Config::queries];
  };

  struct Work {
    int sequence, batch, first_token, end_token, first_pool;
  };

  // A tile of 16 heads.
  struct Cursor {
    int token, first_head;

    // Returns whether that ended a query.
    HRX_DEVICE bool advance(const Params& p) {
      const bool last = first_head + kTileSize >= p.q.extent[kHead];
      first_head = last ? 0 : first_head + kTileSize;
      token += last;
      return last;
    }
  };

  // The lanes that share rows deal them out, so that each has at most one score to store.
  struct OwnKey {
    int pool;
    bool stores, live;
    float factor;

    static HRX_DEVICE int share() { return run_column(lane_index()) / kChunkSize; }
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    allow_next_kernel();
    const int pool_tiles = ceil_div(p.out.extent[kPool], Config::pools);
    const QueryTile queries = find_queries(p.horizon, group_index() / pool_tiles, Config::queries);
    if (queries.tokens <= 0) return;
    const Work work = {queries.sequence, queries.batch, queries.first_token,
                       queries.first_token + queries.tokens, group_index() % pool_tiles * Config::pools};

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

    Cursor fetched = {work.first_token, 0}, scored = fetched;
    TileCopy<HeadTile, kThreads> copy;
    LateFloat weight = start_queries(p, work, fetched, copy, shared.queries[0]);
    Keys keys;
    load_keys(p, shared, work, seen, keys);
    const OwnKey own_key = find_own_key(p, shared, work);
    Sums sums = {};
    // Each turn fetches one tile of rows while it scores the one before.
    for (int now = 0; scored.token < work.end_token; now ^= 1) {
      copy.finish(shared.queries[now]);
      if (thread_index() < Config::rows) shared.weights[now][thread_index()] = weight.value();
      publish_copies();
      if (fetched.token < work.end_token)
        weight = start_queries(p, work, fetched, copy, shared.queries[now ^ 1]);
      HRX_NO_UNROLL
      for (int row = 0; row < Config::rows && scored.token < work.end_token; row += kTileSize) {
        add_heads(p, keys, shared.queries[now], shared.weights[now], row, sums);
        if (scored.advance(p)) store_scores(p, shared, work, scored.token - 1, own_key, sums);
      }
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

  static HRX_DEVICE SourceRow key_row(const Params& p, const Shared& shared, int row) {
    return {p.k.data + shared.key_offsets_bytes[row], shared.live[row]};
  }

  // Eight lanes read a key, 16 bytes each at a time.
  static HRX_DEVICE void widen_fp8_keys(const Params& p, Shared& shared) {
    constexpr int kRowStep = kThreads / 8, kPieces = Config::head_dim / (8 * kChunkBytes);
    constexpr int kLoads = Config::pools / kRowStep * kPieces;
    const auto row_of = [](int load)
                            HRX_INLINE_LAMBDA { return load / kPieces * kRowStep + thread_index() / 8; };
    const auto piece_of = [](int load) HRX_INLINE_LAMBDA { return load % kPieces * 8 + thread_index() % 8; };
    Chunk held[kLoads] = {};
    HRX_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const SourceRow key = key_row(p, shared, row_of(load));
      if (key.live && piece_of(load) * kChunkBytes < p.k.extent[kChannel])
        copy_chunk(held[load], load_whole(reinterpret_cast<const Chunk*>(key.address())[piece_of(load)]));
    }
    HRX_UNROLL
    for (int half = 0; half < 2 * kLoads; ++half) {
      const u32* words = held[half / 2].word + half % 2 * 2;
      Chunk wide;
      attention::dequantize_to<Element>(wide, CacheFormat::fp8, 0, {{words[0], words[1]}, 0});
      store_whole(shared.keys.tile.chunk(row_of(half / 2), 2 * piece_of(half / 2) + half % 2), wide);
    }
  }

  static HRX_DEVICE void load_keys(const Params& p, Shared& shared, const Work& work, Span seen, Keys& keys) {
    KeyPlace own = {};
    if (thread_index() < Config::pools) {
      own = find_key(p, work.sequence, work.first_pool + thread_index(), seen);
      shared.key_offsets_bytes[thread_index()] = own.address(p) - p.k.data;
      shared.live[thread_index()] = own.live;
    }
    barrier();
    const auto note_factor = [&]() HRX_INLINE_LAMBDA {
      if (thread_index() < Config::pools) shared.factors[thread_index()] = own.factor(p);
    };
    if (p.fp8_keys) {
      widen_fp8_keys(p, shared);
      note_factor();
    } else {
      TileCopy<KeyTile, kThreads> copy;
      copy.start(
          shared.keys.tile,
          [&](int row, int ahead) HRX_INLINE_LAMBDA { return key_row(p, shared, row + ahead); },
          p.k.extent[kChannel] / kChunkSize);
      note_factor();
      copy.finish(shared.keys.tile);
    }
    publish_copies();
    HRX_UNROLL
    for (int tile = 0; tile < kWaveTiles; ++tile) {
      HRX_UNROLL
      for (int step = 0; step < kDepthSteps; ++step) {
        keys[tile][step] =
            shared.keys.tile.left_operand(wave_index() * kWavePools + tile * kTileSize, step * kTileSize);
      }
    }
    barrier();  // the queries take the keys' place
  }

  static HRX_DEVICE OwnKey find_own_key(const Params& p, const Shared& shared, const Work& work) {
    const int share = OwnKey::share(), tile = share / kRowSlots;
    const int row = wave_index() * kWavePools + tile % kWaveTiles * kTileSize +
                    accumulator_row(lane_index(), share % kRowSlots);
    const int pool = work.first_pool + row;
    return {pool, tile < kWaveTiles && pool < p.out.extent[kPool], shared.live[row], shared.factors[row]};
  }

  // Moves `cursor` past these rows, and returns the weight of the one that has this thread's number.
  static HRX_DEVICE LateFloat start_queries(const Params& p, const Work& work, Cursor& cursor,
                                            TileCopy<HeadTile, kThreads>& copy, HeadTile& tile) {
    static_assert(kThreads / 8 == kTileSize, "each pass of the copy takes one tile of heads");
    const auto is_live = [&](Cursor heads, int row) HRX_INLINE_LAMBDA {
      return heads.token < work.end_token && heads.first_head + row < p.q.extent[kHead];
    };
    Cursor tiles[Config::rows / kTileSize], own = cursor;
    HRX_UNROLL
    for (int i = 0; i < Config::rows / kTileSize; ++i) {
      tiles[i] = cursor;
      own = {thread_index() / kTileSize == i ? cursor.token : own.token,
             thread_index() / kTileSize == i ? cursor.first_head : own.first_head};
      cursor.advance(p);
    }
    copy.start(
        tile,
        [&](int row, int ahead) HRX_INLINE_LAMBDA -> SourceRow {
          const Cursor heads = tiles[ahead / kTileSize];
          const char* first =
              locate(p.q, work.batch, lesser(heads.token, work.end_token - 1), heads.first_head);
          return {first + row * p.q.stride_bytes[kHead], is_live(heads, row)};
        },
        p.q.extent[kChannel] / kChunkSize);
    const int row = thread_index() % kTileSize;
    if (thread_index() >= Config::rows || !is_live(own, row)) return {};
    return LateFloat::load(p.weights, work.batch, own.token, own.first_head + row);
  }

  static HRX_DEVICE void add_heads(const Params& p, const Keys& keys, const HeadTile& queries,
                                   const float* weights, int first_row, Sums& sums) {
    Accumulator dots[kWaveTiles] = {};
    auto all_heads = read_ahead<1, kDepthSteps, Config::operands_ahead>(
        [&](int, int step) HRX_INLINE_LAMBDA { return queries.right_operand(first_row, step * kTileSize); });
    HRX_UNROLL
    for (int step = 0; step < kDepthSteps; ++step) {
      if (step == kDepthSteps / 2 && p.q.extent[kChannel] <= Config::head_dim / 2) break;
      const auto heads = all_heads.take(0, step);
      HRX_UNROLL
      for (int tile = 0; tile < kWaveTiles; ++tile) {
        multiply_add(dots[tile], keys[tile][step], heads);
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
                                      const OwnKey& key, Sums& sums) {
    static_assert(kWaveTiles <= 2);
    float score = 0;
    HRX_UNROLL
    for (int share = 0; share < kWaveTiles * kRowSlots; ++share) {
      float& sum = sums[share / kRowSlots][share % kRowSlots];
      const float total = row_sum(sum);
      score = share == OwnKey::share() ? total : score;
      sum = 0;
    }
    const bool seen = key.live && shared.seen[token - work.first_token].has(key.pool);
    if (key.stores) score_of(p, work, token, key.pool) = seen ? score * key.factor : -kInfinity;
  }
};

}  // namespace hrx::sparse
