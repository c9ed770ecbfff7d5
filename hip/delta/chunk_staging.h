// Brings a chunk from global memory into LDS for the scan, and takes its outputs back.
#pragma once

#include "arch/two_way_tile.h"
#include "delta/chunk.h"

namespace hrx::delta {

// The share of one workgroup of the scan.
struct ScanWork {
  Sequence sequence;
  int tokens;
  int head, first_column;
};

template <int KeyDim, int Columns>
struct StagedChunk {
  using KeyTile = TwoWayTile<kChunkTokens, KeyDim>;
  KeyTile keys, key_remainders;
  RowTile<kChunkTokens, KeyDim> queries;
  Triangles::Tile high, low;
  // v on the way in and the output on the way out. The padding spreads tokens over the banks.
  alignas(kChunkBytes) float values[kChunkTokens][Columns + 4];
  ChunkFactors factors;
};

// One team of kStagingThreads threads. A chunk waits in its registers between fetch() and put().
template <int KeyDim, int Columns>
class ChunkStager {
  using KeyRows = ChunkRows<KeyDim>;
  using ValueRows = ChunkRows<Columns>;
  using Staged = StagedChunk<KeyDim, Columns>;
  static constexpr int kShortColumns = Triangles::kCount - kStagingThreads;
  static constexpr int kFactorChunks = sizeof(ChunkFactors) / kChunkBytes;
  static_assert(kShortColumns + kFactorChunks <= kStagingThreads);

 public:
  HRX_DEVICE ChunkStager(const DeltaParams& p, const ScanWork& work, int first_chunk)
      : p_(p),
        work_(work),
        first_slot_(ChunkSlots::first_of(p.sequences, work.sequence)),
        queries_(KeyRows::fetch(p.q, work.sequence, key_head_of(p, work.head))),
        keys_(KeyRows::fetch(p.k, work.sequence, key_head_of(p, work.head))),
        values_(ValueRows::fetch(p.v, work.sequence, work.head, work.first_column)) {
    read_precise(first_chunk);
  }

  // `next_chunk` is the one that this team fetches after `chunk`.
  HRX_DEVICE void fetch(int chunk, int next_chunk) {
    if (chunk * kChunkTokens >= work_.tokens) return;
    const ChunkRecord& record = record_at(p_, first_slot_ + chunk, work_.head);
    const int member = team_member();
    precise_ = next_precise_;
    if (precise_) {
      low_[0] = by_words(record.low.chunks[member]);
      if (member < kShortColumns) low_[1] = by_words(record.low.chunks[kStagingThreads + member]);
    }
    high_[0] = by_words(record.high.chunks[member]);
    const Chunk* factors = reinterpret_cast<const Chunk*>(&record.factors);
    high_[1] =
        by_words(*(member < kShortColumns ? &record.high.chunks[kStagingThreads + member]
                                          : &factors[lesser(member - kShortColumns, kFactorChunks - 1)]));
    query_scales_ = *reinterpret_cast<const Scales*>(&record.query_scale[KeyRows::first_token()]);
    key_scales_ = *reinterpret_cast<const Scales*>(&record.key_scale[KeyRows::first_token()]);
    read_precise(next_chunk);
    keys_.start(key_token(chunk), work_.tokens);
    queries_.start(key_token(chunk), work_.tokens);
    values_.start(value_token(chunk), work_.tokens);
  }

