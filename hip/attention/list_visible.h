// Turns a scattered mask into a list of keys for each query and KV head, so that attention's work follows
// the visible keys. The list is in key order, and its count is exact even where the list has no room.
#pragma once

#include "attention/scores.h"

namespace hrx::attention {

template <class Config>
struct ListVisible {
  using Params = AttentionParams;
  static constexpr int kThreads = Config::threads;
  static constexpr int kWaves = kThreads / kWaveSize;
  static constexpr int kWords = 16;  // of 32 keys, that a wave has in flight
  static constexpr int kWaveKeys = kWords * kWaveSize;

  struct Shared {
    int wave_counts[2][kWaves];
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const u32 kv_heads = p.kv_heads, tokens = p.q.extent[kToken], query = group_index() / kv_heads;
    const int kv_head = group_index() % kv_heads;
    const Sequence sequence =
        find_sequence(p, p.cu_seqlens_q.data ? wave_uniform(owner_of_token(p, query)) : query / tokens);
    const QueryRow row = {static_cast<int>(query % tokens) - sequence.q_start, kv_head};
    const bool in_sequence = row.token >= 0 && row.token < sequence.q_len;
    const KeyRange keys = in_sequence ? sequence.window(p, row.token, row.token) : KeyRange{};
    int* list = reinterpret_cast<int*>(sequence.locate_row(p.indices, row));

    int count = 0;
    for (int first = keys.begin, turn = 0; first < keys.end; first += kWaves * kWaveKeys, turn ^= 1) {
      const int lane_key = first + wave_index() * kWaveKeys + lane_index();
      const u32 visible = visible_bits(p, sequence, row, lane_key, keys.end);
      const int wave_count = sum_over_lanes(count_bits(visible)).total;
      const LaneSums<int> sums = sum_over_waves({0, wave_count}, shared.wave_counts[turn]);
      int slot = count + sums.before;
      count += sums.total;
      HRX_NO_UNROLL
      for (int word = 0; wave_count && word < kWords; ++word) {
        const u32 lanes = ballot(visible >> word & 1);
        const int own_slot = slot + count_bits(lanes & ((1u << lane_index()) - 1));
        if ((visible >> word & 1) && own_slot < p.indices.extent[3])
          list[own_slot] = lane_key + word * kWaveSize;
        slot += count_bits(lanes);
      }
    }
    if (thread_index() == 0) at<int>(sequence.locate_row(p.index_counts, row)) = count;
  }

  // Bit i: some query head of `row`'s KV head sees key `lane_key + 32 i`.
  static HRX_DEVICE u32 visible_bits(const Params& p, const Sequence& sequence, QueryRow row, int lane_key,
                                     int end) {
    const int heads = p.mask.stride_bytes[kMaskHead] ? p.head_ratio : 1;
    u32 bits = 0;
    with_mask_reader(p.mask.dtype, [&](const auto& read) HRX_INLINE_LAMBDA {
      HRX_NO_UNROLL
      for (int head = 0; head < heads; ++head) {
        const char* keys = locate(p.mask, sequence.batch, row.head * p.head_ratio + head, row.token);
        HRX_UNROLL
        for (int word = 0; word < kWords; ++word) {
          const int key = lane_key + word * kWaveSize;
          const bool visible = read(keys + lesser(key, end - 1) * p.mask.stride_bytes[kMaskKey]) != kHidden;
          bits |= static_cast<u32>(visible && key < end) << word;
        }
      }
    });
    return bits;
  }
};

}  // namespace hrx::attention
