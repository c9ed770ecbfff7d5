// Decode on Hopper, for keys under a window alone: short code, no barrier in the loop, and a second launch
// only for a long sequence with few heads or a q8_0 cache.
//
// An item's keys are cut into kSections sections, whose tiles are dealt to a workgroup's waves. Each wave
// makes a partial result of each section. Either each section goes to one workgroup of a cluster, or one
// workgroup takes them all in turn. The sums are the same, so the planner may choose by the batch.
#pragma once

#define HRX_CLUSTERS

#include "attention/flash_scores.h"
#include "hopper/cache_policy.h"
#include "hopper/decode_join.h"
#include "hopper/decode_stage.h"

namespace hrx::attention::hopper {

// find_work for a launch of `whole_heads` without a mask or a list, in a tenth of the code.
HRX_DEVICE Work find_whole_head(const AttentionParams& p, u32 item) {
  const int batch = divide(item, p.by_kv_heads), q_len = p.q.extent[kToken];
  Work work = {};
  work.sequence = {batch, 0, q_len, 0, cached_keys(p, batch, p.k.extent[kToken])};
  work.kv_head = item - batch * p.k.extent[kHead];
  work.rows = q_len * p.head_ratio;
  work.last_token = q_len - 1;
  work.split = -1;
  work.slots = all_keys(p, work.sequence);
  return work;
}

template <class Config>
class Decode {
  using Element = typename Config::Element;
  static constexpr int kChannels = Config::head_dim, kStages = Config::stages, kSections = Config::sections;
  static constexpr int kRows = kTileSize, kKeys = kWaveSize, kWaves = 4, kStep = kWaves * kKeys;
  static constexpr u32 kBlocks = kChannels / kBlockChannels;
  static constexpr bool kClustered = Config::cluster > 1;
  static_assert(Config::rows == kRows && Config::threads == kWaves * kWaveSize);
  static_assert(Config::cluster == 1 || Config::cluster == kSections);

  struct Shape : SoftmaxShape {
    using Element = typename Config::Element;
    static constexpr int kChannels = Decode::kChannels, kWaves = Decode::kWaves, kCluster = Config::cluster;
    static constexpr int kKeyTiles = kKeys / kTileSize, kChannelTiles = kChannels / kTileSize;
    using Scores = FloatTile<kRowTiles, kKeyTiles>;
    static HRX_DEVICE int first_row() { return 0; }
  };
  using Values = FloatTile<1, Shape::kChannelTiles>;
  using Stage =
      Either<Config::quantized, Q8Stage<Element, kKeys, kChannels>, PlainStage<Element, kKeys, kChannels>>;

 public:
  using Params = AttentionParams;
  static constexpr int kThreads = Config::threads, kCluster = Config::cluster;

  struct Shared {
    union {
      Stage stages[kStages];
      Partial<kChannels> partial;
    } waves[kWaves];
  };

  // Two copies: a short decode's time is that of the instructions on its way, and of the jumps over the rest.
  // Two ifs keep the plain copy first in the code.
  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const u32 item = static_cast<u32>(group_index()) / kCluster;
    if (p.whole_heads & p.plain_out) attend_and_emit<true>(p, find_whole_head(p, item), shared);
    if (pinned(p.whole_heads & p.plain_out)) return;
    if (p.share.splitting.most_groups) allow_next_kernel();
    const Work work = find_work<kRows, false>(p, item);
    if (work.rows > 0) attend_and_emit<false>(p, work, shared);
  }

