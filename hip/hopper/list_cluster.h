// MLA decode over lists of keys, for a batch so small that each split has an SM to itself.
//
// A cluster takes a token's splits and joins them in shared memory. The sums are those of attention.h and the
// merge kernel, so the planner may choose by the batch. A cold start pays for each instruction on its way,
// hence only unpacked queries and a plain `out`.
#pragma once

#define HRX_CLUSTERS
#ifndef STAMP
#define STAMP(i)
#endif

#include "attention/merge.h"
#include "hopper/attention.h"

namespace hrx::attention::hopper {

template <class Config>
class ListCluster : Attention<Config> {
  using Squads = Attention<Config>;
  using Shape = hopper::Shape<Config>;
  using Element = typename Shape::Element;
  static constexpr int kComputingWaves = Shape::kSquads * kSquadWaves;
  static constexpr int kWaveChannels = kWaveSize * kChunkSize, kRowWaves = Shape::kValueDim / kWaveChannels;

 public:
  using Squads::kThreads;
  using typename Squads::Params;
  using typename Squads::Shared;
  static constexpr int kCluster = Shape::kCluster;
  static_assert(kCluster == Config::short_splits);

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    STAMP(0);
    const Work work = find_split(p);
    if (from_first_lane(thread_index() < kSquadThreads)) {
      KeysAhead<Shape>::prefetch_list(p, work);
      shed_registers_to<Config::loader_registers>();
      barrier_across_roles();
      STAMP(1);
      Loader<Shape>(p, shared).send_keys(work);
      wait_for_async_copies();
      STAMP(2);
    } else {
      Squads::set_up(shared);
      ListCluster(p, shared).attend_and_join(work);
    }
  }

 private:
  using Squads::Squads;

  // Takes the place of the keys. The padding spreads a wave's stores over the banks.
  struct Partials {
    float means[Shape::kRows][Shape::kValueDim + 8];
    SoftmaxState states[Shape::kRows];
  };
  static_assert(sizeof(Partials) <= sizeof(Shared::keys));

  // find_work for what this kernel takes. A split past the last has no slots.
  static HRX_DEVICE Work find_split(const Params& p) {
    const u32 item = static_cast<u32>(group_index()) / kCluster, split = group_index() - item * kCluster;
    const u32 head = divide(item, p.by_sequence_groups), tile = item - head * p.sequence_groups;
    const int batch = divide(head, p.by_kv_heads);
    Work work = {};
    work.sequence = {batch, 0, p.q.extent[kToken], 0, cached_keys(p, batch, p.k.extent[kToken])};
    work.kv_head = head - batch * p.k.extent[kHead];
    work.rows = lesser(Shape::kRows, p.head_ratio);  // a token's tiles are all alike
    work.first_row = tile * work.rows;
    work.first_token = work.last_token = divide(work.first_row, p.by_head_ratio);
    const int slots = p.indices.extent[3];
    const int each = slots_in_each_split(slots, split_limit(slots, p.split_bits, kCluster, 1));
    work.slots = {{static_cast<int>(split * each), lesser<int>(slots, (split + 1) * each)},
                  work.sequence.locate_row(p.indices, {work.first_token, work.kv_head})};
    return work;
  }

  HRX_DEVICE void attend_and_join(const Work& work) {
    STAMP(3);
    this->query_slot_ = 0;
    if (this->squad_ == 0) {
      Loader<Shape>::start_queries(this->p_, work, this->shared_.queries[0]);
      wait_for_async_copies();
      order_for_async_units();
      meet_at(kFirstTurnBarrier, kSquadThreads);
    }
    STAMP(4);
    Softmax<Shape> softmax(this->p_.scale);
    this->attend_in_order(work, softmax);
    STAMP(5);
    Partials& partials = reinterpret_cast<Partials&>(this->shared_.keys);
    deposit(softmax, partials);
    STAMP(6);
    leave_for_cluster();
    wait_for_cluster();
    STAMP(7);
    const int rank = static_cast<u32>(group_index()) % kCluster;
    HRX_NO_UNROLL
    for (int piece = (from_first_lane(wave_index()) - kSquadWaves) * kCluster + rank;
         piece < work.rows * kRowWaves; piece += kComputingWaves * kCluster) {
      join(work, partials, piece / kRowWaves, piece % kRowWaves * kWaveChannels);
    }
    STAMP(8);
    leave_for_cluster<false>();
    wait_for_cluster();  // a workgroup's shared memory goes with it
    STAMP(9);
  }

  static HRX_DEVICE void deposit(Softmax<Shape>& softmax, Partials& partials) {
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const int row = Shape::row_of(lane_index(), 0, slot);
      const SoftmaxState state = softmax.state(0, slot);
      if (lane_index() % 4 == 0 && Shape::first_channel() == 0) partials.states[row] = state;
      Output<Shape>::store_means(softmax.values[0], slot, softmax.share_of_values(state, state),
                                 &partials.means[row][Shape::first_channel()], Shape::kSquadChannels);
    }
  }

  // A lane's run is two fours of channels, so that a wave's loads are dense.
  HRX_DEVICE void join(const Work& work, const Partials& partials, int index, int first_channel) const {
    struct alignas(kChunkBytes) Four {
      float value[4];
    };
    const Params& p = this->p_;
    const auto channel_of = [&](int half) HRX_INLINE_LAMBDA {
      return first_channel + half * kWaveChannels / 2 + lane_index() * 4;
    };
    // A load from another workgroup is dear, so each of the first lanes fetches one split's state.
    const SoftmaxState fetched = lane_index() < kCluster
                                     ? load_in_cluster(partials.states[index], lane_index())
                                     : SoftmaxState::none();
    PartialRun parts[kCluster];
    HRX_UNROLL
    for (int i = 0; i < 2 * kCluster; ++i) {
      const Four four =
          load_in_cluster(reinterpret_cast<const Four&>(partials.means[index][channel_of(i % 2)]), i / 2);
      memcpy(&parts[i / 2].mean.value[i % 2 * 4], &four, sizeof(four));
    }
    const QueryRow row = work.row(p, index);
    const SoftmaxState sink = sink_state(p.sinks, row.head);
    HRX_UNROLL
    for (int split = 0; split < kCluster; ++split) {
      parts[split].state = {__shfl_sync(kAllLanes, fetched.max, split),
                            __shfl_sync(kAllLanes, fetched.sum, split)};
    }
    const PartialRun joined = join_splits<kWaveSize>(parts);
    char* lse = channel_of(0) == 0 && p.lse.data ? work.sequence.locate_row(p.lse, row) : nullptr;
    const Run result = scaled(joined.mean, finish_row(joined.state, sink, lse));
    char* out = work.sequence.locate_row(p.out, row);
    HRX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u64 packed = pack_plain_result<Element>(p, &result.value[half * 4]);
      if (channel_of(half) < p.out.extent[kChannel]) at<u64>(out + channel_of(half) * sizeof(u16)) = packed;
    }
  }
};

}  // namespace hrx::attention::hopper
