// Walks a workgroup's slots tile by tile and classifies each tile before it is loaded.
//
// Tiles that no row sees are skipped. In the others, keys that no row sees are not live: they are never
// read, and K and V reach LDS with +0 in their place. That is what makes stale cache contents inert.
//
// Adjacent keys under a window alone need only arithmetic. A mask, a page table or a list of keys needs a
// scan: the workgroup reads it for several tiles at once and leaves the findings in LDS.
#pragma once

#include "attention/scores.h"

namespace hrx::attention {

HRX_DEVICE bool needs_scan(const AttentionParams& p) {
  return p.mask.data || given(p.block_table) || given(p.indices);
}

struct KeyTile {
  int first_slot;
  u64 live;         // a bit for each slot; 0 when the walk is over
  bool needs_mask;  // the mask hides or biases some score of the tile
};

template <int Keys, int Threads>
class KeyWalk {
  static constexpr int kScanSlots = 256;
  static_assert(Keys <= 64 && (Keys % 32 == 0 || 32 % Keys == 0) && kScanSlots % Threads == 0);

 public:
  static constexpr u64 kAllLive = ~u64{0} >> (64 - Keys);

  struct Scan {
    KeyPlace places[kScanSlots];
    u32 seen[kScanSlots / 32];  // a bit for each slot
    u32 altered[kScanSlots / 32];
  };

  HRX_DEVICE explicit KeyWalk(const Work& work) : next_slot_(work.slots.range.begin) {}

  // Every thread of the workgroup calls this together.
  template <bool Scanned>
  HRX_DEVICE KeyTile next(const AttentionParams& p, const Work& work, Scan& scan) {
    const int end = work.slots.range.end;
    while (next_slot_ < end) {
      const int first_slot = next_slot_;
      next_slot_ += Keys;
      if (!Scanned) return {first_slot, kAllLive >> greater(next_slot_ - end, 0), false};

      const u32 in_scan = index_in_scan(work, first_slot);
      if (in_scan == 0) scan_slots(reread(p), work, first_slot, scan);
      const u64 live = tile_bits(scan.seen, in_scan);
      if (live) return {first_slot, live, tile_bits(scan.altered, in_scan) != 0};
    }
    return {};
  }

  // Valid until the next call of next().
  static HRX_DEVICE const KeyPlace* places(const Work& work, const Scan& scan, const KeyTile& tile) {
    return scan.places + index_in_scan(work, tile.first_slot);
  }

 private:
  static HRX_DEVICE u32 index_in_scan(const Work& work, int slot) {
    return static_cast<u32>(slot - work.slots.range.begin) % kScanSlots;
  }

  static HRX_DEVICE u64 tile_bits(const u32* words, u32 first_bit) {
    u64 bits = static_cast<u32>(wave_uniform(words[first_bit / 32])) >> first_bit % 32;
    if constexpr (Keys > 32) bits |= u64{static_cast<u32>(wave_uniform(words[first_bit / 32 + 1]))} << 32;
    return bits & kAllLive;
  }

  static HRX_DEVICE void scan_slots(const AttentionParams& p, const Work& work, int first_slot, Scan& scan) {
    const int slots = lesser(kScanSlots, ceil_div(work.slots.range.end - first_slot, 64) * 64);
    barrier();
    HRX_NO_UNROLL
    for (int index = pinned(thread_index()); index < slots; index += Threads) {
      const int key = work.key(p, first_slot + index);
      const Sighting sighting =
          sight_key(p, work.sequence, work.kv_head, work.first_token, work.last_token, key);
      scan.places[index] = sighting.seen ? work.sequence.place(p, key) : KeyPlace{};
      const u32 seen_bits = ballot(sighting.seen), altered_bits = ballot(sighting.altered);
      if (lane_index() == 0) {
        scan.seen[index / 32] = seen_bits;
        scan.altered[index / 32] = altered_bits;
      }
    }
    barrier();
  }

  int next_slot_;
};

}  // namespace hrx::attention
