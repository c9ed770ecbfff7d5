// Looks up a wide head's keys four tiles at a time.
//
// A read of the list or the page table queues behind the rows that are on their way. Tile by tile, only one
// tile would ever be in flight.
#pragma once

#include "arch/hopper.h"
#include "attention/work.h"

namespace hrx::attention::hopper {

struct Key {
  int index;  // -1 for a dead slot
  KeyPlace place;
};

class KeysAhead {
  static constexpr u32 kTileSlots = 64, kWaveSlots = kTileSlots / kSquadWaves;
  static constexpr u32 kHeld = 2, kSlots = kHeld * kSquadThreads;

 public:
  // Starts the first look-up's reads, ahead of the queries.
  static HRX_DEVICE void prefetch_list(const AttentionParams& p, const Work& work) {
    const int slot = work.slots.range.begin + thread_index() * kHeld;
    if (slot < work.slots.range.end) prefetch(work.slots.list + slot * p.indices.stride_bytes[3]);
  }

  // The squad calls this for each tile of an item in turn. A wave's first lanes get its keys, the others
  // none.
  HRX_DEVICE Key take(const AttentionParams& p, const Work& work, int first_slot) {
    const u32 tile = (first_slot - work.slots.range.begin) % kSlots / kTileSlots;
    if (tile == 0) look_up(p, work, first_slot);
    const auto from_holder = [&](int first, int second) HRX_INLINE_LAMBDA {
      return __shfl_sync(kAllLanes, tile < 2 ? first : second, tile * kWaveSlots + lane_index());
    };
    const int index = from_holder(held_[0].index, held_[1].index);
    return {lane_index() < kWaveSlots ? index : -1,
            {from_holder(held_[0].place.page_or_batch, held_[1].place.page_or_batch),
             from_holder(held_[0].place.token, held_[1].place.token)}};
  }

 private:
  // Each half of a wave holds one tile's keys.
  HRX_DEVICE void look_up(const AttentionParams& p, const Work& work, int first_slot) {
    const int slot = first_slot + lane_index() / kWaveSlots * kTileSlots + wave_index() * kWaveSlots +
                     lane_index() % kWaveSlots;
    HRX_UNROLL
    for (u32 i = 0; i < kHeld; ++i) held_[i].index = work.key(p, slot + i * kSquadThreads);
    HRX_UNROLL
    for (u32 i = 0; i < kHeld; ++i) {
      if (held_[i].index >= 0) held_[i].place = work.sequence.place(p, held_[i].index);
    }
    __syncwarp();
  }

  Key held_[kHeld] = {};
};

}  // namespace hrx::attention::hopper
