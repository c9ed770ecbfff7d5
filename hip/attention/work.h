// Which query rows and which keys a workgroup takes, by the rules of division.h.
#pragma once

#include "attention/sequence.h"

namespace hrx::attention {

// The slots that a row tile walks through. A slot is a key, or, with a list, the place of one in it.
struct Slots {
  KeyRange range;
  const char* list;

  // -1 for a dead slot.
  HRX_DEVICE int key(const AttentionParams& p, const Sequence& sequence, int slot) const {
    if (slot >= range.end) return -1;
    return list ? listed_key(p, sequence, slot) : slot;
  }
  HRX_DEVICE int listed_key(const AttentionParams& p, const Sequence& sequence, int slot) const {
    const char* address = list + slot * p.indices.stride_bytes[3];
    const i64 listed = p.indices.dtype == DType::int64 ? at<i64>(address) : at<int>(address);
    return listed >= 0 && listed < sequence.kv_len ? static_cast<int>(listed) : -1;
  }
};

HRX_DEVICE Slots all_keys(const AttentionParams& p, const Sequence& sequence) {
  return {sequence.window(p, 0, sequence.q_len - 1), nullptr};
}

// All the slots of a sequence or, with `indices`, of one of its tokens.
HRX_DEVICE Slots find_slots(const AttentionParams& p, const Sequence& sequence, int token, int kv_head) {
  if (!given(p.indices) || sequence.kv_len == 0) return all_keys(p, sequence);
  int count = p.indices.extent[3];
  if (HRX_RARELY(p.index_counts.data)) {
    const int visible = wave_uniform(at<int>(sequence.locate_row(p.index_counts, {token, kv_head})));
    // A row that broke the caller's bound is walked in full, under the mask.
    if (visible < 0 || visible > count) return {sequence.window(p, token, token), nullptr};
    count = visible;
  }
  return {{0, count}, sequence.locate_row(p.indices, {token, kv_head})};
}

HRX_DEVICE int row_tiles(const AttentionParams& p, const Sequence& sequence) {
  return row_tiles(sequence.q_len, p.head_ratio, p.share.tile_rows, given(p.indices));
}

// Whether a sequence is this launch's.
HRX_DEVICE bool takes(const AttentionParams& p, const Sequence& sequence) {
  if (sequence.q_len < p.share.min_q_len || sequence.q_len > p.share.max_q_len) return false;
  if (sequence.q_len > p.share.thin_q_len) return true;
  const KeyRange keys = all_keys(p, sequence).range;
  return is_thin(greater(keys.end - keys.begin, 0), sequence.q_len * p.head_ratio, p.share.thin_keys) ==
         p.share.takes_thin;
}

// `tiles` is the sequence's row_tiles.
HRX_DEVICE u32 split_limit(const AttentionParams& p, const Sequence& sequence, u32 tiles, int keys) {
  if (!p.share.splitting.most_groups || sequence.kv_len == 0) return 1;
  return split_limit(p.share.splitting, greater(keys, 1),
                     (given(p.indices) ? 1 : sequence.q_len) * p.head_ratio, tiles * p.kv_heads);
}

// The splits that each of the sequence's tokens has room for.
HRX_DEVICE u32 most_splits(const AttentionParams& p, const Sequence& sequence, u32 tiles) {
  const KeyRange keys = all_keys(p, sequence).range;
  return split_limit(p, sequence, tiles, given(p.indices) ? p.indices.extent[3] : keys.end - keys.begin);
}

struct Splits {
  u32 slots, slots_each;
  int token_stride_slots;  // in split_means and split_states

  HRX_DEVICE bool several() const { return slots_each < slots; }
  HRX_DEVICE int count() const { return ceil_div(slots, slots_each); }
};

HRX_DEVICE Splits find_splits(const AttentionParams& p, const Sequence& sequence, KeyRange range, u32 tiles) {
  const u32 length = greater(range.end - range.begin, 1),
            most = wave_uniform(most_splits(p, sequence, tiles));
  if (most == 1) return {length, length, 1};
  const u32 own =
      HRX_RARELY(p.index_counts.data) ? wave_uniform(split_limit(p, sequence, tiles, length)) : most;
  return {length, keys_in_each_split(length, lesser(most, own)), static_cast<int>(most)};
}

HRX_DEVICE int scheduled(const AttentionParams& p, int batch, ScheduleColumn column) {
  return reinterpret_cast<const int*>(p.schedule.data)[batch * kScheduleColumns + column];
}

struct ScheduledItem {
  int batch;
  int index;  // within that sequence; -1 past the last
};

HRX_DEVICE ScheduledItem find_scheduled(const AttentionParams& p, ScheduleColumn column, int index) {
  const auto first = [&](int batch) HRX_INLINE_LAMBDA { return wave_uniform(scheduled(p, batch, column)); };
  if (index >= first(sequence_count(p))) return {0, -1};
  const int batch = search_sequences(sequence_count(p), index, first);
  return {batch, index - first(batch)};
}

// A split's place in split_means or split_states.
HRX_DEVICE char* locate_split(const AttentionParams& p, const Tensor<4>& partials, const Sequence& sequence,
                              QueryRow row, int token_stride_slots, int split) {
  u32 first = row.token * token_stride_slots;
  if (HRX_RARELY(p.schedule.data)) {
    // Offsets that go backwards could claim more slots than the host reckoned with.
    first = lesser<u32>(first + scheduled(p, sequence.batch, kSplitSlots),
                        partials.extent[2] - token_stride_slots);
  }
  return locate(partials, sequence.batch, row.head, first + split);
}

struct Work {
  Sequence sequence;
  int kv_head;
  int first_row, rows;  // no rows: the workgroup has nothing to do
  int first_token, last_token;
  int split;  // -1 when this workgroup sees all the keys and so writes the final result
  int token_stride_slots;
  Slots slots;

