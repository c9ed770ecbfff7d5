#include "layouts/declare.h"
#include "sparse/params.h"

#define HRX_HORIZON_MEMBERS                                                                         \
  HRX_MEMBER(horizon.kv_lens), HRX_MEMBER(horizon.cu_seqlens_q), HRX_MEMBER(horizon.key_ranges),    \
      HRX_MEMBER(horizon.q_len), HRX_MEMBER(horizon.kv_len), HRX_MEMBER(horizon.pool_size),         \
      HRX_MEMBER(horizon.causal), HRX_MEMBER(horizon.first_batch), HRX_MEMBER(horizon.first_token), \
      HRX_MEMBER(horizon.tokens)

namespace hrx::sparse {

HRX_DECLARE_LAYOUT(IndexerParams, HRX_MEMBER(q), HRX_MEMBER(k), HRX_MEMBER(k_scales), HRX_MEMBER(weights),
                   HRX_MEMBER(out), HRX_MEMBER(block_table), HRX_MEMBER(fp8_keys), HRX_MEMBER(fills_hidden),
                   HRX_MEMBER(scale), HRX_HORIZON_MEMBERS);
HRX_DECLARE_LAYOUT(SelectParams, HRX_MEMBER(scores), HRX_MEMBER(out), HRX_MEMBER(top_k), HRX_HORIZON_MEMBERS);
HRX_DECLARE_LAYOUT(IndexMaskParams, HRX_MEMBER(indices), HRX_MEMBER(mask));

}  // namespace hrx::sparse
