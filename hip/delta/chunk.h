// What the two chunked kernels share: the algebra, and the record that one leaves for the other.
//
// Each row of q and k is split into a float32 gain and a float16 direction: k_i = a_i K_i, q_i = c_i Q_i.
// With D_ij the decay from token j to token i, and d_i that from the chunk's start, a chunk that starts with
// state S writes W_i along each K_i:
//
//   R_i   = a_i beta_i (v_i - a_i d_i K_i S)
//   W     = (I + A)^-1 R                     A_ij = a_i^2 beta_i D_ij K_i.K_j   for j < i
//   out_i = scale c_i (d_i Q_i S + (P W)_i)  P_ij = D_ij Q_i.K_j                for j <= i
//   S'    = d_last S + sum_j D_last,j K_j (x) W_j
//
// (I + A)^-1 and P do not depend on S, so chunk_solve.h finds them for all chunks at once; chunk_scan.h
// then carries the state through the chunks.
//
// Narrowing. The matrix units get float16 whatever the inputs' type, for its three more bits. Everything
// is first divided by a power of two that is found from its own largest value, so nothing can overflow:
//   Q, K        by row, to under 2; exact for 16-bit inputs. Norms are taken before, in float32. Float32 keys
//               go in as two terms, because the recurrence feeds on small differences between keys.
//   P           needs none: at most 4 dk.
//   (I + A)^-1  by chunk, to under 4.
//   R           by value column, to under 2^8. W, a sum of 32 products, is then under 2^15.
//   S           by value column, to under 2^15. Only a copy is narrowed; the state itself stays float32.
// When a chunk's keys are much alike, the sums over its tokens cancel and would magnify the rounding. The
// chunk is then `precise`: (I + A)^-1, P, R and W go in as two float16 terms each.
// When a column falls by more than 2^15 within a chunk, as a huge state does under strong decay, no one unit
// serves both ends. The scan then takes that chunk token by token.
//
// With a decay for each key channel, d and D are vectors that multiply the directions, channel by channel,
// and the factors that stand for them are 1. The solve then leaves the decayed directions for the scan. They
// are not exact in float16, which has three consequences:
//   a precise chunk writes along two terms, as does one with a channel that hardly decays, where no later
//   key need ever erase what rounding wrote;
//   a chunk of nearly parallel keys and a beta well over 1, where A's rounding compounds, goes token by
//   token; so does a column that falls by 2^12, as a decayed direction has no unit of its own.
#pragma once

#include "arch/delta_products.h"
#include "delta/float_tile.h"
#include "delta/row_norm.h"
#include "delta/run_fetch.h"
#include "delta/sequences.h"

namespace hrx::delta {

constexpr int kChunkTokens = 32;
constexpr int kTokenTiles = kChunkTokens / kTileSize;
constexpr int kStagingThreads = 128;
static_assert(kChunkTokens == kWaveSize, "the solve gives each token a lane");

using ChunkSlots = TileSlots<kChunkTokens>;

// The two lower-triangular matrices share one tile, their 16-column blocks alternating. A record holds only
// the blocks that are not zero.
enum Triangle { kInverse, kScores };

struct Triangles {
  using Tile = GroupProducts::OneWay<kChunkTokens, 2 * kChunkTokens>;
  static constexpr int kFullHeight = 4 * kChunkTokens;
  static constexpr int kCount = kFullHeight + 4 * kTileSize;
  Chunk chunks[kCount];

