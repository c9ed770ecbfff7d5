#include "attention/params.h"
#include "layouts/declare.h"

namespace hrx::attention {

HRX_DECLARE_LAYOUT(AttentionParams, HRX_MEMBER(q), HRX_MEMBER(k), HRX_MEMBER(v), HRX_MEMBER(out),
                   HRX_MEMBER(lse), HRX_MEMBER(mask), HRX_MEMBER(sinks), HRX_MEMBER(alibi_slopes),
                   HRX_MEMBER(kv_lens), HRX_MEMBER(split_means), HRX_MEMBER(split_states), HRX_MEMBER(scale),
                   HRX_MEMBER(softcap), HRX_MEMBER(window_left), HRX_MEMBER(window_right),
                   HRX_MEMBER(head_ratio), HRX_MEMBER(row_tiles), HRX_MEMBER(grid_splits),
                   HRX_MEMBER(max_splits), HRX_MEMBER(heads_together));
HRX_DECLARE_LAYOUT(MergeParams, HRX_MEMBER(outs), HRX_MEMBER(lses), HRX_MEMBER(sinks), HRX_MEMBER(out),
                   HRX_MEMBER(lse), HRX_MEMBER(stacks));
HRX_DECLARE_LAYOUT(SinkRescaleParams, HRX_MEMBER(out), HRX_MEMBER(lse), HRX_MEMBER(sinks));

}  // namespace hrx::attention
