// Arguments of the indexer's kernels. A cell is one key of the attention cache; a pool is `pool_size`
// adjacent cells, which share one indexer key and one score.
#pragma once

#include "common/tensor.h"

namespace hrx::sparse {

enum ScoreAxis { kPool = 2 };

// Which queries a launch takes, and which cells each of them sees. Packed queries are a batch of one.
struct Horizon {
  Tensor<1> kv_lens;       // [sequence], in cells
  Tensor<1> cu_seqlens_q;  // [sequence + 1]
  Tensor<3> key_ranges;    // [batch, token, first or end], in cells
  int q_len;               // the extent of the token axis
  int kv_len;              // in cells; its whole pools all have a score
  int pool_size;
  int causal;
  int first_batch, first_token, tokens;  // of this launch
};

struct IndexerParams {
  Tensor<4> q;            // [batch, token, head, channel]
  Tensor<4> k;            // [sequence or page, pool, 1, channel]
  Tensor<2> k_scales;     // [sequence or page, pool]
  Tensor<3> weights;      // [batch, token, head]
  Tensor<3> out;          // [batch, token, pool], float32, from the launch's first query
  Tensor<2> block_table;  // [sequence, page]
  Horizon horizon;
  int fp8_keys;
  int fills_hidden;  // otherwise a tile that no query sees is not written
  float scale;
};

struct SelectParams {
  Tensor<3> scores;  // [batch, token, pool], from the launch's first query
  Tensor<3> out;     // [batch, token, slot]; the slots after top_k pools are the tail's
  Horizon horizon;
  int top_k;
};

struct IndexMaskParams {
  Tensor<4> indices;  // [batch, 1, token, slot]
  Tensor<4> mask;     // [batch, 1, token, cell], boolean
};

}  // namespace hrx::sparse