 private:
  template <bool Plain>
  static HRX_DEVICE void attend_and_emit(const Params& p, const Work& work, Shared& shared) {
    const u32 keys = greater(work.slots.range.end - work.slots.range.begin, 1);
    const u32 section_keys = ceil_div<u32>(keys, kSections * kStep) * kStep;
    // A workgroup whose section has no keys makes room for another; the barriers do not count it.
    const u32 members = kClustered ? count_bits(ballot(u64{section_keys} * lane_index() < keys)) : 1;
    const u32 rank = rank_in_cluster<kCluster>();
    if (rank >= members) return;

    Decode wave(p, work);
    wave.attend(shared.waves[wave_index()].stages, rank, section_keys);
    wave.deposit(shared.waves[wave_index()].partial);
    if constexpr (kClustered) {
      leave_for_cluster();
      wait_for_cluster();
    } else {
      barrier();
    }
    HRX_NO_UNROLL
    for (u32 block = rank + from_first_lane(wave_index()) * members; block < work.rows * kBlocks;
         block += kWaves * members) {
      using Join = BlockJoin<Shape>;
      Join(shared.waves[Join::source_wave()].partial, members, block / kBlocks,
           block % kBlocks * kBlockChannels)
          .template emit<Plain>(p, work);
    }
    if constexpr (kClustered) {
      leave_for_cluster<false>();
      wait_for_cluster();  // a workgroup's shared memory goes with it
    }
  }

  HRX_DEVICE Decode(const Params& p, const Work& work)
      : p_(p),
        work_(work),
        k_(rows_of(p.k)),
        v_(rows_of(p.v)),
        even_(!given(p.block_table) && Stage::takes(k_) && Stage::takes(v_)),
        policy_(policy_for_keys(p, work, sizeof(Stage) / kKeys)),
        softmax_(p.scale) {}

  HRX_DEVICE EvenRows rows_of(const Tensor<4>& cache) const {
    const u32 batch = work_.sequence.batch, token = work_.sequence.kv_start, head = work_.kv_head;
    return {pinned(locate(cache, batch, token, head)), cache.stride_bytes[kToken]};
  }

