// Carries the state through a sequence's chunks; see chunk.h. A workgroup takes `columns` value columns of
// one head. Its first waves hold the state and touch only LDS; each of `stages` teams feeds one LDS buffer.
//
// All waves tick together. A buffer is filled on one tick, worked on in the next, and drained and refilled in
// the one after. With two buffers the state waves work on every tick, with one on every other.
#pragma once

#include "delta/chunk_state.h"

namespace hrx::delta {

template <class Config>
class ChunkScan {
  static constexpr int kKeyDim = Config::head_dim;
  static constexpr int kColumns = Config::columns;
  static constexpr int kStages = Config::stages;
  static constexpr int kTicksPerChunk = 2 / kStages;
  static constexpr int kStateWaves = kColumns / kTileSize;
  static constexpr int kTeamWaves = kStagingThreads / kWaveSize;
  static_assert(kStateWaves % kTeamWaves == 0 &&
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
    const ScanWork work = {sequence, chunked_tokens(p, sequence),
                           static_cast<int>(group / column_tiles % heads),
                           static_cast<int>(group % column_tiles * kColumns)};
    if (work.tokens == 0) return;
    // Draining the last chunk needs no barrier after it.
    const int ticks = (ceil_div(work.tokens, kChunkTokens) - 1) * kTicksPerChunk + 2;
    if (wave_index() < kStateWaves) {
      carry_state(p, work, ticks, shared);
    } else {
      feed(p, work, ticks, shared);
    }
  }

 private:
  // Both kinds of wave meet here.
  static HRX_DEVICE void end_tick() { barrier(); }

  static HRX_DEVICE void carry_state(const Params& p, const ScanWork& work, int ticks, Shared& shared) {
    ChunkState<kKeyDim, kColumns> state;
    state.load(p.initial_state, work);
    end_tick();
    for (int tick = 1; tick < ticks; ++tick) {
      if ((tick - 1) % kTicksPerChunk == 0) {
        auto& chunk = shared.stages[(tick - 1) % kStages];
        if (wave_uniform(chunk.factors.precise)) {
          state.template advance<true>(chunk, keys_have_two_terms(p));
        } else {
          state.template advance<false>(chunk, keys_have_two_terms(p));
        }
      }
      end_tick();
    }
    state.store(p.final_state, work);
  }

  static HRX_DEVICE void feed(const Params& p, const ScanWork& work, int ticks, Shared& shared) {
    const int team = kStages == 1 ? 0 : (wave_index() - kStateWaves) / kTeamWaves;
    auto& staged = shared.stages[team];
    ChunkStager<kKeyDim, kColumns> stager(p, work, team);
    // The team's first turn, two ticks before it fills its buffer, only fetches.
    for (int tick = -2, chunk = team - kStages; tick <= ticks; ++tick) {
      if ((tick & 1) == team) {
        if (chunk >= kStages) stager.drain(chunk - kStages, staged);
        if (chunk >= 0) stager.put(chunk, staged);
        chunk += kStages;
        stager.fetch(chunk, chunk + kStages);
      }
      if (tick >= 0 && tick < ticks) end_tick();
    }
  }
};

}  // namespace hrx::delta
