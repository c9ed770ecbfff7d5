// Which keys a workgroup takes when it sums over queries, and which query rows see them.
#pragma once

#include "gradients/attention_rows.h"

namespace hrx::gradients {

// A KV head's rows are its (token, query head) pairs, so one sum covers all of its query heads.
struct KeyWork {
  Sequence sequence;
  int kv_head;
  int first_key;
  int keys;  // that it writes, those past the sequence's length too; without any, it has nothing to do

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

  // A row of an array that is laid out like k.
  HRX_DEVICE char* locate_key(const Tensor<4>& tensor, int key) const {
    return locate(tensor, sequence.batch, sequence.kv_start + key, kv_head);
  }
};

// The first keys go first: under a causal mask the most rows see them. Each packed sequence has one spare
// slot, which spares a prefix sum, and the keys past the last sequence form one more.
template <int Keys>
HRX_DEVICE KeyWork find_key_work(const AttentionParams& p) {
  const int slot = divide(group_index(), p.by_kv_heads), kv_head = group_index() - slot * p.kv_heads;
  const int tokens = p.k.extent[kToken];
  if (!p.cu_seqlens_k.data) {
    const int tiles = ceil_div(tokens, Keys), batch = wave_uniform(slot / tiles);
    const int first_key = (slot - batch * tiles) * Keys;
    return {find_sequence(p, batch), kv_head, first_key, lesser(tokens - first_key, Keys)};
  }
  const auto start = [&](int batch) HRX_INLINE_LAMBDA {
    return batch > p.sequences ? tokens : wave_uniform(load_clamped(p.cu_seqlens_k, batch, 0, tokens));
  };
  int batch = 0;
  HRX_NO_UNROLL
  for (int last = p.sequences; batch < last;) {
    const int middle = (batch + last + 1) / 2;
    const bool starts_later = start(middle) / Keys + middle > slot;
    batch = starts_later ? batch : middle;
    last = starts_later ? middle - 1 : last;
  }
  const int first = start(batch), first_key = (slot - first / Keys - batch) * Keys;
  const Sequence sequence = batch < p.sequences ? find_sequence(p, batch) : Sequence{0, 0, 0, first, 0};
  return {sequence, kv_head, first_key,
          first_key < 0 ? 0 : lesser(start(batch + 1) - first - first_key, Keys)};
}

}  // namespace hrx::gradients