  HRX_DEVICE void load_queries() {
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      if (accumulator_row(0, slot) >= work_.rows) break;
      const int index = accumulator_row(lane_index(), slot);
      const char* row = work_.sequence.locate_row(p_.q, work_.row(p_, index));
      HRX_UNROLL
      for (int i = 0; i < 2 * Shape::kChannelTiles; ++i) {
        queries_[i / 2].word[i % 2 * 2 + slot] = at<u32>(row + Stage::query_channel(i / 2, i % 2) * 2);
      }
    }
    if (p_.sinks.data) prefetch(locate(p_.sinks, work_.row(p_, lane_index()).head));
  }

  HRX_DEVICE void attend(Stage (&stages)[kStages], u32 rank, u32 section_keys) {
    KeyRange range = work_.slots.range;
    const KeyRange inside = work_.seen_by_all(p_, work_.first_token, work_.last_token);
    if constexpr (kClustered) {
      range.begin += rank * section_keys;
      range.end = lesser<int>(range.end, range.begin + section_keys);
    }

    // K and V are each refilled as soon as they have been read. The first turns only fill them.
    constexpr int kAhead = kStages * kStep;
    const int own_first = range.begin + from_first_lane(wave_index()) * kKeys;
    int section_end = range.begin + section_keys;
    u32 stage_index = 0;
    HRX_NO_UNROLL
    for (int first = own_first - kAhead; first < range.end; first += kStep) {
      Stage& stage = stages[stage_index];
      stage_index = stage_index + 1 == kStages ? 0 : stage_index + 1;
      const bool filled = first >= own_first;
      const Refill refill = find_refill(first + kAhead, range.end);
      typename Shape::Scores scores = {};
      if (filled) multiply_keys(scores, stage);
      start_copy(stage.k, p_.k, k_, refill);
      if (first == own_first - kAhead) load_queries();  // behind the first keys, which have further to come
      if (filled) {
        if (!inside.covers(first, kKeys)) ScoreTile<Shape, false>{scores, first}.apply_window(p_, work_);
        const auto decay = softmax_.weigh(scores);
        const bool starts_section = first < section_end - static_cast<int>(section_keys) + kStep;
        if (!starts_section) softmax_.rescale(decay);
        add_values(scores, stage);
      }
      start_copy(stage.v, p_.v, v_, refill);
      if (!kClustered && filled && first + kStep >= lesser(section_end, range.end)) {
        section_end += section_keys;
        join_section();
      }
    }
  }

  HRX_DEVICE void join_section() {
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const Joining joining(joined_states_[slot], softmax_.state(slot));
      HRX_UNROLL
      for (int i = 0; i < Shape::kChannelTiles * Accumulator::kElements; ++i) {
        if (row_slot(i % 8) != slot) continue;
        joining.add(joined_values_[0][i / 8].value[i % 8], softmax_.values[0][i / 8].value[i % 8]);
      }
    }
    softmax_ = Softmax<Shape>(p_.scale);
  }

  HRX_DEVICE void deposit(Partial<kChannels>& partial) {
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const int row = accumulator_row(lane_index(), slot);
      const SoftmaxState state = kClustered ? softmax_.state(slot) : joined_states_[slot];
      if (lane_index() % 4 == 0) partial.states[row] = state;
      if (row >= work_.rows) continue;
      (kClustered ? softmax_.values : joined_values_)
          .each_in_row(slot, 0, [&](float& value, int column) HRX_INLINE_LAMBDA {
            partial.values[row][Stage::result_channel(column / kTileSize, column % kTileSize) +
                                Stage::result_channel(0, lane_index() % 4 * 2)] = value;
          });
    }
  }

  // The tile from `first` on. Unless it is even, a lane has one key's place: a token of -1 if that is not
  // live.
  struct Refill {
    int first;
    bool exists, even;
    KeyPlace own;
  };

  HRX_DEVICE Refill find_refill(int first, int end) const {
    Refill refill = {first, first < end, even_ && first + kKeys <= end, {0, -1}};
    if (!refill.even && first + lane_index() < end)
      refill.own = work_.sequence.place(p_, first + lane_index());
    __syncwarp();
    return refill;
  }

  template <class Tile>
  HRX_DEVICE void start_copy(Tile& tile, const Tensor<4>& cache, const EvenRows& rows,
                             const Refill& refill) const {
    if (refill.even) {
      Stage::start(tile, rows.from(refill.first), policy_);
    } else if (refill.exists) {
      const char* row = locate(cache, refill.own.page_or_batch, refill.own.token, work_.kv_head);
      Stage::start(tile, refill.own.token < 0 ? nullptr : row, policy_);
    }
    commit_copy_group();
  }

  static HRX_DEVICE void await_oldest_copy() {
    wait_for_copy_groups<2 * kStages - 1>();
    __syncwarp();
  }

  HRX_DEVICE void multiply_keys(typename Shape::Scores& scores, const Stage& stage) const {
    await_oldest_copy();
    HRX_UNROLL
    for (int tile = 0; tile < Shape::kKeyTiles; ++tile) {
      stage.for_each_key_operand(tile * kTileSize, [&](int step, const auto& keys) HRX_INLINE_LAMBDA {
        multiply_add(scores[0][tile], queries_[step], keys);
      });
    }
    __syncwarp();
  }

  HRX_DEVICE void add_values(const typename Shape::Scores& scores, const Stage& stage) {
    await_oldest_copy();
    HRX_UNROLL
    for (int tile = 0; tile < Shape::kKeyTiles; ++tile) {
      const auto weights = to_left_operand<Element>(scores[0][tile]);
      stage.for_each_value_operand(tile * kTileSize, [&](int column, const auto& values) HRX_INLINE_LAMBDA {
        multiply_add(softmax_.values[0][column], weights, values);
      });
    }
    __syncwarp();
  }

  const Params& p_;
  const Work& work_;
  const EvenRows k_, v_;  // if `even_`
  const bool even_;
  const CachePolicy policy_;
  Operand<Element> queries_[Shape::kChannelTiles] = {};
  Softmax<Shape> softmax_;  // of the section at hand
  SoftmaxState joined_states_[kRowSlots] = {SoftmaxState::none(), SoftmaxState::none()};
  Values joined_values_ = {};
};

}  // namespace hrx::attention::hopper
