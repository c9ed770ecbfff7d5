// Walks a workgroup's keys tile by tile and classifies each tile before it is loaded.
//
// Tiles that no row sees are skipped. In the others, keys that no row sees are not live: they are never
// read, and K and V reach LDS with +0 in their place. That is what makes stale cache contents inert.
#pragma once

#include "attention/scores.h"

namespace hrx::attention {

struct KeyTile {
  int first_key;
  u64 live;         // a bit for each key; 0 when the walk is over
  bool needs_mask;  // the mask hides or biases some score of the tile
};

template <int Keys, int Threads>
class KeyWalk {
  static constexpr int kScanKeys = 1024;
  static_assert(Keys <= 64 && (Keys % 32 == 0 || 32 % Keys == 0) && kScanKeys % Threads == 0);

 public:
  static constexpr u64 kAllLive = ~u64{0} >> (64 - Keys);

  // What the mask says of kScanKeys keys, a bit each.
  struct Scan {
    u32 seen[kScanKeys / 32];
    u32 altered[kScanKeys / 32];
  };

  HRX_DEVICE explicit KeyWalk(const Work& work) : next_key_(work.keys.begin) {}

  // Every thread of the workgroup calls this together.
  template <bool Masked>
  HRX_DEVICE KeyTile next(const AttentionParams& p, const Work& work, Scan& scan) {
    while (next_key_ < work.keys.end) {
      const int first_key = next_key_;
      next_key_ += Keys;
      if (!Masked) return {first_key, kAllLive >> greater(next_key_ - work.keys.end, 0), false};

      const u32 in_scan = static_cast<u32>(first_key - work.keys.begin) % kScanKeys;
      if (in_scan == 0) scan_mask(reread(p), work, first_key, scan);
      const u64 live = tile_bits(scan.seen, in_scan);
      if (live) return {first_key, live, tile_bits(scan.altered, in_scan) != 0};
    }
    return {};
  }

 private:
  static HRX_DEVICE u64 tile_bits(const u32* words, u32 first_bit) {
    u64 bits = static_cast<u32>(wave_uniform(words[first_bit / 32])) >> first_bit % 32;
    if constexpr (Keys > 32) bits |= u64{static_cast<u32>(wave_uniform(words[first_bit / 32 + 1]))} << 32;
    return bits & kAllLive;
  }

  // Looks at every head of the workgroup's tokens, even where its rows hold only some: a broadcast mask
  // and its contiguous copy then classify alike, and so give the same bits.
  static HRX_DEVICE void scan_mask(const AttentionParams& p, const Work& work, int first_key, Scan& scan) {
    const int heads = p.mask.stride_bytes[kMaskHead] ? p.head_ratio : 1;
    const i64 query_stride_bytes = p.mask.stride_bytes[kMaskQuery];
    const int keys = lesser(kScanKeys, ceil_div(work.keys.end - first_key, 64) * 64);
    barrier();
    HRX_NO_UNROLL
    for (int index = pinned(thread_index()); index < keys; index += Threads) {
      const int key = first_key + index;
      const int own_token = key - work.sequence.position(0);
      const int first_token = greater(work.first_token, own_token - p.window_right);
      const int last_token = lesser(work.last_token, own_token + p.window_left);
      const int tokens = key >= work.keys.end ? 0 : query_stride_bytes ? last_token - first_token + 1 : 1;
      bool seen = false, altered = false;
      with_mask_reader(p.mask.dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
        HRX_NO_UNROLL
        for (int head = 0; head < heads; ++head) {
          const char* address =
              locate(p.mask, work.sequence.batch, work.kv_head * p.head_ratio + head, first_token, key);
          HRX_UNROLL_BY(8)
          for (int token = 0; token < tokens; ++token, address += query_stride_bytes) {
            const float bias = read(address);
            seen |= bias != kHidden;
            altered |= bias != 0;
          }
        }
      });
      const u32 seen_bits = ballot(seen), altered_bits = ballot(altered);
      if (lane_index() == 0) {
        scan.seen[index / 32] = seen_bits;
        scan.altered[index / 32] = altered_bits;
      }
    }
    barrier();
  }

  int next_key_;
};

}  // namespace hrx::attention
