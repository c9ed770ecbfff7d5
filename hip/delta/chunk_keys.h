// The two sources of the scan's queries and keys. Each holds a chunk in a staging team's registers.
#pragma once

#include "delta/chunk.h"

namespace hrx::delta {

// The state waves first read the state, and then write to it. Each half has its own part of a StagedChunk.
enum Half { kReading = 1, kWriting = 2, kBothHalves = 3 };

template <int KeyDim, int Columns, bool PerChannel>
struct StagedChunk {
  // Reading takes the rows of these, and writing their columns.
  GroupProducts::TwoWay<kChunkTokens, KeyDim> keys, key_remainders;
  GroupProducts::OneWay<kChunkTokens, KeyDim> queries;
  // Writing takes the rest.
  Triangles::Tile high, low;
  FloatTile<kChunkTokens, Columns> values;  // v on the way in and the output on the way out
  ChunkFactors factors;
  alignas(kChunkBytes) float channel_decay[PerChannel ? KeyDim : 1];
};

// In panels of 64 channels: with more lanes to a row, they would meet in the banks of the transposed keys.
template <int KeyDim>
using KeyRows = ChunkRows<64, KeyDim / 64>;

// A chunk that is only ever copied whole would be kept in scratch memory, not in registers.
HRX_DEVICE Chunk by_words(const Chunk& chunk) {
  return {{chunk.word[0], chunk.word[1], chunk.word[2], chunk.word[3]}};
}

// With one decay for each head: the inputs themselves, scaled to their directions.
template <class Format, int KeyDim>
class InputKeys {
  using Rows = KeyRows<KeyDim>;
  static constexpr int kPanels = KeyDim / 64;
  static_assert(Rows::kTokens == 2);

 public:
  HRX_DEVICE InputKeys(const DeltaParams& p, const ScanWork& work)
      : two_terms_(Format::kVectors ? Format::dtype == DType::float32 : keys_have_two_terms(p)),
        queries_(Rows::template fetch<Format>(p.q, work.sequence, key_head_of(p, work.head))),
        keys_(Rows::template fetch<Format>(p.k, work.sequence, key_head_of(p, work.head))) {}

  HRX_DEVICE void fetch_rows(int first_token, int end) {
    keys_.start(first_token + Rows::first_token(), end);
    queries_.start(first_token + Rows::first_token(), end);
  }

  HRX_DEVICE void fetch_record(ChunkRecord& record, bool) {
    query_scales_ = *reinterpret_cast<const Scales*>(&record.query_scale[Rows::first_token()]);
    key_scales_ = *reinterpret_cast<const Scales*>(&record.key_scale[Rows::first_token()]);
  }

  template <Half Part, class Staged>
  HRX_DEVICE void put(Staged& staged, bool) {
    HRX_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const int row = Rows::first_token(), index = Rows::run_index(panel);
      if constexpr (Part & kReading) {
        HRX_UNROLL
        for (int i = 0; i < 2; ++i) {
          const Run key = scaled(keys_.run(i, panel), key_scales_.value[i]);
          directions_[panel][i] = to_float16(key);
          if (two_terms_) remainders_[panel][i] = second_float16_terms(key);
          store_whole(staged.queries.chunk(row + i, index),
                      to_float16(scaled(queries_.run(i, panel), query_scales_.value[i])));
          if (Format::dtype == DType::float32)
            schedule_boundary();  // converted all at once, they would spill
        }
        staged.keys.store_by_row(row, index, directions_[panel]);
        if (two_terms_) staged.key_remainders.store_by_row(row, index, remainders_[panel]);
      }
      if constexpr (Part & kWriting) {
        staged.keys.store_by_column(row, index, directions_[panel]);
        if (two_terms_) staged.key_remainders.store_by_column(row, index, remainders_[panel]);
      }
    }
  }

 private:
  struct alignas(2 * sizeof(float)) Scales {
    float value[2];
  };

  const bool two_terms_;
  typename Rows::template Fetch<Format> queries_, keys_;
  Scales query_scales_ = {}, key_scales_ = {};
  Chunk directions_[kPanels][2] = {}, remainders_[kPanels][2] = {};
};

// With a decay for each channel: what the solve has made of them.
template <int KeyDim>
class DecayedKeys {
  using Rows = KeyRows<KeyDim>;
  using Operands = DecayedOperands<KeyDim>;
  static constexpr int kPanels = KeyDim / 64;
  using Held = Chunk[kPanels][2];
  static_assert(KeyDim == kStagingThreads, "a thread for each channel's decay");

 public:
  HRX_DEVICE DecayedKeys(const DeltaParams&, const ScanWork&) {}

  HRX_DEVICE void fetch_rows(int, int) {}

  HRX_DEVICE void fetch_record(ChunkRecord& record, bool two_terms) {
    const Operands& operands = Operands::after(record);
    fetch(queries_, operands.queries);
    fetch(keys_, operands.keys);
    if (two_terms) fetch(remainders_, operands.lasting_remainders);
    fetch(lasting_, operands.lasting_keys);
    decay_ = operands.decay[team_member()];
  }

  template <Half Part, class Staged>
  HRX_DEVICE void put(Staged& staged, bool two_terms) const {
    HRX_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const int row = Rows::first_token(), index = Rows::run_index(panel);
      if constexpr (Part & kReading) {
        HRX_UNROLL
        for (int i = 0; i < 2; ++i)
          store_whole(staged.queries.chunk(row + i, index), by_words(queries_[panel][i]));
        staged.keys.store_by_row(row, index, {by_words(keys_[panel][0]), by_words(keys_[panel][1])});
      }
      if constexpr (Part & kWriting) {
        staged.keys.store_by_column(row, index, {by_words(lasting_[panel][0]), by_words(lasting_[panel][1])});
        if (two_terms) {
          HRX_SIDE_PATH("precise");
          staged.key_remainders.store_by_column(
              row, index, {by_words(remainders_[panel][0]), by_words(remainders_[panel][1])});
        }
      }
    }
    if constexpr (Part & kWriting) staged.channel_decay[team_member()] = decay_;
  }

 private:
  static HRX_DEVICE void fetch(Held& held, const typename Operands::Matrix& matrix) {
    HRX_UNROLL
    for (int i = 0; i < 2 * kPanels; ++i) {
      copy_chunk(held[i / 2][i % 2], load_whole(matrix[Rows::first_token() + i % 2][Rows::run_index(i / 2)]));
    }
  }

  Held queries_ = {}, keys_ = {}, lasting_ = {}, remainders_ = {};
  float decay_ = 0;
};

}  // namespace hrx::delta
