// Carries the state through a sequence's chunks; see chunk.h. A workgroup takes `columns` value columns of
// one head. Its first waves hold the state and touch only LDS; each of `stages` teams feeds one LDS buffer.
//
// All waves tick together. A buffer is filled on one tick, worked on in the next, and drained and refilled in
// the one after. With two buffers the state waves work on every tick, with one on every other.
//
// The scan may start while the solve is running. Only the stagers wait for it, before they read a record.
#pragma once

#include "arch/roles.h"
#include "delta/chunk_state.h"

namespace hrx::delta {

template <class Config>
class ChunkScan {
  static constexpr int kKeyDim = Config::head_dim;
  static constexpr int kColumns = Config::columns;
  static constexpr int kStages = Config::stages;
  static constexpr int kStateWaves = kColumns / kTileSize;
  static constexpr int kTeamWaves = kStagingThreads / kWaveSize;
  static_assert(kStages <= 2 && kStateWaves % kTeamWaves == 0 &&
                Config::threads == (kStateWaves + kStages * kTeamWaves) * kWaveSize);

 public:
  using Params = DeltaParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    StagedChunk<kKeyDim, kColumns> stages[kStages];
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
    if (wave_index() < kStateWaves) {
      carry_state(p, work, shared);
    } else {
      const auto feed_as = [&]<class Format>(Format) HRX_INLINE_LAMBDA {
        if constexpr (Config::float32_keys || Format::dtype != DType::float32)
          feed<Format>(reread(p), work, shared);
      };
      with_format(feed_as, p.q, p.k, p.v);
    }
  }

 private:
  static HRX_DEVICE void end_tick() { barrier_across_roles(); }

  static HRX_DEVICE void carry_state(const Params& p, const ScanWork& work, Shared& shared) {
    ChunkState<kKeyDim, kColumns, Config::float32_keys> state;
    state.load(p.initial_state, work);
    if (kStages == 2) end_tick();
    for (int chunk = 0; chunk < work.chunks; ++chunk) {
      if (kStages == 1) end_tick();
      state.advance(shared.stages[chunk & (kStages - 1)], Config::float32_keys && keys_have_two_terms(p));
      end_tick();
    }
    state.store(reread(p).final_state, work);
  }

  template <class Format>
  static HRX_DEVICE void feed(const Params& p, const ScanWork& work, Shared& shared) {
    const int team = kStages == 1 ? 0 : (wave_index() - kStateWaves) / kTeamWaves;
    auto& staged = shared.stages[team];
    ChunkStager<Format, kKeyDim, kColumns> stager(p, work);
    stager.fetch_rows(team);
    wait_for_previous_kernel();
    stager.fetch_record(team, team + kStages);
    if (team == 1) end_tick();
    HRX_NO_UNROLL
    for (int chunk = team; chunk < work.chunks; chunk += kStages) {
      stager.put(staged);
      stager.fetch_rows(chunk + kStages);
      stager.fetch_record(chunk + kStages, chunk + 2 * kStages);
      end_tick();
      end_tick();
      stager.drain(chunk, staged);
    }
    // The team that does not have the last chunk sits out the tick in which it is worked on.
    if (kStages == 2 && work.chunks % 2 == team) end_tick();
  }
};

}  // namespace hrx::delta
