// Arguments of the attention kernels.
#pragma once

#include "attention/division.h"

namespace hrx::attention {

enum MaskAxis { kMaskBatch, kMaskHead, kMaskQuery, kMaskKey };

// For each sequence, how many of these the sequences before it have. A last row holds the totals.
enum ScheduleColumn {
  kTurns,         // workgroups on one KV head
  kSplitSlots,    // (token, split) pairs
  kMergedTokens,  // tokens that have several splits
  kScheduleColumns
};

// The sequences that one of a call's attention kernels takes, and how it divides them. The kernels beside it
// must do so alike.
struct Share {
  int tile_rows;
  SplitRule splitting;
  int min_q_len, max_q_len;
  int thin_q_len, thin_keys;  // a thin sequence has up to so many queries, and more than so many keys
  int takes_thin;             // whether it takes those, or leaves them
};

// Packed arrays have a batch axis of stride 0, and a paged cache has pages for its batch axis.
//
// What a decode needs before its first load comes first. On NVIDIA, each further 64 bytes cost it 50 ns, and
// the first such line ends after 48.
struct AttentionParams {
  int whole_heads;  // whether each KV head of each sequence is one item: unpacked, unsplit, one tile of rows
  int plain_out;    // whether `out` has q's 16-bit type and aligned, packed rows, and there is no gate or Q8
                    // copy
  int work_items;   // a workgroup may stay for many of them, and a cluster may share one
  int head_ratio;   // query heads on each KV head
  Divisor by_head_ratio, by_kv_heads;
  int window_left;  // keys visible before a query's position; 2^30 stands for no bound
  int window_right;
  float scale;  // k_scale included
  float v_scale;
  Tensor<4> q, k, v, out;  // [batch, token, head, channel]; without out, v is k and only the LSE is computed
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
  Tensor<2> schedule;      // [sequence, ScheduleColumn], int32; without it, all sequences have equal shares
  Tensor<4> mask_summary;  // [batch, KV head, tile of rows, 32 keys], a Sightings each
  Divisor by_page_size;
  float softcap;
  int k_format, v_format;  // CacheFormat
  int sequences, kv_heads;
  Share share;

  // The grid, without a schedule.
  int first_batch, first_kv_head;  // where it starts; k and v then start there too
  int sequence_groups;             // workgroups for each KV head of each sequence
  int heads_together;  // (sequence, KV head) pairs whose workgroups are interleaved; it divides their number
  Divisor by_heads_together, by_sequence_groups;

  int first_channel;    // of V, where its channels take several launches
  int merge_row_waves;  // that share one of the merge's rows
  Divisor by_q_heads, by_q_len, by_merge_row_waves;

  // Hopper's.
  Tensor<1> tensor_maps;  // bytes: room to align two maps for each workgroup
  int cluster_splits;
};

struct ScheduledShare {
  Tensor<2> schedule;
  Share share;
  int round_turns;  // a round has the split sequences whose first turn is in one such span of all theirs
};

struct ScheduleParams {
  AttentionParams call;
  ScheduledShare shares[4];  // one for each workgroup
  int round;
};

struct RepackParams {
  AttentionParams from;
  Tensor<4> k, v;     // [batch, key, head, channel], from `first_batch` and `first_kv_head` on
  Tensor<1> kv_lens;  // [batch], int32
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

}  // namespace hrx::attention