  static HRX_DEVICE constexpr int tile_column(Triangle which, int column) {
    return (column / kTileSize * 2 + which) * kTileSize + column % kTileSize;
  }
  // Where chunk `index` of a row of the tile is kept. Rows are turned by four within their block, so that
  // eight adjacent positions lie in different banks of every target's tile.
  static HRX_DEVICE int position(int row, int index) {
    return (index < 4 ? index * kChunkTokens : kFullHeight + (index - 5) * kTileSize) + turned(row, 4);
  }
  static HRX_DEVICE Chunk& in_tile(Tile& tile, int position) {
    const int rest = position - kFullHeight;
    const int row = rest < 0 ? position % kChunkTokens : kTileSize + rest % kTileSize;
    return tile.chunk(turned(row, -4), rest < 0 ? position / kChunkTokens : 4 + rest / kTileSize);
  }
  static HRX_DEVICE int turned(int row, int by) {
    return (row & -kTileSize) | ((row + by) & (kTileSize - 1));
  }
};

enum SecondTerms : int { kOfNothing, kOfLastingKeys, kOfAll };

struct alignas(kChunkBytes) ChunkFactors {
  float value_gain[kChunkTokens];   // a_i beta_i
  float recall_gain[kChunkTokens];  // a_i^2 beta_i d_i
  float query_gain[kChunkTokens];   // scale c_i
  float from_start[kChunkTokens];   // d_i
  float to_end[kChunkTokens];       // D_last,i; with a decay for each channel, the peak of D_last,i K_i
  float inverse_unit;               // what (I + A)^-1 was divided by
  SecondTerms second_terms;
  int by_tokens;

  HRX_DEVICE float decay() const { return from_start[kChunkTokens - 1]; }
};

struct ChunkRecord {
  Triangles high;
  Triangles low;  // the second float16 terms; written only for a precise chunk
  // What takes a row to its direction; zero for a row of zeros and for a token past the end.
  float query_scale[kChunkTokens], key_scale[kChunkTokens];
  ChunkFactors factors;
};

constexpr int kRecordBytes = (sizeof(ChunkRecord) + 127) / 128 * 128;  // whole cache lines

// Follows the record, with a decay for each channel.
template <int KeyDim>
struct DecayedOperands {
  using Matrix = Chunk[kChunkTokens][KeyDim / kChunkSize];
  Matrix queries, keys;       // d_i Q_i and d_i K_i
  Matrix lasting_keys;        // D_last,i K_i
  Matrix lasting_remainders;  // their second float16 terms, if `second_terms` says so
  float decay[KeyDim];        // d_last

  static HRX_DEVICE DecayedOperands& after(ChunkRecord& record) {
    return at<DecayedOperands>(reinterpret_cast<char*>(&record) + kRecordBytes);
  }
};

// The share of one workgroup of the scan.
struct ScanWork {
  Sequence sequence;
  int tokens, chunks;
  int head, first_column;
};

// A team is four adjacent waves, or waves 0, 1, 4 and 5.
HRX_DEVICE int team_member() {
  const u32 thread = thread_index();
  return (thread ^ (thread & kStagingThreads) / 2) % kStagingThreads;
}

// Deals a chunk of rows of `Channels` to the staging threads: each takes one run of a few adjacent tokens.
// With `Panels`, so many of these lie side by side.
template <int Channels, int Panels = 1>
struct ChunkRows {
  static constexpr int kLanes = Channels / kChunkSize;
  static constexpr int kTokens = kChunkTokens * kLanes / kStagingThreads;
  template <class Format>
  using Fetch = RunFetch<Format, kTokens, 4, Panels, Channels>;

  static HRX_DEVICE int run_index(int panel = 0) { return panel * kLanes + thread_index() % kLanes; }
  static HRX_DEVICE int first_token() { return team_member() / kLanes * kTokens; }

  template <class Format>
  static HRX_DEVICE Fetch<Format> fetch(const Tensor<4>& tensor, const Sequence& sequence, int head,
                                        int first_channel = 0) {
    return {tensor, locate(tensor, sequence.batch, sequence.first_token, head),
            first_channel + run_index() * kChunkSize};
  }
};

HRX_DEVICE Chunk to_float16(const Run& run) {
  Chunk chunk;
  HRX_UNROLL
  for (int i = 0; i < 4; ++i) chunk.word[i] = pack_pair<Float16>(run.value[2 * i], run.value[2 * i + 1]);
  return chunk;
}

// What narrowing to float16 leaves out.
HRX_DEVICE float float16_remainder(float x) { return x - float16_to_float(float_to_float16(x)); }

HRX_DEVICE Chunk second_float16_terms(Run run) {
  HRX_UNROLL
  for (float& x : run.value) x = float16_remainder(x);
  return to_float16(run);
}

HRX_DEVICE bool keys_have_two_terms(const DeltaParams& p) { return p.k.dtype == DType::float32; }

}  // namespace hrx::delta
