// Counts LDS bank conflicts and global bytes. It sees the accesses that go through load_whole, store_whole
// and load_unaligned, and only between hrx_sim_start_counting and hrx_sim_stop_counting.
#pragma once

#include <cstddef>
#include <cstdint>
#include <source_location>

#include "sim/wave.h"

namespace hrx::sim {

struct Counts {
  std::uint64_t lds_accesses;    // instructions of a wave
  std::uint64_t bank_conflicts;  // cycles that they spend waiting for a bank
  std::uint64_t global_loads;    // instructions of a wave, in the watched range
  std::uint64_t global_bytes;    // that they fetch; lanes of one instruction share what they both ask for
};

// In gfx11's 16-byte LDS read, lanes 0-3 go with lanes 20-23, and so on. Elsewhere neighbours go together.
enum class Access : std::uint8_t { write, read, gfx11_read };

extern bool counting;

// A line in one instance of a template, so that a lane which skips a row of K keeps its turns for V.
using Site = std::source_location;

// Lanes that come to one `site` equally often are taken to share an instruction.
void record(const void* address, int bytes, Access access, Site site);
// Turns what the lanes of this thread's wave have recorded into counts.
void tally_wave(const void* lds, std::size_t lds_bytes);

}  // namespace hrx::sim

// Global loads count if they start in the `bytes` bytes from `watched`. Call these while no kernel runs.
HRX_EXPORT void hrx_sim_start_counting(const void* watched, std::size_t bytes);
HRX_EXPORT void hrx_sim_stop_counting(hrx::sim::Counts* counts);
