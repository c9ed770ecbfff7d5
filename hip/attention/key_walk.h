// Walks a workgroup's slots tile by tile and classifies each tile before it is loaded.
//
// Tiles that no row sees are skipped. In the others, keys that no row sees are not live: they are never
// read, and K and V reach LDS with +0 in their place. That is what makes stale cache contents inert.
//
// Adjacent keys under a window alone need only arithmetic. A mask, a page table or a list of keys needs a
// scan: the workgroup reads it, or the mask's summary, for many tiles at once and leaves the findings in LDS.
#pragma once

#include "attention/scores.h"

namespace hrx::attention {

HRX_DEVICE bool keys_are_scattered(const AttentionParams& p) {
  return given(p.block_table) || given(p.indices);
}

template <int Keys>
constexpr u64 kAllLive = ~u64{0} >> (64 - Keys);

struct KeyTile {
  int first_slot;
  u64 live;         // a bit for each slot; 0 when the walk is over
  bool needs_mask;  // the mask hides or biases some score of the tile
};

struct KeyScan {
  static constexpr int kSlots = 256, kWords = kSlots / 32;
  // Where pages hold whole runs of 2^kRunBits slots, a run needs one place, and scans are that much rarer.
  static constexpr int kRunBits = 4;
  // Adjacent keys have no places, and a summary takes their room too.
  static constexpr int kSummaryWords = 256;

  union {
    struct {
      Sightings words[kWords];
      KeyPlace places[kSlots];  // with the slot taken off the token, so that one serves a run
    } scattered;
    Sightings words[kSummaryWords];
  };
};

template <int Keys, int Threads, bool ReadsSummaries = true>
class KeyWalk {
  static_assert(Keys <= 64 && (Keys % 32 == 0 || 32 % Keys == 0) && KeyScan::kSlots % Threads == 0 &&
                Threads >= Keys);

 public:
  HRX_DEVICE KeyWalk(const AttentionParams& p, const Work& work)
      : begin_(invariant(work.slots.range.begin)),
        end_(invariant(work.slots.range.end)),
        scan_slots_(pinned_uniform(invariant(slots_to_scan(p, begin_)))),
        sighted_(pinned_uniform(invariant(p.mask.data || given(p.indices)))) {}

  // Every thread of the workgroup calls this together.
  HRX_DEVICE KeyTile next(const AttentionParams& p, const Work& work, KeyScan& scan) {
    if (next_slot_ < whole_end_) {
      next_slot_ += Keys;
      return {next_slot_ - Keys, kAllLive<Keys>, false};
    }
    while (next_slot_ < end_) {
      const int first_slot = next_slot_;
      next_slot_ += Keys;
      const u32 in_scan = (first_slot - begin_) & (scan_slots_ - 1);
      if (HRX_RARELY(scan_slots_ && in_scan == 0)) look_ahead(reread(p), work, first_slot, scan);
      if (!sighted_) {
        const u32 scan_end = scan_slots_ ? first_slot - in_scan + scan_slots_ : ~0u;
        whole_end_ = lesser<u32>(end_, scan_end) - (Keys - 1);
        return {first_slot, kAllLive<Keys> >> greater(next_slot_ - end_, 0), false};
      }
      HRX_SIDE_PATH("sighted keys");
      const Sightings* words = scan.words + in_scan / 32;
      const u64 live = tile_bits(words[0].seen, words[Keys > 32].seen, in_scan);
      if (live)
        return {first_slot, live, tile_bits(words[0].altered, words[Keys > 32].altered, in_scan) != 0};
      next_slot_ += hidden_slots(scan, in_scan + Keys) / Keys * Keys;
    }
    return {};
  }

  HRX_DEVICE bool has_runs() const { return pinned_uniform(scan_slots_) == kRunScanSlots; }

  // Where a row of the last tile lies: by the scan if keys are `scattered`, or else past the `first` key.
  HRX_DEVICE KeyPlace place(const KeyScan& scan, u32 row, bool scattered, KeyPlace first) const {
    const u32 first_slot = next_slot_ - Keys, bits = run_bits();
    const KeyPlace* places = scan.scattered.places + ((first_slot - begin_) >> bits) % KeyScan::kSlots;
    const KeyPlace found = load_whole(places[row >> bits]);
    return {scattered ? found.page_or_batch : first.page_or_batch,
            static_cast<int>((scattered ? found.token : first.token) + first_slot + row)};
  }