  // Rows past the end repeat the last, so that they see nothing new.
  HRX_DEVICE QueryRow row(const AttentionParams& p, int index) const {
    const int row = first_row + lesser(index, rows - 1), token = divide(row, p.by_head_ratio);
    return {token, row + (kv_head - token) * p.head_ratio};
  }
  HRX_DEVICE int key(const AttentionParams& p, int slot) const { return slots.key(p, sequence, slot); }

  // The keys, up to the workgroup's last, that no window hides from the tokens `first` to `last`.
  HRX_DEVICE KeyRange seen_by_all(const AttentionParams& p, int first, int last) const {
    const KeyRange window = sequence.window(p, last, first);
    return {window.begin, lesser(window.end, slots.range.end)};
  }
};

struct GroupPlace {
  int batch, kv_head;
  int index;  // among the workgroups of that KV head of that sequence
};

HRX_DEVICE GroupPlace place_group(const AttentionParams& p, u32 group) {
  if (HRX_RARELY(p.schedule.data)) {
    const u32 turn = divide(group, p.by_kv_heads);
    const ScheduledItem item = find_scheduled(p, kTurns, turn);
    return {item.batch, static_cast<int>(group - turn * p.kv_heads), item.index};
  }
  // Heads go in sections whose keys fit the L2 cache together.
  const u32 turn = divide(group, p.by_heads_together), section = divide(turn, p.by_sequence_groups);
  const u32 head = p.first_kv_head + group + (section - turn) * p.heads_together,
            batch = divide(head, p.by_kv_heads);
  return {static_cast<int>(p.first_batch + batch), static_cast<int>(head - batch * p.kv_heads),
          static_cast<int>(turn - section * p.sequence_groups)};
}

// The last rows go first: under a causal mask they are the longest, and the short ones then fill the gaps.
// With `RaggedFirst`, the tile that is not full holds the first rows, which see the fewest keys.
template <int Rows, bool TakesLists = true, bool Splitting = true, bool RaggedFirst = false>
HRX_DEVICE Work find_work(const AttentionParams& p, u32 group = group_index()) {
  const GroupPlace place = place_group(p, group);
  Work work = {};
  if (place.index < 0) return work;
  const Sequence sequence = work.sequence = find_sequence(p, place.batch);
  if (!takes(p, sequence)) return work;

  const bool listed = TakesLists && given(p.indices);
  const u32 tiles = row_tiles(sequence.q_len, p.head_ratio, Rows, listed);
  const int split = Splitting && p.share.splitting.most_groups ? place.index / tiles : 0;
  if (place.index - split * tiles >= tiles) return work;
  const u32 tile = tiles - 1 - (place.index - split * tiles);
  work.kv_head = place.kv_head;
  if (listed) {
    const u32 token_tiles = ceil_div<u32>(p.head_ratio, Rows), first_head = tile % token_tiles * Rows;
    work.first_row = tile / token_tiles * p.head_ratio + first_head;
    work.rows = lesser<int>(Rows, p.head_ratio - first_head);
  } else if constexpr (RaggedFirst) {
    const int end = sequence.q_len * p.head_ratio - (tiles - 1 - tile) * Rows;
    work.first_row = greater(end - Rows, 0);
    work.rows = end - work.first_row;
  } else {
    work.first_row = tile * Rows;
    work.rows = lesser(Rows, sequence.q_len * p.head_ratio - work.first_row);
  }
  work.first_token = work.row(p, 0).token;
  work.last_token = work.row(p, Rows - 1).token;

  work.slots = TakesLists ? find_slots(p, sequence, work.first_token, work.kv_head) : all_keys(p, sequence);
  KeyRange& range = work.slots.range;
  const Splits splits = Splitting ? find_splits(p, sequence, range, tiles) : Splits{1, 1, 1};
  work.token_stride_slots = splits.token_stride_slots;
  if (u64{splits.slots_each} * split >= splits.slots) work.rows = 0;
  work.split = splits.several() ? split : -1;
  if (splits.several()) {
    range.begin += split * splits.slots_each;
    range.end = lesser<int>(range.end, range.begin + splits.slots_each);
  }
  if (!work.slots.list) {
    const KeyRange seen = sequence.window(p, work.first_token, work.last_token);
    range = {greater(range.begin, seen.begin), lesser(range.end, seen.end)};
  }
  return work;
}

}  // namespace hrx::attention
