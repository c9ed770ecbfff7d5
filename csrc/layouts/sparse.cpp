#include "layouts/declare.h"
#include "sparse/params.h"

namespace hrx::sparse {

HRX_DECLARE_LAYOUT(IndexerParams, HRX_MEMBER(q), HRX_MEMBER(k), HRX_MEMBER(weights), HRX_MEMBER(out),
                   HRX_MEMBER(block_table), HRX_MEMBER(kv_lens), HRX_MEMBER(kv_len), HRX_MEMBER(pool_size),
                   HRX_MEMBER(causal), HRX_MEMBER(scale));
HRX_DECLARE_LAYOUT(SelectParams, HRX_MEMBER(scores), HRX_MEMBER(out), HRX_MEMBER(kv_lens), HRX_MEMBER(kv_len),
                   HRX_MEMBER(pool_size), HRX_MEMBER(causal), HRX_MEMBER(top_k));
HRX_DECLARE_LAYOUT(IndexMaskParams, HRX_MEMBER(indices), HRX_MEMBER(mask));

}  // namespace hrx::sparse