 private:
  static constexpr u32 kRunScanSlots = KeyScan::kSlots << KeyScan::kRunBits;
  static_assert(kRunScanSlots != 32 * KeyScan::kSummaryWords && Keys >> KeyScan::kRunBits);

  static HRX_DEVICE bool has_summary(const AttentionParams& p) {
    return ReadsSummaries && p.mask_summary.data;
  }
  static HRX_DEVICE u32 slots_to_scan(const AttentionParams& p, u32 first_slot) {
    if (has_summary(p)) return 32 * KeyScan::kSummaryWords;
    if (p.mask.data || given(p.indices)) return KeyScan::kSlots;
    if (!given(p.block_table)) return 0;
    return (p.k.extent[kToken] | first_slot) % (1 << KeyScan::kRunBits) ? KeyScan::kSlots : kRunScanSlots;
  }
  HRX_DEVICE u32 run_bits() const { return has_runs() ? KeyScan::kRunBits : 0; }

  static HRX_DEVICE u64 tile_bits(u32 low, u32 high, u32 first_bit) {
    u64 bits = static_cast<u32>(wave_uniform(low)) >> first_bit % 32;
    if constexpr (Keys > 32) bits |= u64{static_cast<u32>(wave_uniform(high))} << 32;
    return bits & kAllLive<Keys>;
  }

  // How many slots from `in_scan` on are known to be hidden. Each lane looks at a word.
  HRX_DEVICE u32 hidden_slots(const KeyScan& scan, u32 in_scan) const {
    HRX_SIDE_PATH("hidden tile");
    const u32 word = in_scan / 32 + pinned(lane_index());
    const u32 hidden = ballot(!scan.words[word % KeyScan::kSummaryWords].seen & (32 * word < scan_slots_));
    return greater<int>(32 * count_bits(hidden & ~(hidden + 1)) - in_scan % 32, 0);
  }

  HRX_DEVICE void look_ahead(const AttentionParams& p, const Work& work, int first_slot,
                             KeyScan& scan) const {
    barrier();
    has_summary(p) ? read_summary(p, work, first_slot, scan) : scan_slots(p, work, first_slot, scan);
    barrier();
  }

  HRX_DEVICE void scan_slots(const AttentionParams& p, const Work& work, int first_slot,
                             KeyScan& scan) const {
    HRX_SIDE_PATH("scan");
    int first = 0;
    HRX_NO_UNROLL
    do {
      const int index = first + pinned(thread_index()), slot = first_slot + (index << run_bits());
      const int key = work.key(p, slot);
      const Sighting sighting =
          sight_key(p, work.sequence, work.kv_head, work.first_token, work.last_token, key);
      const KeyPlace place = sighting.seen ? work.sequence.place(p, key) : KeyPlace{};
      scan.scattered.places[index] = {place.page_or_batch, place.token - slot};
      const Sightings found = {ballot(sighting.seen), ballot(sighting.altered)};
      if (lane_index() == 0) scan.words[index / 32] = found;
      first += Threads;
    } while (first < KeyScan::kSlots && first_slot + (first << run_bits()) < end_);
  }

  // The summary's words start at key 0, and the workgroup's at its first key.
  static HRX_DEVICE void read_summary(const AttentionParams& p, const Work& work, int first_key,
                                      KeyScan& scan) {
    HRX_SIDE_PATH("summary");
    const u32 tile = static_cast<u32>(work.first_row) / p.share.tile_rows;
    const auto* words =
        reinterpret_cast<const Sightings*>(locate(p.mask_summary, work.sequence.batch, work.kv_head, tile));
    HRX_NO_UNROLL
    for (int first = 0; first < KeyScan::kSummaryWords; first += Threads) {
      const int index = first + pinned(thread_index());
      const u32 key = first_key + 32 * index;
      const int left = work.slots.range.end - key;
      Sightings found = {};
      if (left > 0) {
        const Sightings low = words[key / 32], high = words[key / 32 + 1];
        const auto own = [&](u32 first, u32 second) HRX_INLINE_LAMBDA -> u32 {
          return (u64{second} << 32 | first) >> key % 32 & ~0u >> greater(32 - left, 0);
        };
        found = {own(low.seen, high.seen), own(low.altered, high.altered)};
      }
      scan.words[index] = found;
    }
  }

  const int begin_, end_;
  int next_slot_ = begin_;
  int whole_end_ = 0;     // tiles that start before it are known to be whole
  const u32 scan_slots_;  // at a time; 0 if there is nothing to scan
  const int sighted_;     // whether the scan may find keys that no row sees
};

}  // namespace hrx::attention
