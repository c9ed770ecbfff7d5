#include "delta/params.h"
#include "layouts/declare.h"

#define HRX_NORM_MEMBERS \
  HRX_MEMBER(norm.weight), HRX_MEMBER(norm.root_eps), HRX_MEMBER(norm.gain), HRX_MEMBER(norm.activation)
#define HRX_STATE_MEMBERS                                                                             \
  HRX_MEMBER(sequences.cu_seqlens), HRX_MEMBER(sequences.state_indices), HRX_MEMBER(sequences.count), \
      HRX_MEMBER(sequences.tokens), HRX_MEMBER(sequences.state_slots), HRX_MEMBER(initial_state),     \
      HRX_MEMBER(final_state), HRX_MEMBER(snapshots)

namespace hrx::delta {

HRX_DECLARE_LAYOUT(DeltaParams, HRX_MEMBER(q), HRX_MEMBER(k), HRX_MEMBER(v), HRX_MEMBER(out), HRX_MEMBER(g),
                   HRX_MEMBER(beta), HRX_MEMBER(records), HRX_MEMBER(norm_gate), HRX_MEMBER(scale),
                   HRX_MEMBER(root_eps), HRX_MEMBER(l2norm), HRX_MEMBER(tiled_heads),
                   HRX_MEMBER(min_chunked_tokens), HRX_NORM_MEMBERS, HRX_STATE_MEMBERS);
HRX_DECLARE_LAYOUT(StepParams, HRX_MEMBER(value_heads), HRX_MEMBER(key_heads), HRX_MEMBER(per_value_heads),
                   HRX_MEMBER(per_key_heads), HRX_MEMBER(per_adjacent_heads), HRX_MEMBER(l2norm),
                   HRX_MEMBER(initial_state), HRX_MEMBER(state_indices), HRX_MEMBER(q), HRX_MEMBER(k),
                   HRX_MEMBER(v), HRX_MEMBER(g), HRX_MEMBER(beta), HRX_MEMBER(out), HRX_MEMBER(final_state),
                   HRX_MEMBER(scale), HRX_MEMBER(root_eps));
HRX_DECLARE_LAYOUT(ServerStepParams, add_fields_of(layout, "step", offsetof(Params, step), "StepParams"),
                   HRX_MEMBER(cu_seqlens), HRX_MEMBER(out), HRX_MEMBER(norm_gate),
                   HRX_MEMBER(min_chunked_tokens), HRX_NORM_MEMBERS);
HRX_DECLARE_LAYOUT(ConvParams, HRX_MEMBER(x), HRX_MEMBER(out), HRX_MEMBER(weight), HRX_MEMBER(bias),
                   HRX_MEMBER(activation), HRX_STATE_MEMBERS);
HRX_DECLARE_LAYOUT(NormParams, HRX_MEMBER(x), HRX_MEMBER(gate), HRX_MEMBER(out), HRX_NORM_MEMBERS);

}  // namespace hrx::delta
