// MLA decode over lists of keys, in one launch: a cluster's workgroups take a split each, and join them.
//
// The sums are those of attention.h and the merge kernel, so the planner may choose by the batch. A cold
// start pays for each instruction on its way, hence only unpacked queries and a plain `out`.
#pragma once

#define HRX_CLUSTERS

#include "hopper/attention.h"
#include "hopper/split_exchange.h"

namespace hrx::attention::hopper {

template <class Config>
class ListCluster : Attention<Config> {
  using Squads = Attention<Config>;
  using Shape = hopper::Shape<Config>;
  using Exchange = SplitExchange<Shape>;

 public:
  using Squads::kThreads;
  using typename Squads::Params;
  struct Shared : Squads::Shared {
    typename Exchange::Gates gates;
  };
  static_assert(sizeof(typename Exchange::Inbox) <= sizeof(Shared::keys));
  static constexpr int kCluster = Shape::kCluster;
  static_assert(kCluster == Config::short_splits);

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const Work work = find_split(p);
    Exchange exchange(work, shared.gates, reinterpret_cast<typename Exchange::Inbox&>(shared.keys));
    if (from_first_lane(thread_index() < kSquadThreads)) {
      shed_registers_to<Config::loader_registers>();
      barrier_across_roles();
      Loader<Shape>(p, shared).send_keys(work);
      wait_for_async_copies();
      exchange.join(p);
    } else {
      Squads::set_up(shared);
      ListCluster(p, shared).attend(work, exchange);
    }
  }

 private:
  using Squads::Squads;

  // find_work for what this kernel takes. A split past the last has no slots.
  static HRX_DEVICE Work find_split(const Params& p) {
    const u32 item = static_cast<u32>(group_index()) / kCluster, split = rank_in_cluster<kCluster>();
    const u32 head = divide(item, p.by_sequence_groups), tile = item - head * p.sequence_groups;
    const int batch = divide(head, p.by_kv_heads);
    Work work = {};
    work.sequence = {batch, 0, p.q.extent[kToken], 0, cached_keys(p, batch, p.k.extent[kToken])};
    work.kv_head = head - batch * p.k.extent[kHead];
    work.rows = lesser(Shape::kRows, p.head_ratio);  // a token's tiles are all alike
    work.first_row = tile * work.rows;
    work.first_token = work.last_token = divide(work.first_row, p.by_head_ratio);
    const int slots = p.indices.extent[3];
    const int each = keys_in_each_split(slots, p.cluster_splits);
    work.slots = {{static_cast<int>(split * each), lesser<int>(slots, (split + 1) * each)},
                  work.sequence.locate_row(p.indices, {work.first_token, work.kv_head})};
    return work;
  }

  HRX_DEVICE void attend(const Work& work, Exchange& exchange) {
    this->query_slot_ = 0;
    if (this->squad_ == 0) {  // the one that multiplies by Q, while the loader waits for the list
      Loader<Shape>::start_queries(this->p_, work, this->shared_.queries[0], CachePolicy::of(true));
      wait_for_async_copies();
      order_for_async_units();
      meet_at(kQueriesBarrier, kSquadThreads);
    } else {
      exchange.set_up();
    }
    Softmax<Shape> softmax(this->p_.scale);
    this->attend_in_order(work, softmax);
    exchange.send(softmax);
  }
};

}  // namespace hrx::attention::hopper
