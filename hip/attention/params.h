// Arguments of the attention kernels, and the one rule that both they and the planner apply.
#pragma once

#include "common/tensor.h"

#ifndef HRX_DEVICE
#define HRX_HOST_OR_DEVICE inline
#else
#define HRX_HOST_OR_DEVICE HRX_DEVICE
#endif

namespace hrx::attention {

enum MaskAxis { kMaskBatch, kMaskHead, kMaskQuery, kMaskKey };

struct AttentionParams {
  Tensor<4> q, k, v, out;  // [batch, token, head, channel]; without v and out, only the LSE is computed
  Tensor<3> lse;           // [batch, token, head]
  Tensor<4> mask;          // [batch, head, query, key]
  Tensor<1> sinks;         // [head]
  Tensor<1> alibi_slopes;  // [head]
  Tensor<1> kv_lens;       // [batch]
  Tensor<5> split_means;   // [batch, token, head, split, channel padded to whole runs], float32
  Tensor<5> split_states;  // [batch, token, head, split, (max, sum)], float32
  float scale;
  float softcap;
  int window_left;  // keys visible before a query's position; 2^30 stands for no bound
  int window_right;
  int head_ratio;      // query heads on each KV head
  int row_tiles;       // workgroups that share the query rows of one KV head
  int grid_splits;     // workgroups launched for each row tile; a sequence may use fewer
  int max_splits;      // follows from the sequence's heads and query count alone
  int heads_together;  // (batch, KV head) pairs whose workgroups are interleaved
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

// How many splits `keys` keys may be cut into. It never falls as `keys` grows, so the planner sizes the grid
// with the cache's capacity. Short sequences take short splits, for latency; long ones take longer splits,
// so that partial results stay small beside the keys.
HRX_HOST_OR_DEVICE int split_limit(int keys, int max_splits) {
  const int short_splits = (keys + 127) / 128, long_splits = (keys + 255) / 256;
  const int wanted = short_splits <= 8 ? short_splits : long_splits < 8 ? 8 : long_splits;
  return wanted < 1 ? 1 : wanted < max_splits ? wanted : max_splits;
}

}  // namespace hrx::attention
