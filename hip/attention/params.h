// Arguments of the attention kernels, and the rules that both they and the planner apply.
#pragma once

#include "common/tensor.h"

#ifndef HRX_DEVICE
#define HRX_HOST_OR_DEVICE inline
#else
#define HRX_HOST_OR_DEVICE HRX_DEVICE
#endif

namespace hrx::attention {

enum MaskAxis { kMaskBatch, kMaskHead, kMaskQuery, kMaskKey };

constexpr int kPrefillRows = 16;  // a sequence with fewer queries is a decode

// Divides by a number that the host knows, in three instructions in place of twenty.
struct Divisor {
  int inverse;  // 2^(31 + shift) over the number, rounded up; unsigned
  int shift;    // log2 of the number, rounded up
};

// Exact for any `n` below 2^31.
HRX_HOST_OR_DEVICE u32 divide(u32 n, Divisor by) {
  return static_cast<u32>(u64{2 * n} * static_cast<u32>(by.inverse) >> 32) >> by.shift;
}

// Packed arrays have a batch axis of stride 0, and a paged cache has pages for its batch axis.
//
// What a decode needs before its first load comes first. On NVIDIA, each further 64 bytes cost it 50 ns, and
// the first such line ends after 48.
struct AttentionParams {
  int whole_heads;  // whether each KV head of each sequence is one item: unpacked, unsplit, one tile of rows
  int plain_out;    // whether `out` has q's type and aligned, packed rows, and there is no gate or Q8 copy
  int work_items;   // a workgroup may stay for many of them, and a cluster may share one
  int head_ratio;   // query heads on each KV head
  Divisor by_head_ratio, by_kv_heads;
  int window_left;  // keys visible before a query's position; 2^30 stands for no bound
  int window_right;
  float scale;  // k_scale included
  float v_scale;
  Tensor<4> q, k, v, out;  // [batch, token, head, channel]; without v and out, only the LSE is computed
  Tensor<1> kv_lens;       // [batch]
  Tensor<2> block_table;   // [batch, page]
  Tensor<1> sinks;         // [head]
  Tensor<3> lse;           // [batch, token, head]
  Tensor<4> gate;          // as out
  Tensor<4> out_q8;        // [batch, token, head, byte]
  Tensor<4> mask;          // [batch, head, query, key]
  Tensor<2> alibi_slopes;  // [batch, head]
  Tensor<1> cu_seqlens_q, cu_seqlens_k;  // [batch + 1]
  Tensor<4> indices;                     // [batch, token, KV head, slot]
  Tensor<3> index_counts;  // [batch, token, KV head], int32, when the indices were listed from the mask
  Tensor<4> split_means;   // [batch, head, split slot, channel padded to whole runs], float32
  Tensor<4> split_states;  // [batch, head, split slot, (max, sum)], float32
  float softcap;
  int k_format, v_format;  // CacheFormat
  int sequences;
  int tile_rows;             // of the attention kernel; the merge needs it to find the splits again
  int min_q_len, max_q_len;  // this launch leaves other sequences to another
  int sequence_groups;  // workgroups for each KV head of each sequence, beside those for its packed tokens
  int groups_follow_tokens;  // whether packed tokens bring workgroups of their own
  int heads_together;   // (sequence, KV head) pairs whose workgroups are interleaved; it divides their number
  int split_bits;       // log2 of the length of a short split; 0 if this launch does not split
  int token_slots;      // split slots for each packed token; 0 if each sequence has slots of its own
  int merge_tokens;     // tokens of a sequence that the merge works on side by side
  int merge_row_waves;  // that share one of the merge's rows
  Divisor by_heads_together, by_sequence_groups, by_q_heads, by_merge_tokens, by_merge_row_waves;
  int split_groups;       // workgroups that may share one split
  int short_splits;       // the most that a sequence takes; past them, its splits grow longer
  Tensor<1> tensor_maps;  // bytes: room to align two maps for each workgroup
};

constexpr int kMergeStacks = 8;

struct MergeParams {
  Tensor<5> outs[kMergeStacks];  // [part, batch, token, head, channel]
  Tensor<4> lses[kMergeStacks];  // [part, batch, token, head]
  Tensor<1> sinks;               // [head]
  Tensor<4> out;                 // [batch, token, head, channel]
  Tensor<3> lse;                 // [batch, token, head]
  int stacks;
};

struct SinkRescaleParams {
  Tensor<4> out;    // [batch, token, head, channel]
  Tensor<3> lse;    // [batch, token, head]
  Tensor<1> sinks;  // [head]
};

// The workgroups that share the query rows of one KV head. With a list of keys each token has its own.
HRX_HOST_OR_DEVICE int row_tiles(int q_len, int head_ratio, int tile_rows, bool listed) {
  const u32 rows = listed ? head_ratio : q_len * head_ratio;
  return (rows + tile_rows - 1) / tile_rows * (listed ? q_len : 1);
}

// How many splits `keys` keys may be cut into, when the sequence has `groups` workgroups unsplit. It never
// falls as `keys` grows, so the planner sizes the grid with the cache's capacity. Short sequences take
// short splits, for latency; long ones take longer splits, so that partial results stay small beside the
// keys, and stop once they fill a large GPU by themselves.
HRX_HOST_OR_DEVICE int split_limit(u32 keys, u32 split_bits, u32 short_splits, u32 groups) {
  constexpr u32 kMostSplits = 64, kFillingGroups = 256;
  const u32 if_short = (keys + (1 << split_bits) - 1) >> split_bits, if_long = (if_short + 1) / 2;
  u32 splits = if_short < short_splits ? if_short : short_splits;
  if (splits < if_long) splits = if_long;
  if (splits > kMostSplits) splits = kMostSplits;
  if (splits > kFillingGroups / groups) splits = kFillingGroups / groups;
  return splits < 1 ? 1 : splits;
}

}  // namespace hrx::attention
