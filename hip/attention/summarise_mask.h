// Finds, for each tile of rows, the keys that the mask shows and those that it alters. Heads that share the
// mask then share the finding, and a hidden tile costs each of them a word.
#pragma once

#include "attention/scores.h"

namespace hrx::attention {

template <class Config>
struct SummariseMask {
  using Params = AttentionParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;  // each takes one key

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const Tensor<4>& summary = p.mask_summary;
    const u32 words = summary.extent[3], tiles = summary.extent[2], heads = summary.extent[1];
    const u32 blocks = ceil_div<u32>(words, kThreads / kWaveSize), row = group_index() / blocks;
    const u32 word = group_index() % blocks * (kThreads / kWaveSize) + wave_index();
    const int tile = row % tiles, kv_head = row / tiles % heads, batch = row / tiles / heads;
    const Sequence sequence = find_sequence(p, batch);
    const int key = word * kWaveSize + lane_index();
    if (word >= words || !takes(p, sequence)) return;
    const u32 last_row = lesser((tile + 1) * p.share.tile_rows, sequence.q_len * p.head_ratio) - 1;
    const int first_token = divide(tile * p.share.tile_rows, p.by_head_ratio),
              last_token = divide(last_row, p.by_head_ratio);
    const bool in_every_window =
        sequence.window(p, last_token, first_token).covers(word * kWaveSize, kWaveSize);
    Sightings found;
    if (in_every_window && last_token >= first_token && has_whole_flags(p.mask)) {
      found = sight_flags(p.mask, locate(p.mask, sequence.batch, 0, first_token, word * kWaveSize),
                          last_token - first_token);
    } else {
      const Sighting sighting =
          sight_key(p, sequence, kv_head, first_token, last_token, key < sequence.kv_len ? key : -1);
      found = {ballot(sighting.seen), ballot(sighting.altered)};
    }
    if (lane_index() == 0) at<Sightings>(locate(summary, batch, kv_head, tile, word)) = found;
  }

 private:
  // One Boolean mask for all heads, which can be read 16 keys at a time.
  static HRX_DEVICE bool has_whole_flags(const Tensor<4>& mask) {
    const i64* stride_bytes = mask.stride_bytes;
    return mask.dtype == DType::boolean && stride_bytes[kMaskKey] == 1 && stride_bytes[kMaskHead] == 0 &&
           row_alignment(mask) % kChunkBytes == 0;
  }

  // Two lanes take each token's 32 keys.
  static HRX_DEVICE Sightings sight_flags(const Tensor<4>& mask, const char* first_flags, int last_token) {
    constexpr int kLanes = kWaveSize / kChunkBytes, kLoads = 4;
    u32 shown[4] = {}, hidden[4] = {};  // in the high bit of each byte
    HRX_NO_UNROLL
    for (int first = 0; first <= last_token; first += kLoads * kWaveSize / kLanes) {
      HRX_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        const int token = lesser(first + (load * kWaveSize + lane_index()) / kLanes, last_token);
        const char* row = first_flags + token * mask.stride_bytes[kMaskQuery];
        const Chunk flags = load_whole(reinterpret_cast<const Chunk*>(row)[lane_index() % kLanes]);
        HRX_UNROLL
        for (int i = 0; i < 4; ++i) {
          const u32 set = ((flags.word[i] & 0x7f7f7f7f) + 0x7f7f7f7f) | flags.word[i];
          shown[i] |= set;
          hidden[i] |= ~set;
        }
      }
    }
    const auto of_wave = [](const u32(&bytes)[4]) HRX_INLINE_LAMBDA {
      u32 bits = 0;
      HRX_UNROLL
      for (int key = 0; key < kChunkBytes; ++key) bits |= (bytes[key / 4] >> (key % 4 * 8 + 7) & 1) << key;
      const auto either = [](float a, float b) HRX_INLINE_LAMBDA {
        return bit_cast<float>(bit_cast<u32>(a) | bit_cast<u32>(b));
      };
      return bit_cast<u32>(
          across_lanes<1>(bit_cast<float>(bits << lane_index() % kLanes * kChunkBytes), either));
    };
    return {of_wave(shown), of_wave(hidden)};
  }
};

}  // namespace hrx::attention
