// One sequence of a call: its lengths, and where its queries and keys lie.
//
// Lengths, offsets and pages come from device memory that nobody has checked, so each is clamped here.
#pragma once

#include "common/elements.h"

#include "attention/params.h"

namespace hrx::attention {

// For arguments that mean something even when empty, and may then have a null pointer.
template <int Rank>
HRX_DEVICE bool given(const Tensor<Rank>& tensor) {
  return tensor.extent[0] != 0;
}

struct KeyRange {
  int begin, end;

  HRX_DEVICE bool contains(int key) const { return key >= begin && key < end; }
  HRX_DEVICE bool covers(int first, int count) const { return first >= begin && first + count <= end; }
  HRX_DEVICE bool meets(int first, int count) const { return first < end && first + count > begin; }
};

struct QueryRow {
  int token, head;
};

// The first two indices of a key's row in k and v.
struct alignas(8) KeyPlace {
  int page_or_batch, token;
};

struct Sequence {
  int batch;
  int q_start, q_len;
  int kv_start, kv_len;

  HRX_DEVICE int position(int token) const { return token + kv_len - q_len; }

  // Keys from the start of one token's window to the end of another's: with (first, last), those that some
  // token between them sees; with (last, first), those that all of them see.
  HRX_DEVICE KeyRange window(const AttentionParams& p, int left_token, int right_token) const {
    return {greater(position(left_token) - p.window_left, 0),
            lesser(position(right_token) + p.window_right + 1, kv_len)};
  }

  // A row of an array that is laid out like q.
  template <int Rank>
  HRX_DEVICE char* locate_row(const Tensor<Rank>& tensor, QueryRow row) const {
    // None is negative, which spares a third of the multiplications.
    return locate(tensor, static_cast<u32>(batch), static_cast<u32>(q_start + row.token),
                  static_cast<u32>(row.head));
  }

  HRX_DEVICE KeyPlace place(const AttentionParams& p, int key) const {
    return given(p.block_table) ? place_paged(p, key) : place_unpaged(key);
  }
  HRX_DEVICE KeyPlace place_unpaged(int key) const { return {batch, kv_start + key}; }
  HRX_DEVICE KeyPlace place_paged(const AttentionParams& p, int key) const {
    const u32 index = divide(key, p.by_page_size);
    const i64 page = load_integer(p.block_table, batch, index);
    return {static_cast<int>(clamp<i64>(page, 0, p.k.extent[kBatch] - 1)),
            static_cast<int>(key - index * p.k.extent[kToken])};
  }
};

HRX_DEVICE int load_clamped(const Tensor<1>& values, int index, int low, int high) {
  return static_cast<int>(clamp<i64>(load_integer(values, index), low, high));
}

// Packed queries past the last sequence, such as a graph's padding, form one more, which has no keys.
HRX_DEVICE int sequence_count(const AttentionParams& p) {
  return p.sequences + (p.cu_seqlens_q.data != nullptr);
}

// `tokens` is the sequence's room in k or, with a block table, a page's.
HRX_DEVICE int cached_keys(const AttentionParams& p, int batch, int tokens) {
  if (given(p.block_table)) tokens *= p.k.extent[kBatch] ? p.block_table.extent[1] : 0;
  return p.kv_lens.data ? load_clamped(p.kv_lens, batch, 0, tokens) : tokens;
}

HRX_DEVICE Sequence read_sequence(const AttentionParams& p, int batch) {
  Sequence sequence = {batch, 0, p.q.extent[kToken], 0, p.k.extent[kToken]};
  if (HRX_RARELY(p.cu_seqlens_q.data)) {
    const int tokens = sequence.q_len;
    sequence.q_start = load_clamped(p.cu_seqlens_q, batch, 0, tokens);
    if (batch == p.sequences) return {0, sequence.q_start, tokens - sequence.q_start, 0, 0};
    sequence.q_len = load_clamped(p.cu_seqlens_q, batch + 1, sequence.q_start, tokens) - sequence.q_start;
  }
  if (HRX_RARELY(p.cu_seqlens_k.data)) {
    const int tokens = sequence.kv_len;
    sequence.kv_start = load_clamped(p.cu_seqlens_k, batch, 0, tokens);
    sequence.kv_len = load_clamped(p.cu_seqlens_k, batch + 1, sequence.kv_start, tokens) - sequence.kv_start;
  }
  sequence.kv_len = cached_keys(p, batch, sequence.kv_len);
  if (given(p.mask)) {
    if (p.mask.extent[kMaskKey] != 1) sequence.kv_len = lesser(sequence.kv_len, p.mask.extent[kMaskKey]);
    if (p.mask.extent[kMaskQuery] != 1 && sequence.q_len > p.mask.extent[kMaskQuery]) sequence.kv_len = 0;
  }
  return sequence;
}

// For a sequence that every lane of the wave asks for.
HRX_DEVICE Sequence find_sequence(const AttentionParams& p, int batch) {
  const Sequence own = read_sequence(p, batch);
  return {own.batch, wave_uniform(own.q_start), wave_uniform(own.q_len), wave_uniform(own.kv_start),
          wave_uniform(own.kv_len)};
}

// The last of `count` sequences whose `first(sequence)` is at most `target`.
template <class First>
HRX_DEVICE int search_sequences(int count, int target, const First& first) {
  int low = 0, high = count - 1;
  HRX_NO_UNROLL
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (first(middle) <= target) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// The sequence that has one of the packed query tokens.
HRX_DEVICE int owner_of_token(const AttentionParams& p, int token) {
  return search_sequences(sequence_count(p), token, [&](int batch) HRX_INLINE_LAMBDA {
    return load_clamped(p.cu_seqlens_q, batch, 0, p.q.extent[kToken]);
  });
}

}  // namespace hrx::attention
