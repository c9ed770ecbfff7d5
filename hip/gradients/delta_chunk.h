// The delta rule's backward on the matrix units: the algebra, and the records that its three kernels pass on.
// It is delta_spans.h a chunk at a time, for L2-normalised q and k and one decay for each head.
//
// As in delta/chunk.h, k_i = a_i K_i and q_i = c_i Q_i; D_ij is the decay from token j to token i, d_i that
// from the chunk's start and e_i that to its end. With B_ij = D_ij k_i.k_j for j < i, the solve finds
//
//   Z = B (I + beta B)^-1         P_ij = D_ij q_i.k_j   for j <= i
//
// The scan takes the state S forwards and its gradient G backwards. With o = scale * do:
//
//   y = v - d k S                 r  = y - Z beta y       S = d_last S + k^T (e beta r)
//   y = P^T o + e k G             du = y - Z^T beta y     G = d_last G - k^T (d beta du) + q^T (d o)
//
// Given S before a chunk and G after it, chunks are independent. With M_ij = D_ij o_i.(beta r)_j for j <= i,
// and N_ij = -D_ij (beta du)_i.(beta r)_j for j < i:
//
//   dq = d o S^T + M k            dk = (N k - d beta du S^T) + (M^T q + N^T k + e beta r G^T)
//
// The first part of dk is for what a key reads and the second for what it writes. A token's d multiplies
// what it reads and divides what it writes, which gives dg from the same sums.
//
// Narrowing. Every operand is one float16 term, which has three bits more than the bfloat16 that it serves.
// Z and P are at most 1. With beta from 0 to 2, no step lengthens a column of S or G, so the sum of the
// decayed inputs bounds it, and gives a unit without any look at the state. That bound may be 2^26 times too
// high before a bit is lost.
#pragma once

#include "arch/read_ahead.h"
#include "attention/tile.h"
#include "delta/chunk.h"
#include "gradients/params.h"

namespace hrx::delta::backward {

using gradients::kBackwards, gradients::kDirections, gradients::kForwards;
using Params = gradients::DeltaBackwardParams;

constexpr int kWidth = 128;  // narrower keys and values are padded
constexpr int kWidthTiles = kWidth / kTileSize, kWidthRuns = kWidth / kChunkSize;

enum Side { kQueries, kKeys, kSides };

// Of one chunk of one key head. Tokens past the end are zeros, here and in a Record.
struct Directions {
  Chunk rows[kSides][kChunkTokens][kWidthRuns];
  float gains[kSides][kChunkTokens];   // c and a
  float scales[kSides][kChunkTokens];  // from a row to its direction
};

struct alignas(kChunkBytes) ScanFactors {
  float beta[kChunkTokens];
  float recall[kChunkTokens];  // -d a, or e a
  float write[kChunkTokens];   // e beta a, or -d beta a
  float query[kChunkTokens];   // d c
  float decay;                 // d_last
  float entry_decay;           // the weakest, from the state that enters to a token
  float inputs;                // the sum of the peaks of beta v, or of o
  float lasting_inputs;        // the same, decayed to where the state leaves
};

struct Sweep {
  Chunk state[kWidth][kWidthRuns];     // S or G as it enters, in `unit`: [value channel][key channel]
  float values[kChunkTokens][kWidth];  // v or o, until the scan leaves r or du
  ScanFactors factors;
  float unit;
  char padding[108];  // to whole cache lines
};

// Of one chunk of one value head.
struct Record {
  Chunk triangles[kChunkTokens][2 * kChunkTokens / kChunkSize];  // a row of Z, then of P
  float log2_decays[kChunkTokens];                               // of d
  Sweep sweeps[kDirections];
};

HRX_DEVICE Record& record_of(const Params& p, int slot, int head) {
  return at<Record>(locate(p.forward.records, slot, head));
}
HRX_DEVICE Directions& directions_of(const Params& p, int slot, int key_head) {
  return at<Directions>(locate(p.key_records, slot, key_head));
}

using SlotChunk = Span<kChunkTokens>;

// A TileCopy's start, from packed rows.
template <class Copy, class Tile>
HRX_DEVICE void start_packed(Copy& copy, Tile& tile, const void* first,
                             int row_stride_bytes = Tile::kChunks * kChunkBytes) {
  const auto source = [&](int row, int ahead) HRX_INLINE_LAMBDA {
    return SourceRow{static_cast<const char*>(first) + ahead * row_stride_bytes, true,
                     static_cast<u32>(row * row_stride_bytes)};
  };
  copy.start(tile, source, Tile::kChunks);
}

}  // namespace hrx::delta::backward
