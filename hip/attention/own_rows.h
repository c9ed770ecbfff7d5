// How a wave's own rows of a quantised cache wait between their loads and their widening: in the registers of
// the lanes that widen them, or in LDS where copies go straight there.
//
// `Dealing` says which channels of which rows a lane takes. read() calls `widen(format, bytes)`, where
// `bytes(row, run)` gives RunBytes, or else `take(runs)` with 16-bit values.
#pragma once

#include "arch/loose_rows.h"
#include "attention/cache_piece.h"

namespace hrx::attention {

// `read(chunk, row, run of the head)` gives 16-bit values.
template <class Dealing, class Read>
HRX_DEVICE void read_runs(typename Dealing::Runs& runs, const Read& read) {
  const u32 channel = pinned(Dealing::wave_channel() + Dealing::channel());
  HRX_UNROLL
  for (int i = 0; i < Dealing::kRows * Dealing::kRuns; ++i) {
    Chunk& run = runs[i / Dealing::kRuns][i % Dealing::kRuns];
    read(run, i / Dealing::kRuns, channel / kChunkSize + i % Dealing::kRuns);
    if (Dealing::kChannels < kChunkSize && channel % kChunkSize)
      run.word[0] = run.word[2], run.word[1] = run.word[3];
  }
}

template <class Dealing>
class HeldRows {
  static constexpr int kPieceChannels = lesser(Dealing::kChannels, kBlockChannels);
  static constexpr int kPieces = Dealing::kChannels / kPieceChannels, kPieceRuns = Dealing::kRuns / kPieces;

 public:
  struct Shared {};

  HRX_DEVICE explicit HeldRows(const CacheSide& side) : way_(side) {
    HRX_UNROLL
    for (int i = 0; i < kPieces; ++i)
      channels_[i] = side.channel_to_read(Dealing::wave_channel() + Dealing::channel() + i * kPieceChannels);
  }

  template <class Source>
  HRX_DEVICE void start(const CacheSide& side, Shared&, const Source& source) {
    way_.start(side, [&](const auto& start_piece) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int r = 0; r < Dealing::kRows; ++r) {
        const SourceRow row = source(Dealing::key(lane_index(), 0), Dealing::key(0, r));
        HRX_UNROLL
        for (int i = 0; i < kPieces; ++i) start_piece(pieces_[r][i], row, channels_[i]);
      }
    });
  }
  HRX_DEVICE void prepare(const CacheSide&, Shared&) const {}

  template <class Widen, class Take>
  HRX_DEVICE void read(const AttentionParams& p, const Shared&, const Widen& widen, const Take& take) const {
    way_.finish(
        [&](CacheFormat format) HRX_INLINE_LAMBDA {
          widen(format, [&](int row, int run) HRX_INLINE_LAMBDA {
            return pieces_[row][run / kPieceRuns].run(format, run % kPieceRuns);
          });
        },
        [&](bool plain) HRX_INLINE_LAMBDA {
          const CacheSide side = {reread(p), Dealing::kOfValues};
          typename Dealing::Runs runs;
          const auto read_as = [&](bool as_plain) HRX_INLINE_LAMBDA {
            read_runs<Dealing>(runs, [&](Chunk& to, int row, int run) HRX_INLINE_LAMBDA {
              read_late<typename Dealing::Element>(to, side, as_plain, pieces_[row][0].place(), run);
            });
          };
          plain ? read_as(true) : read_as(false);
          take(runs);
        });
  }

 private:
  const PieceWay way_;
  u32 channels_[kPieces];
  CachePiece<kPieceChannels> pieces_[Dealing::kRows][kPieces] = {};
};

// Whether StagedRows::read_tails must follow the copies.
HRX_DEVICE bool tails_are_late(const AttentionParams& p) {
  return CacheSide{p, false}.ends_within_a_chunk() || CacheSide{p, true}.ends_within_a_chunk();
}

template <class Dealing>
class StagedRows {
  using Rows = LooseRows<Dealing::kWaveChannels / kBlockChannels * kQ8BlockBytes, Dealing::kWaves>;

 public:
  using Shared = typename Rows::Shared;

  // LDS has no room for plain rows.
  HRX_DEVICE explicit StagedRows(const CacheSide& side)
      : way_(side, true),
        rows_(bytes_before(side, 0),
              way_.plain() ? 0 : bytes_before(side, Dealing::kWaveChannels) - bytes_before(side, 0),
              Dealing::key(lane_index(), 0), tails_are_late(side.p)) {
    const RunPlace first = place_run(side.format(), Dealing::channel() / kChunkSize);
    first_byte_ = kept(first.first_byte), scale_byte_ = kept(first.scale_byte);
  }

  template <class Source>
  HRX_DEVICE void start(const CacheSide&, Shared& shared, const Source& source) const {
    rows_.start(shared, source);
  }

  HRX_DEVICE void read_tails(Shared& shared) const { rows_.read_tails(shared); }

  // Past a short head, a NaN in K would spoil the scores. V's columns there are dropped.
  HRX_DEVICE void prepare(const CacheSide& side, Shared& shared) const {
    if (HRX_RARELY(side.channels() < Dealing::kHeadChannels)) rows_.clear(shared);
  }

  template <class Widen, class Take>
  HRX_DEVICE void read(const AttentionParams& p, Shared& shared, const Widen& widen, const Take& take) const {
    way_.finish(
        [&](CacheFormat format) HRX_INLINE_LAMBDA {
          widen(format, [&](int row, int run) HRX_INLINE_LAMBDA -> RunBytes {
            const int key = Dealing::key(0, row);
            const int ahead = (place_run(format, run).first_byte - place_run(format, 0).first_byte) / 4;
            return {{rows_.word(shared, key, first_byte_, ahead),
                     rows_.word(shared, key, first_byte_, ahead + 1)},
                    rows_.half_word(shared, key, scale_byte_)};
          });
        },
        [&](bool) HRX_INLINE_LAMBDA {
          const CacheSide side = {p, Dealing::kOfValues};
          const u64 origin = reinterpret_cast<u64>(side.rows().data) + bytes_before(side, 0);
          typename Dealing::Runs runs;
          read_runs<Dealing>(runs, [&](Chunk& to, int row, int run) HRX_INLINE_LAMBDA {
            const RowPlace place = {rows_.place(shared, Dealing::key(0, row)).bits - origin};
            read_late<typename Dealing::Element>(to, side, true, place, run);
          });
          take(runs);
        });
  }

 private:
  // In a row, before one of the wave's channels.
  static HRX_DEVICE u32 bytes_before(const CacheSide& side, int channel) {
    return lesser<int>(Dealing::wave_channel() + channel, side.channels()) * block_bytes(side.format()) /
           kBlockChannels;
  }

  const PieceWay way_;
  const Rows rows_;
  u32 first_byte_, scale_byte_;  // of this lane's channels
};

template <class Dealing>
using OwnRows = Either<kCopiesWaitInRegisters, HeldRows<Dealing>, StagedRows<Dealing>>;

}  // namespace hrx::attention
