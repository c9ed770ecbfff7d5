#include "gradients/params.h"
#include "layouts/declare.h"

#define HRX_FORWARD(Struct) add_fields_of(layout, "forward", offsetof(Params, forward), #Struct)

namespace hrx::gradients {

HRX_DECLARE_LAYOUT(AttentionBackwardParams, HRX_FORWARD(AttentionParams), HRX_MEMBER(grad_out),
                   HRX_MEMBER(grad_lse), HRX_MEMBER(grad_mean), HRX_MEMBER(grad_q), HRX_MEMBER(grad_k),
                   HRX_MEMBER(grad_v), HRX_MEMBER(grad_gate), HRX_MEMBER(row_terms), HRX_MEMBER(sink_terms),
                   HRX_MEMBER(partial_sums), HRX_MEMBER(filling_tiles), HRX_MEMBER(tile_keys),
                   HRX_MEMBER(sequence_slots));
HRX_DECLARE_LAYOUT(ColumnSumsParams, HRX_MEMBER(terms), HRX_MEMBER(sums), HRX_MEMBER(rows));
HRX_DECLARE_LAYOUT(NormBackwardParams, HRX_FORWARD(NormParams), HRX_MEMBER(grad_out), HRX_MEMBER(grad_x),
                   HRX_MEMBER(grad_gate), HRX_MEMBER(weight_terms));
HRX_DECLARE_LAYOUT(ConvBackwardParams, HRX_FORWARD(ConvParams), HRX_MEMBER(grad_out), HRX_MEMBER(grad_x),
                   HRX_MEMBER(grad_initial_state), HRX_MEMBER(grad_final_state), HRX_MEMBER(weight_terms),
                   HRX_MEMBER(bias_terms));
HRX_DECLARE_LAYOUT(DeltaBackwardParams, HRX_FORWARD(DeltaParams), HRX_MEMBER(grad_out), HRX_MEMBER(grad_q),
                   HRX_MEMBER(grad_k), HRX_MEMBER(grad_v), HRX_MEMBER(grad_g), HRX_MEMBER(grad_initial_state),
                   HRX_MEMBER(grad_final_state), HRX_MEMBER(grad_beta), HRX_MEMBER(solved),
                   HRX_MEMBER(checkpoints), HRX_MEMBER(query_terms), HRX_MEMBER(key_terms),
                   HRX_MEMBER(decay_terms), HRX_MEMBER(key_records), HRX_MEMBER(first_direction),
                   HRX_MEMBER(directions));

}  // namespace hrx::gradients
