// Which keys a workgroup takes when it sums over queries, and which query rows see them.
#pragma once

#include "gradients/attention_rows.h"
#include "gradients/row_division.h"

namespace hrx::gradients {

// A KV head's rows are its (token, query head) pairs, so one sum covers all of its query heads.
struct KeyWork {
  Sequence sequence;
  int kv_head;
  int first_key;
  int keys;  // that it writes, those past the sequence's length too; without any, it has nothing to do
  int split, splits;
  int first_slot;  // of the tile's partial sums

  HRX_DEVICE QueryRow row(const AttentionParams& p, int index) const {
    const int token = divide(index, p.by_head_ratio);
    return {token, index + (kv_head - token) * p.head_ratio};
  }

  // As Sequence::window, seen from the keys: with (first, last), the rows that see some key between them;
  // with (last, first), those that see all of them.
  HRX_DEVICE KeyRange readers(const AttentionParams& p, int early_key, int late_key) const {
    if (early_key >= sequence.kv_len) return {};
    const auto first_row = [&](int key, int ahead) HRX_INLINE_LAMBDA {
      const int token = lesser(key, sequence.kv_len - 1) - sequence.position(0) + ahead;
      return clamp(token, 0, sequence.q_len) * p.head_ratio;
    };
    return {first_row(early_key, -p.window_right), first_row(late_key, p.window_left + 1)};
  }

  // This split's part of `rows`, in whole steps.
  HRX_DEVICE KeyRange share_of(KeyRange rows, u32 step) const {
    if (splits == 1) return rows;
    const int each = wave_uniform(ceil_div<u32>(greater(rows.end - rows.begin, 0), step * splits) * step);
    const int first = rows.begin + split * each;
    return {first, lesser(rows.end, first + each)};
  }

  // `key` counts from the tile's first.
  HRX_DEVICE float* partial_sum(const AttentionBackwardParams& p, int of_split, int key, int product) const {
    return &at<float>(locate(p.partial_sums, first_slot + of_split, kv_head, key * kProducts + product));
  }

  // A row of an array that is laid out like k.
  HRX_DEVICE char* locate_key(const Tensor<4>& tensor, int key) const {
    return locate(tensor, sequence.batch, sequence.kv_start + key, kv_head);
  }
};

// A sequence has a slot for each tile of its room in k, and more for its splits. The first keys go first:
// under a causal mask the most rows see them. Each packed sequence has one spare slot, which spares a prefix
// sum, and the keys past the last sequence form one more.
HRX_DEVICE KeyWork find_key_work(const AttentionBackwardParams& all, u32 tile_keys) {
  const AttentionParams& p = all.forward;
  const int slot = divide(group_index(), p.by_kv_heads), kv_head = group_index() - slot * p.kv_heads;
  const int tokens = p.k.extent[kToken], dense_tiles = wave_uniform(ceil_div<u32>(tokens, tile_keys));
  const bool packed = p.cu_seqlens_k.data, slots_by_rows = all.filling_tiles && !all.sequence_slots;
  const auto start = [&](int batch) HRX_INLINE_LAMBDA {
    return batch > p.sequences ? tokens : wave_uniform(load_clamped(p.cu_seqlens_k, batch, 0, tokens));
  };
  const auto first_partial = [&](int batch) HRX_INLINE_LAMBDA -> int {
    if (!slots_by_rows) return batch * all.sequence_slots;
    const int token = load_clamped(p.cu_seqlens_q, batch, 0, p.q.extent[kToken]);
    return wave_uniform(most_row_splits(tile_keys, token * p.head_ratio));
  };
  const auto first_slot = [&](int batch) HRX_INLINE_LAMBDA -> int {
    return first_partial(batch) +
           wave_uniform(packed ? start(batch) / tile_keys + batch : batch * dense_tiles);
  };
  const int batch = packed || slots_by_rows ? search_sequences(p.sequences + packed, slot, first_slot)
                                            : wave_uniform(slot / (dense_tiles + all.sequence_slots));
  const Sequence sequence =
      batch < p.sequences ? find_sequence(p, batch) : Sequence{0, 0, 0, start(batch), 0};
  const int room = packed ? start(batch + 1) - sequence.kv_start : tokens, index = slot - first_slot(batch);

  const int live_tiles = wave_uniform(ceil_div<u32>(sequence.kv_len, tile_keys));
  const int most =
      wave_uniform(row_splits(all.filling_tiles, tile_keys, sequence.kv_len, sequence.q_len * p.head_ratio));
  const int splits = index < live_tiles * most ? most : 1;
  const int tile = splits > 1 ? wave_uniform(index / splits) : index - live_tiles * (most - 1);
  const int first_key = tile * tile_keys;
  return {sequence,
          kv_head,
          first_key,
          index < 0 ? 0 : lesser<int>(room - first_key, tile_keys),
          splits > 1 ? index - tile * splits : 0,
          splits,
          first_partial(batch) + tile * splits};
}

// P weighs the terms of dv, and dS those of dk.
HRX_DEVICE const Tensor<4>& gradient_weighted_by(const AttentionBackwardParams& p, int product) {
  return product == kScore ? p.grad_v : p.grad_k;
}

}  // namespace hrx::gradients