  HRX_DEVICE void put(int chunk, Staged& staged) const {
    if (chunk * kChunkTokens >= work_.tokens) return;
    const int member = team_member();
    Triangles::in_tile(staged.high, member) = by_words(high_[0]);
    if (precise_) Triangles::in_tile(staged.low, member) = by_words(low_[0]);
    if (member < kShortColumns) {
      Triangles::in_tile(staged.high, kStagingThreads + member) = by_words(high_[1]);
      if (precise_) Triangles::in_tile(staged.low, kStagingThreads + member) = by_words(low_[1]);
    } else if (member < kShortColumns + kFactorChunks) {
      reinterpret_cast<Chunk*>(&staged.factors)[member - kShortColumns] = by_words(high_[1]);
    }

    Run values[ValueRows::kTokens];
    values_.finish(value_token(chunk), work_.tokens, values);
    HRX_UNROLL
    for (int i = 0; i < ValueRows::kTokens; ++i) store_aligned_floats(value_run(staged, i), values[i]);

    Run runs[KeyRows::kTokens];
    keys_.finish(key_token(chunk), work_.tokens, runs);
    HRX_UNROLL
    for (int i = 0; i < KeyRows::kTokens; i += 2) {
      runs[i] = scaled(runs[i], key_scales_.value[i]);
      runs[i + 1] = scaled(runs[i + 1], key_scales_.value[i + 1]);
      staged.keys.store_pair(KeyRows::first_token() + i, KeyRows::run_index(), to_float16(runs[i]),
                             to_float16(runs[i + 1]));
    }
    if (keys_have_two_terms(p_)) {
      HRX_UNROLL
      for (int i = 0; i < KeyRows::kTokens; i += 2) {
        staged.key_remainders.store_pair(KeyRows::first_token() + i, KeyRows::run_index(),
                                         second_float16_terms(runs[i]), second_float16_terms(runs[i + 1]));
      }
    }
    queries_.finish(key_token(chunk), work_.tokens, runs);
    HRX_UNROLL
    for (int i = 0; i < KeyRows::kTokens; ++i) {
      staged.queries.chunk(KeyRows::first_token() + i, KeyRows::run_index()) =
          to_float16(scaled(runs[i], query_scales_.value[i]));
    }
  }

  // A thread drains the very places that it fills, so put() may follow without a barrier.
  HRX_DEVICE void drain(int chunk, Staged& staged) const {
    const int channel = work_.first_column + ValueRows::run_index() * kChunkSize;
    HRX_UNROLL
    for (int i = 0; i < ValueRows::kTokens; ++i) {
      const int token = value_token(chunk) + i;
      if (token >= work_.tokens) continue;
      store_run(p_.out, locate(p_.out, work_.sequence.batch, work_.sequence.first_token + token, work_.head),
                channel, load_aligned_floats(value_run(staged, i)));
    }
  }

 private:
  struct alignas(KeyRows::kTokens * sizeof(float)) Scales {
    float value[KeyRows::kTokens];
  };

  // A chunk that is only ever copied whole would be kept in scratch memory, not in registers.
  static HRX_DEVICE Chunk by_words(const Chunk& chunk) {
    return {{chunk.word[0], chunk.word[1], chunk.word[2], chunk.word[3]}};
  }
  static HRX_DEVICE int team_member() { return thread_index() % kStagingThreads; }
  static HRX_DEVICE int key_token(int chunk) { return chunk * kChunkTokens + KeyRows::first_token(); }
  static HRX_DEVICE int value_token(int chunk) { return chunk * kChunkTokens + ValueRows::first_token(); }
  static HRX_DEVICE float* value_run(Staged& staged, int i) {
    return &staged.values[ValueRows::first_token() + i][ValueRows::run_index() * kChunkSize];
  }

  // One fetch early, because it decides what that fetch reads.
  HRX_DEVICE void read_precise(int chunk) {
    if (chunk * kChunkTokens >= work_.tokens) return;
    next_precise_ = record_at(p_, first_slot_ + chunk, work_.head).factors.precise;
  }

  const DeltaParams& p_;
  const ScanWork& work_;
  const int first_slot_;
  typename KeyRows::Fetch queries_, keys_;
  typename ValueRows::Fetch values_;
  Scales query_scales_ = {}, key_scales_ = {};
  Chunk high_[2] = {}, low_[2] = {};  // threads without a second chunk of `high` hold the factors there
  int precise_ = 0, next_precise_ = 0;
};

}  // namespace hrx::delta
