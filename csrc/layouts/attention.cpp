#include "attention/params.h"
#include "layouts/declare.h"

namespace hrx::attention {

using hrx::add_field;
static void add_field(Layout& layout, const std::string& name, std::size_t offset, const Divisor*) {
  add_field(layout, name + ".inverse", offset + offsetof(Divisor, inverse), static_cast<const int*>(nullptr));
  add_field(layout, name + ".shift", offset + offsetof(Divisor, shift), static_cast<const int*>(nullptr));
}

HRX_DECLARE_LAYOUT(AttentionParams, HRX_MEMBER(q), HRX_MEMBER(k), HRX_MEMBER(v), HRX_MEMBER(out),
                   HRX_MEMBER(gate), HRX_MEMBER(out_q8), HRX_MEMBER(lse), HRX_MEMBER(mask), HRX_MEMBER(sinks),
                   HRX_MEMBER(alibi_slopes), HRX_MEMBER(kv_lens), HRX_MEMBER(cu_seqlens_q),
                   HRX_MEMBER(cu_seqlens_k), HRX_MEMBER(block_table), HRX_MEMBER(indices),
                   HRX_MEMBER(index_counts), HRX_MEMBER(split_means), HRX_MEMBER(split_states),
                   HRX_MEMBER(scale), HRX_MEMBER(v_scale), HRX_MEMBER(softcap), HRX_MEMBER(k_format),
                   HRX_MEMBER(v_format), HRX_MEMBER(window_left), HRX_MEMBER(window_right),
                   HRX_MEMBER(sequences), HRX_MEMBER(head_ratio), HRX_MEMBER(by_head_ratio),
                   HRX_MEMBER(by_kv_heads), HRX_MEMBER(by_heads_together), HRX_MEMBER(by_sequence_groups),
                   HRX_MEMBER(split_groups), HRX_MEMBER(short_splits), HRX_MEMBER(whole_heads),
                   HRX_MEMBER(plain_out), HRX_MEMBER(merge_row_waves), HRX_MEMBER(by_q_heads),
                   HRX_MEMBER(by_merge_tokens), HRX_MEMBER(by_merge_row_waves), HRX_MEMBER(tile_rows),
                   HRX_MEMBER(min_q_len), HRX_MEMBER(max_q_len), HRX_MEMBER(sequence_groups),
                   HRX_MEMBER(groups_follow_tokens), HRX_MEMBER(heads_together), HRX_MEMBER(split_bits),
                   HRX_MEMBER(token_slots), HRX_MEMBER(merge_tokens), HRX_MEMBER(work_items),
                   HRX_MEMBER(tensor_maps));
HRX_DECLARE_LAYOUT(MergeParams, HRX_MEMBER(outs), HRX_MEMBER(lses), HRX_MEMBER(sinks), HRX_MEMBER(out),
                   HRX_MEMBER(lse), HRX_MEMBER(stacks));
HRX_DECLARE_LAYOUT(SinkRescaleParams, HRX_MEMBER(out), HRX_MEMBER(lse), HRX_MEMBER(sinks));

}  // namespace hrx::attention
