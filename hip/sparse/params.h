// Arguments of the indexer's kernels. A cell is one key of the attention cache; a pool is `pool_size`
// adjacent cells, which share one indexer key and one score.
#pragma once

#include "common/tensor.h"

namespace hrx::sparse {

enum ScoreAxis { kPool = 2 };

struct IndexerParams {
  Tensor<4> q;            // [batch, token, head, channel]
  Tensor<4> k;            // [batch or page, pool, 1, channel]
  Tensor<3> weights;      // [batch, token, head]
  Tensor<3> out;          // [batch, token, pool], float32
  Tensor<2> block_table;  // [batch, page]
  Tensor<1> kv_lens;      // [batch], in cells
  int kv_len;             // in cells; its whole pools all have a place in `out`
  int pool_size;
  int causal;
  float scale;
};

struct SelectParams {
  Tensor<3> scores;   // [batch, token, pool]
  Tensor<3> out;      // [batch, token, slot]; the slots after top_k pools are the tail's
  Tensor<1> kv_lens;  // [batch], in cells
  int kv_len;         // in cells; its whole pools all have a score
  int pool_size;
  int causal;
  int top_k;
};

struct IndexMaskParams {
  Tensor<4> indices;  // [batch, 1, token, slot]
  Tensor<4> mask;     // [batch, 1, token, cell], boolean
};

}  // namespace hrx::sparse
