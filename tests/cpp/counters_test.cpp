// Built for gfx11 and for gfx12: the counters on access patterns whose cost is known.
#include <initializer_list>

#include "arch/arch.h"
#include "check.h"

using namespace hrx;

constexpr bool kGfx12 = kOperandWords == 4;
Chunk memory[64];

using Body = void (*)(Chunk* lds, int lane);

// Of one wave, with the first half of `memory` watched.
sim::Counts count(Body body) {
  const sim::Kernel kernel = {[](const void* params, void* lds) {
                                (*static_cast<const Body*>(params))(static_cast<Chunk*>(lds), lane_index());
                              },
                              kWaveSize, 256 * sizeof(Chunk), sizeof(Body)};
  sim::Counts counts;
  hrx_sim_start_counting(memory, sizeof memory / 2);
  CHECK(!hrx_sim_launch(&kernel, 1, &body, true));
  hrx_sim_stop_counting(&counts);
  return counts;
}

u64 conflicts(Body body) {
  const sim::Counts counts = count(body);
  CHECK(counts.lds_accesses == 1 && counts.global_loads == 0);
  return counts.bank_conflicts;
}

int main() {
  CHECK(conflicts([](Chunk* lds, int lane) { load_whole(lds[lane / 4].word[lane % 4]); }) == 0);
  CHECK(conflicts([](Chunk* lds, int) { load_whole(lds[0].word[0]); }) == 0);
  CHECK(conflicts([](Chunk* lds, int lane) { load_whole(lds[lane].word[0]); }) == 3);
  CHECK(conflicts([](Chunk* lds, int lane) { store_whole(lds[8 * lane].word[0], 0u); }) == 31);
  CHECK(conflicts([](Chunk* lds, int lane) { load_whole(lds[lane]); }) == 0);
  CHECK(conflicts([](Chunk* lds, int lane) { store_whole(lds[2 * lane], {}); }) == 4);
  // Lanes 20-23 on the banks of lanes 0-3, and so on: only gfx11's reads serve them together.
  CHECK(conflicts([](Chunk* lds, int lane) { load_whole(lds[lane ^ lane / 16 * 4]); }) == (kGfx12 ? 0 : 4));
  CHECK(conflicts([](Chunk* lds, int lane) { store_whole(lds[lane ^ lane / 16 * 4], {}); }) == 0);

  const sim::Counts twice = count([](Chunk*, int lane) {
    for (int first : {0, 0, 32}) load_whole(memory[first + lane]);
  });
  CHECK(twice.global_loads == 2 && twice.global_bytes == 1024 && twice.lds_accesses == 0);
  CHECK(count([](Chunk*, int lane) { load_whole(memory[lane / 2]); }).global_bytes == 256);
}
