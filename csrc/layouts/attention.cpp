#include "attention/params.h"
#include "layouts/declare.h"

namespace hrx::attention {

using hrx::add_field;
static void add_field(Layout& layout, const std::string& name, std::size_t offset, const Divisor*) {
  add_fields_of(layout, name, offset, "Divisor");
}

static void add_field(Layout& layout, const std::string& name, std::size_t offset, const SplitRule*) {
  add_fields_of(layout, name, offset, "SplitRule");
}
static void add_field(Layout& layout, const std::string& name, std::size_t offset, const Share*) {
  add_fields_of(layout, name, offset, "Share");
}
static void add_field(Layout& layout, const std::string& name, std::size_t offset, const AttentionParams*) {
  add_fields_of(layout, name, offset, "AttentionParams");
}
static void add_field(Layout& layout, const std::string& name, std::size_t offset, const ScheduledShare*) {
  add_fields_of(layout, name, offset, "ScheduledShare");
}

HRX_DECLARE_LAYOUT(Divisor, HRX_MEMBER(inverse), HRX_MEMBER(shift));
HRX_DECLARE_LAYOUT(SplitRule, HRX_MEMBER(most_groups), HRX_MEMBER(least_groups), HRX_MEMBER(most_splits),
                   HRX_MEMBER(short_bits), HRX_MEMBER(short_splits), HRX_MEMBER(short_rows),
                   HRX_MEMBER(keys_for_each_group), HRX_MEMBER(long_keys));
HRX_DECLARE_LAYOUT(Share, HRX_MEMBER(tile_rows), HRX_MEMBER(splitting), HRX_MEMBER(min_q_len),
                   HRX_MEMBER(max_q_len), HRX_MEMBER(thin_q_len), HRX_MEMBER(thin_keys),
                   HRX_MEMBER(takes_thin));
HRX_DECLARE_LAYOUT(AttentionParams, HRX_MEMBER(whole_heads), HRX_MEMBER(plain_out), HRX_MEMBER(work_items),
                   HRX_MEMBER(head_ratio), HRX_MEMBER(by_head_ratio), HRX_MEMBER(by_kv_heads),
                   HRX_MEMBER(window_left), HRX_MEMBER(window_right), HRX_MEMBER(scale), HRX_MEMBER(v_scale),
                   HRX_MEMBER(q), HRX_MEMBER(k), HRX_MEMBER(v), HRX_MEMBER(out), HRX_MEMBER(kv_lens),
                   HRX_MEMBER(block_table), HRX_MEMBER(sinks), HRX_MEMBER(lse), HRX_MEMBER(gate),
                   HRX_MEMBER(out_q8), HRX_MEMBER(mask), HRX_MEMBER(alibi_slopes), HRX_MEMBER(cu_seqlens_q),
                   HRX_MEMBER(cu_seqlens_k), HRX_MEMBER(indices), HRX_MEMBER(index_counts),
                   HRX_MEMBER(split_means), HRX_MEMBER(split_states), HRX_MEMBER(schedule),
                   HRX_MEMBER(mask_summary), HRX_MEMBER(by_page_size), HRX_MEMBER(softcap),
                   HRX_MEMBER(k_format), HRX_MEMBER(v_format), HRX_MEMBER(sequences), HRX_MEMBER(kv_heads),
                   HRX_MEMBER(share), HRX_MEMBER(first_batch), HRX_MEMBER(first_kv_head),
                   HRX_MEMBER(sequence_groups), HRX_MEMBER(heads_together), HRX_MEMBER(by_heads_together),
                   HRX_MEMBER(by_sequence_groups), HRX_MEMBER(first_channel), HRX_MEMBER(merge_row_waves),
                   HRX_MEMBER(by_q_heads), HRX_MEMBER(by_q_len), HRX_MEMBER(by_merge_row_waves),
                   HRX_MEMBER(tensor_maps), HRX_MEMBER(cluster_splits));
HRX_DECLARE_LAYOUT(ScheduledShare, HRX_MEMBER(schedule), HRX_MEMBER(share), HRX_MEMBER(round_turns));
HRX_DECLARE_LAYOUT(ScheduleParams, HRX_MEMBER(call), HRX_MEMBER(shares), HRX_MEMBER(round));
HRX_DECLARE_LAYOUT(RepackParams, HRX_MEMBER(from), HRX_MEMBER(k), HRX_MEMBER(v), HRX_MEMBER(kv_lens));
HRX_DECLARE_LAYOUT(MergeParams, HRX_MEMBER(outs), HRX_MEMBER(lses), HRX_MEMBER(sinks), HRX_MEMBER(out),
                   HRX_MEMBER(lse), HRX_MEMBER(stacks));
HRX_DECLARE_LAYOUT(SinkRescaleParams, HRX_MEMBER(out), HRX_MEMBER(lse), HRX_MEMBER(sinks));

}  // namespace hrx::attention
