// Which query rows and which keys a workgroup takes.
//
// The rows of a KV head are its (token, query head) pairs, head fastest, so a tile of rows shares its keys.
// Everything that sets the order of a sum follows from the sequence's own lengths and heads.
#pragma once

#include "common/elements.h"

#include "attention/params.h"

namespace hrx::attention {

struct KeyRange {
  int begin, end;

  HRX_DEVICE bool contains(int key) const { return key >= begin && key < end; }
  HRX_DEVICE bool covers(int first, int count) const { return first >= begin && first + count <= end; }
  HRX_DEVICE bool meets(int first, int count) const { return first < end && first + count > begin; }
};

struct Sequence {
  int batch, q_len, kv_len;

  HRX_DEVICE int position(int token) const { return token + kv_len - q_len; }

  // Keys from the start of one token's window to the end of another's: with (first, last), those that some
  // token between them sees; with (last, first), those that all of them see.
  HRX_DEVICE KeyRange window(const AttentionParams& p, int left_token, int right_token) const {
    return {greater(position(left_token) - p.window_left, 0),
            lesser(position(right_token) + p.window_right + 1, kv_len)};
  }
};

HRX_DEVICE Sequence find_sequence(const AttentionParams& p, int batch) {
  int kv_len = p.k.extent[kToken];
  if (p.kv_lens.data) kv_len = static_cast<int>(clamp<i64>(load_integer(p.kv_lens, batch), 0, kv_len));
  return {batch, p.q.extent[kToken], kv_len};
}

struct Splits {
  int first_key, keys_each, count;
};

HRX_DEVICE Splits find_splits(const AttentionParams& p, const Sequence& sequence) {
  constexpr u32 kGranule = 64;  // whole key tiles on every target
  const KeyRange keys = sequence.window(p, 0, sequence.q_len - 1);
  const u32 length = greater(keys.end - keys.begin, 1);
  const u32 keys_each = ceil_div(length, split_limit(length, p.max_splits) * kGranule) * kGranule;
  return {keys.begin, static_cast<int>(keys_each), static_cast<int>(ceil_div(length, keys_each))};
}

struct QueryRow {
  int token, head;
};

struct Work {
  Sequence sequence;
  int kv_head;
  int first_row, rows;  // no rows: the workgroup has nothing to do
  int first_token, last_token;
  int split;  // -1 when this workgroup sees all the keys and so writes the final result
  KeyRange keys;

  // Rows past the end repeat the last, so that they see nothing new.
  HRX_DEVICE QueryRow row(const AttentionParams& p, int index) const {
    const u32 row = first_row + lesser(index, rows - 1), ratio = p.head_ratio;
    return {static_cast<int>(row / ratio), static_cast<int>(kv_head * ratio + row % ratio)};
  }
};

// Within a section of heads whose keys fit the last-level cache together, the last rows go first: under
// a causal mask they are the longest, and the short ones then fill the gaps.
template <int Rows>
HRX_DEVICE Work find_work(const AttentionParams& p) {
  const u32 kv_heads = p.k.extent[kHead], all_heads = kv_heads * p.q.extent[kBatch];
  const u32 section_groups = p.heads_together * p.row_tiles * p.grid_splits;
  const u32 first_head = group_index() / section_groups * p.heads_together;
  const u32 heads = lesser<u32>(p.heads_together, all_heads - first_head);
  const u32 in_section = group_index() % section_groups;
  const u32 head = first_head + in_section % heads;
  const int row_tile = p.row_tiles - 1 - in_section / heads % p.row_tiles;
  const int split = in_section / heads / p.row_tiles;

  Work work;
  work.sequence = find_sequence(p, head / kv_heads);
  work.kv_head = head % kv_heads;
  work.first_row = row_tile * Rows;
  work.rows = lesser(Rows, work.sequence.q_len * p.head_ratio - work.first_row);
  work.first_token = work.row(p, 0).token;
  work.last_token = work.row(p, Rows - 1).token;
  work.keys = work.sequence.window(p, work.first_token, work.last_token);
  work.split = -1;
  if (p.grid_splits > 1) {
    const Splits splits = find_splits(p, work.sequence);
    if (split >= splits.count) {
      work.rows = 0;
    } else if (splits.count > 1) {
      const int first_key = splits.first_key + split * splits.keys_each;
      work.keys = {greater(work.keys.begin, first_key), lesser(work.keys.end, first_key + splits.keys_each)};
      work.split = split;
    }
  }
  return work;
}

}  // namespace hrx::attention
