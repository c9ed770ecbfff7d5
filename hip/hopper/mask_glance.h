// A quick look at the block of a mask that lies over one tile. Most blocks of a real mask are all visible or
// all hidden, which wide loads can tell without decoding an element.
#pragma once

#include "attention/scores.h"
#include "hopper/shared.h"

namespace hrx::attention::hopper {

enum class Glance { all_visible, all_hidden, look_closer };

// The loading squad calls this together.
template <int Keys>
HRX_DEVICE Glance glance_at_mask(const AttentionParams& p, const Work& work, int first_key) {
  const Tensor<4>& mask = p.mask;
  const bool boolean = mask.dtype == DType::boolean, wide = mask.dtype == DType::float32;
  const u32 element_shift = boolean ? 0 : wide ? 2 : 1;
  const i64 query_stride_bytes = mask.stride_bytes[kMaskQuery],
            head_stride_bytes = mask.stride_bytes[kMaskHead];
  const char* block =
      locate(mask, work.sequence.batch, work.kv_head * p.head_ratio, work.first_token, first_key);
  if (mask.dtype == DType::float64 || mask.stride_bytes[kMaskKey] != 1 << element_shift ||
      (reinterpret_cast<u64>(block) | query_stride_bytes | head_stride_bytes) % kChunkBytes ||
      !work.slots.range.covers(first_key, Keys)) {
    return Glance::look_closer;
  }

  // The first wave is left out, so that it can send one tile while the others look at the next.
  constexpr u32 kLookers = kSquadThreads - kWaveSize, kInFlight = 6;
  const u32 row_chunks = Keys / kChunkBytes << element_shift;
  const int tokens = query_stride_bytes ? work.last_token - work.first_token + 1 : 1;
  const u32 chunks = row_chunks * tokens;
  const int heads = wave_index() == 0 ? 0 : head_stride_bytes ? p.head_ratio : 1;
  const bool more_follow = work.slots.range.covers(first_key, 3 * Keys);
  if (more_follow && heads && thread_index() - kWaveSize < tokens) {
    const char* later =
        block + (thread_index() - kWaveSize) * query_stride_bytes + 2 * row_chunks * kChunkBytes;
    HRX_NO_UNROLL
    for (u32 byte = 0; byte < row_chunks * kChunkBytes; byte += 128) prefetch(later + byte);
  }
  u32 in_any = 0, in_all = ~0u;
  HRX_NO_UNROLL
  for (int head = 0; head < heads; ++head, block += head_stride_bytes) {
    HRX_NO_UNROLL
    for (u32 first = 0; first < chunks; first += kInFlight * kLookers) {
      Chunk loaded[kInFlight];
      HRX_UNROLL
      for (u32 i = 0; i < kInFlight; ++i) {
        const u32 index = lesser(first + i * kLookers + thread_index() - kWaveSize, chunks - 1);
        const u32 token = (index >> element_shift) / (Keys / kChunkBytes);
        loaded[i] =
            load_in_order(block + token * query_stride_bytes + (index - token * row_chunks) * kChunkBytes);
      }
      HRX_UNROLL
      for (int i = 4 * kInFlight - 1; i >= 0;
           --i) {  // last first, or the compiler waits for each load in turn
        in_any |= loaded[i / 4].word[i % 4];
        in_all &= loaded[i / 4].word[i % 4];
      }
    }
  }
  __syncwarp();
  const auto everywhere = [&](u32 word) HRX_INLINE_LAMBDA {
    return !any_at(kLoadersBarrier, kSquadThreads, in_any & ~word || ~in_all & word);
  };
  if (everywhere(boolean ? 0x01010101 : 0)) return Glance::all_visible;
  const u32 minus_infinities = wide ? 0xff800000 : mask.dtype == DType::float16 ? 0xfc00fc00 : 0xff80ff80;
  return everywhere(boolean ? 0 : minus_infinities) ? Glance::all_hidden : Glance::look_closer;
}

// The same from the mask's summary, for a workgroup's tiles in their order. Each lane looks at one of the
// next 32. The summary's words and tiles of rows may reach past this one's, which can only call for a closer
// look.
template <int Keys>
class SummaryGlances {
 public:
  HRX_DEVICE Glance at(const AttentionParams& p, const Work& work, int first_key) {
    const u32 turn = static_cast<u32>(first_key - work.slots.range.begin) / Keys % kWaveSize;
    if (turn == 0) {
      const u32 first = first_key + lane_index() * Keys,
                last = lesser<u32>(first + Keys, work.slots.range.end) - 1;
      Sightings found = {};
      HRX_UNROLL
      for (int side = 0; side < 2; ++side) {
        const u32 tile = static_cast<u32>(work.first_row + side * (work.rows - 1)) / p.share.tile_rows;
        const auto* words = reinterpret_cast<const Sightings*>(
            locate(p.mask_summary, work.sequence.batch, work.kv_head, tile));
        HRX_UNROLL
        for (int ahead = 0; ahead < Keys + 32; ahead += 32) {
          const Sightings word = words[lesser(first + ahead, last) / 32];
          found = {found.seen | word.seen, found.altered | word.altered};
        }
      }
      tiles_ = {ballot(found.seen), ballot(found.altered)};
    }
    return ~tiles_.seen >> turn & 1     ? Glance::all_hidden
           : tiles_.altered >> turn & 1 ? Glance::look_closer
                                        : Glance::all_visible;
  }

 private:
  Sightings tiles_ = {};
};

}  // namespace hrx::attention::hopper
