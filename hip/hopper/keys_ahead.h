// Looks up a wide head's keys eight tiles at a time.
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

template <class Shape>
class KeysAhead {
  static constexpr u32 kTileSlots = 64, kWaveSlots = kTileSlots / kSquadWaves;
  static constexpr u32 kHeld = 4, kSlots = kHeld * kSquadThreads;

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
    const auto from_holder = [&](int field) HRX_INLINE_LAMBDA {
      return __shfl_sync(kAllLanes, field, tile * kWaveSlots + lane_index());
    };
    const int index = from_holder(held_[0].index);
    const KeyPlace place = {from_holder(held_[0].place.page_or_batch), from_holder(held_[0].place.token)};
    if (tile % 2) {
      HRX_UNROLL
      for (u32 i = 1; i < kHeld; ++i) held_[i - 1] = held_[i];
    }
    return {lane_index() < kWaveSlots ? index : -1, place};
  }

 private:
  // Each half of a wave holds one tile's keys. A dead slot reads what another does, so that no branch lies
  // between the reads and they are in flight together.
  HRX_DEVICE void look_up(const AttentionParams& p, const Work& work, int first_slot) {
    const auto each_held = [&](const auto& step) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (u32 i = 0; i < kHeld; ++i) step(held_[i], i);
    };
    const int own = first_slot + lane_index() / kWaveSlots * kTileSlots + wave_index() * kWaveSlots +
                    lane_index() % kWaveSlots;
    const int end = work.slots.range.end;
    each_held([&](Key& key, u32 i) HRX_INLINE_LAMBDA {
      const int slot = own + i * kSquadThreads;
      const int index =
          Shape::is_listed(work) ? work.slots.listed_key(p, work.sequence, lesser(slot, end - 1)) : slot;
      key.index = slot < end ? index : -1;
    });
    each_held([&](Key& key, u32) HRX_INLINE_LAMBDA { key.place = work.sequence.place_unpaged(key.index); });
    if (HRX_RARELY(given(p.block_table) && work.sequence.kv_len > 0)) {
      each_held([&](Key& key, u32)
                    HRX_INLINE_LAMBDA { key.place = work.sequence.place_paged(p, greater(key.index, 0)); });
    }
    __syncwarp();
  }

  Key held_[kHeld] = {};
};

}  // namespace hrx::attention::hopper
