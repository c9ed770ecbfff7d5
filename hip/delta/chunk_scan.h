// Carries the state through a sequence's chunks; see chunk.h. A workgroup takes `columns` value columns of
// one head. Some of its waves hold the state and touch only LDS; each of `stages` teams feeds one LDS buffer.
//
// All waves tick together, and the state waves work on every tick. With one buffer a chunk takes two ticks:
// while one half of the buffer is worked on, the other is drained and refilled. With two buffers, which only
// Hopper has room for, a chunk takes one.
//
// The scan may start while the solve is running. Only the stagers wait for it, before they read a record.
#pragma once

#include "arch/roles.h"
#include "delta/chunk_staging.h"
#include "delta/chunk_state.h"

namespace hrx::delta {

template <class Config>
class ChunkScan {
  static constexpr int kKeyDim = Config::head_dim;
  static constexpr int kColumns = Config::columns;
  static constexpr int kStages = Config::stages;
  static constexpr int kStateWaves = kColumns / kTileSize;
  static constexpr int kTeamWaves = kStagingThreads / kWaveSize;
  // Waves take the four SIMDs in turn. The state waves set the pace, so where there are two, they get SIMDs
  // of their own.
  static constexpr u32 kFirstStateWave = kTeamWaves - kStateWaves;
  static_assert(kStateWaves == kTeamWaves || (kStateWaves == 2 && kStages == 1));
  static_assert(kStages <= 2 && Config::threads == (kStateWaves + kStages * kTeamWaves) * kWaveSize);

 public:
  using Params = DeltaParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    StagedChunk<kKeyDim, kColumns, Config::per_channel> stages[kStages];
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const u32 column_tiles = ceil_div(p.v.extent[kChannel], kColumns), heads = p.v.extent[kHead];
    const u32 group = group_index();
    const Sequence sequence = find_sequence(p.sequences, group / column_tiles / heads);
    const int tokens = chunked_tokens(p, sequence);
    // Waits even so, because the next kernel takes this one's end for the solve's.
    if (tokens == 0) return wait_for_previous_kernel();
    const ScanWork work = {sequence, tokens, ceil_div(tokens, kChunkTokens),
                           static_cast<int>(group / column_tiles % heads),
                           static_cast<int>(group % column_tiles * kColumns)};
    if (agreed(wave_index()) - kFirstStateWave < kStateWaves) {
      carry_state(p, work, shared);
    } else if constexpr (Config::per_channel) {
      with_format(
          [&]<class Format>(Format) HRX_INLINE_LAMBDA {
            feed<ChunkStager<Format, DecayedKeys<kKeyDim>, kColumns>>(reread(p), work, shared);
          },
          p.v);
    } else {
      const auto feed_as = [&]<class Format>(Format) HRX_INLINE_LAMBDA {
        if constexpr (Config::float32_keys || Format::dtype != DType::float32)
          feed<ChunkStager<Format, InputKeys<Format, kKeyDim>, kColumns>>(reread(p), work, shared);
      };
      with_format(feed_as, p.q, p.k, p.v);
    }
  }

 private:
  static HRX_DEVICE void end_tick() { barrier_across_roles(); }

  static HRX_DEVICE void carry_state(const Params& p, const ScanWork& work, Shared& shared) {
    ChunkState<Config> state;
    state.load(p.initial_state, work);
    end_tick();
    for (int chunk = 0; chunk < work.chunks; ++chunk) {
      state.advance(p, work, chunk, shared.stages[chunk & (kStages - 1)]);
      end_tick();
    }
    state.store(reread(p).final_state, work);
  }

  template <class Stager>
  static HRX_DEVICE void feed(const Params& p, const ScanWork& work, Shared& shared) {
    const int team = kStages == 1 ? 0 : (wave_index() - kStateWaves) / kTeamWaves;
    auto& staged = shared.stages[team];
    Stager stager(p, work);
    stager.fetch_rows(team);
    wait_for_previous_kernel();
    stager.fetch_record(team, team + kStages);
    const auto fetch_after = [&](int chunk) HRX_INLINE_LAMBDA {
      stager.fetch_rows(chunk + kStages);
      stager.fetch_record(chunk + kStages, chunk + 2 * kStages);
    };
    if constexpr (kStages == 1) {
      // The conversions come first: from later in the loop, ptxas would move them into the shorter tick.
      HRX_NO_UNROLL
      for (int chunk = 0;; ++chunk) {
        stager.template put<kReading>(staged);
        // On NVIDIA a wait is for all loads, so both halves are fetched together.
        Stager arrived = stager;
        fetch_after(chunk);
        end_tick();
        if (chunk > 0) stager.drain(chunk - 1, staged.values);
        if (chunk == work.chunks) break;
        arrived.template put<kWriting>(staged);
        end_tick();
      }
    } else {
      if (team == 1) end_tick();
      HRX_NO_UNROLL
      for (int chunk = team; chunk < work.chunks; chunk += kStages) {
        stager.template put<kBothHalves>(staged);
        fetch_after(chunk);
        end_tick();
        end_tick();
        stager.drain(chunk, staged.values);
      }
      // The team that does not have the last chunk sits out the tick in which it is worked on.
      if (work.chunks % 2 == team) end_tick();
    }
  }
};

}  // namespace hrx::delta
