// Brings a chunk from global memory into LDS for the scan, and takes its outputs back.
#pragma once

#include "delta/chunk_keys.h"

namespace hrx::delta {

// One team of kStagingThreads threads. A chunk waits in its registers between fetch and put.
template <class Format, class Keys, int Columns>
class ChunkStager {
  using ValueRows = ChunkRows<Columns>;
  using Values = FloatTile<kChunkTokens, Columns>;
  static constexpr int kShortColumns = Triangles::kCount - kStagingThreads;
  static constexpr int kFactorChunks = sizeof(ChunkFactors) / kChunkBytes;
  static_assert(kShortColumns + kFactorChunks <= kStagingThreads);

 public:
  HRX_DEVICE ChunkStager(const DeltaParams& p, const ScanWork& work)
      : p_(p),
        work_(work),
        first_record_(locate(p.records, ChunkSlots::first_of(p.sequences, work.sequence), work.head)),
        first_output_(locate(p.out, work.sequence.batch, work.sequence.first_token, work.head)),
        output_is_vectors_(Format::kVectors && moves_as_vectors(p.out, Format::dtype)),
        keys_(p, work),
        values_(ValueRows::template fetch<Format>(p.v, work.sequence, work.head, work.first_column)) {}

  // `chunk` may lie past the end.
  HRX_DEVICE void fetch_rows(int chunk) {
    keys_.fetch_rows(chunk * kChunkTokens, work_.tokens);
    values_.start(chunk * kChunkTokens + ValueRows::first_token(), work_.tokens);
  }

  // `next_chunk` is the one that this team fetches after `chunk`. Either may lie past the end.
  HRX_DEVICE void fetch_record(int chunk, int next_chunk) {
    ChunkRecord& record = record_of(chunk);
    const int member = team_member();
    two_terms_ = next_two_terms_ != 0;
    if (two_terms_) low_[0] = by_words(record.low.chunks[member]);
    if (two_terms_ && member < kShortColumns) low_[1] = by_words(record.low.chunks[kStagingThreads + member]);
    high_[0] = by_words(record.high.chunks[member]);
    const Chunk* factors = reinterpret_cast<const Chunk*>(&record.factors);
    high_[1] =
        by_words(*(member < kShortColumns ? &record.high.chunks[kStagingThreads + member]
                                          : &factors[lesser(member - kShortColumns, kFactorChunks - 1)]));
    keys_.fetch_record(record, two_terms_);
    // One fetch early, because it decides what that fetch reads.
    next_two_terms_ = record_of(next_chunk).factors.second_terms;
  }

  template <Half Part, class Staged>
  HRX_DEVICE void put(Staged& staged) {
    keys_.template put<Part>(staged, two_terms_);
    if constexpr (Part & kWriting) {
      HRX_UNROLL
      for (int i = 0; i < ValueRows::kTokens; ++i) {
        staged.values.store(ValueRows::first_token() + i, ValueRows::run_index(), values_.run(i));
      }
      const int member = team_member();
      store_whole(Triangles::in_tile(staged.high, member), by_words(high_[0]));
      if (two_terms_) store_whole(Triangles::in_tile(staged.low, member), by_words(low_[0]));
      if (member < kShortColumns) {
        store_whole(Triangles::in_tile(staged.high, kStagingThreads + member), by_words(high_[1]));
        if (two_terms_)
          store_whole(Triangles::in_tile(staged.low, kStagingThreads + member), by_words(low_[1]));
      } else if (member < kShortColumns + kFactorChunks) {
        store_whole(reinterpret_cast<Chunk*>(&staged.factors)[member - kShortColumns], by_words(high_[1]));
      }
    }
    GroupProducts::publish_tiles();
  }

  // A thread drains the very places that it fills, so put() may follow without a barrier.
  HRX_DEVICE void drain(int chunk, Values& outputs) const {
    const int channel = work_.first_column + ValueRows::run_index() * kChunkSize;
    const int token = chunk * kChunkTokens + ValueRows::first_token();
    const int live = channel < p_.out.extent[kChannel] ? work_.tokens - token : 0;
    const i64 token_stride_bytes = p_.out.stride_bytes[kToken];
    char* row = first_output_ + token * token_stride_bytes;
    if (output_is_vectors_) {
      row += channel * p_.out.stride_bytes[kChannel];
      HRX_UNROLL
      for (int i = 0; i < ValueRows::kTokens; ++i, row += token_stride_bytes) {
        const Run run = output_run(outputs, i);
        if (i < live) store_vector_run<Format>(row, run);
      }
    } else {
      HRX_NO_UNROLL
      for (int i = 0; i < lesser(live, ValueRows::kTokens); ++i, row += token_stride_bytes) {
        store_run(p_.out, row, pinned(channel), output_run(outputs, i));
      }
    }
  }

 private:
  static HRX_DEVICE Run output_run(Values& outputs, int i) {
    return outputs.load(ValueRows::first_token() + i, ValueRows::run_index());
  }

  // The last record stands in for those past the end.
  HRX_DEVICE ChunkRecord& record_of(int chunk) const {
    return at<ChunkRecord>(first_record_ + lesser(chunk, work_.chunks - 1) * p_.records.stride_bytes[0]);
  }

  const DeltaParams& p_;
  const ScanWork& work_;
  char *const first_record_, *const first_output_;
  const bool output_is_vectors_;
  Keys keys_;
  typename ValueRows::template Fetch<Format> values_;
  int next_two_terms_ = true;  // the first fetch takes the second terms unseen, rather than wait to know
  bool two_terms_ = false;
  Chunk high_[2] = {}, low_[2] = {};  // threads without a second chunk of `high` hold the factors there
};

}  // namespace hrx::delta
