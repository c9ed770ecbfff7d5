// Attention on Hopper's wgmma. A workgroup stays for many items, each of which is a workgroup's Work on the
// other targets. One squad loads (loader.h); the others run the loops below.
#pragma once

#include "attention/flash_scores.h"
#include "hopper/loader.h"
#include "hopper/output.h"

namespace hrx::attention::hopper {

template <class Config>
class Attention {
  using Shape = hopper::Shape<Config>;
  using Scores = typename Shape::Scores;
  using KeyTile = typename Shape::KeyTile;
  using QueryTile = typename Shape::QueryTile;
  using Element = typename Shape::Element;
  using Weights = Operand<Element>[Shape::kKeyTiles];
  static constexpr int kDepthTiles = Shape::kHeadDim / kTileSize;

 public:
  using Params = AttentionParams;
  using Shared = hopper::Shared<Shape>;
  static constexpr int kThreads = Shape::kThreads;

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    if (p.share.splitting.most_groups) allow_next_kernel();
    // Written so that the loader comes first in the code, where a cold start fetches it soonest.
    if (from_first_lane(thread_index() < kSquadThreads)) {
      shed_registers_to<Config::loader_registers>();
      Loader<Shape>(p, shared).run();
    } else {
      set_up(shared);
      Attention(p, shared).attend_to_items();
    }
  }

 protected:
  // By the squads that compute, while the loader looks for its first work.
  static HRX_DEVICE void set_up(Shared& shared) {
    if (thread_index() == kSquadThreads) {
      shared.query_queue.reset(Shape::kSquads * (Shape::kQueryInRegisters ? kSquadThreads : kSquadWaves));
      shared.key_queue.reset(Shape::kSquads * kSquadWaves);
      if constexpr (!Shape::kOverlapped) shared.relay.reset();
      order_for_async_units();
    }
    __syncwarp();
    take_registers_to<Config::registers>();
    barrier_across_roles();
  }

  struct Slot {
    u32 index, flags;
  };

  HRX_DEVICE Attention(const Params& p, Shared& shared)
      : p_(p),
        shared_(shared),
        squad_(from_first_lane(Shape::squad())),
        unscaled_(!Shape::kBiased || scores_stay_unscaled(p)) {}

  HRX_DEVICE void attend_to_items() {
    if (squad_ == Shape::kSquads - 1) end_turn();
    HRX_NO_UNROLL
    for (u32 work_slot = 0;; work_slot = (work_slot + 1) % Shared::kWorkSlots) {
      query_slot_ = shared_.query_queue.receive(query_cursor_);
      const Work& work = shared_.works[work_slot];
      if (from_first_lane(work.rows) == 0) break;
      take_queries();
      Softmax<Shape> softmax(unscaled_ ? p_.scale : 1);
      Slot last;
      if constexpr (Shape::kOverlapped) {
        last = attend_overlapped(work, softmax);
      } else {
        last = attend_in_order(work, softmax);
      }
      Output<Shape> output(p_, work, softmax);
      finish_values(softmax, last);
      output.write();
      __syncwarp();
    }
    if (squad_ == 0) await_turn();
    __syncwarp();  // without these, the compiler cannot tell that a wave stays together
  }

  // Waits for the queue come while products run. Returns with the last of those still running.
  HRX_DEVICE Slot attend_overlapped(const Work& work, Softmax<Shape>& softmax) {
    Slot next = receive();
    // An item without keys multiplies an empty slot, and its rows' sums of 0 discard the result. A way round
    // that product would make the compiler wait for each one in turn.
    Weights weights = {};
    if (!(next.flags & TileNote::kEnd)) {
      Scores scores;
      Slot keys = next;
      await_turn();
      start_scores(scores, keys);
      next = receive();
      finish_scores<0>(scores, work, keys);
      end_turn();  // this late, so that the squads start their first softmax apart
      softmax.weigh(scores);
      narrow_weights(scores, weights);
      HRX_NO_UNROLL
      while (!(next.flags & TileNote::kEnd)) {
        keys = next;
        await_turn();
        start_scores(scores, keys);
        const Slot values = receive();
        start_values(softmax, weights, values);
        end_turn();
        next = receive();
        finish_scores<1>(scores, work, keys);
        const auto decay = softmax.weigh(scores);
        hold(scores[0]);
        split_schedule(decay.due);  // or the compiler moves the wait ahead of the exponentials
        finish_values(softmax, values);
        softmax.rescale(decay);
        narrow_weights(scores, weights);
      }
    }
    start_values(softmax, weights, next);
    release_queries();
    return next;
  }

  HRX_DEVICE Slot attend_in_order(const Work& work, Softmax<Shape>& softmax) {
    Slot keys;
    HRX_NO_UNROLL
    while (keys = receive(), !(keys.flags & TileNote::kEnd)) {
      struct {
        Weights weights;
        float decay[kRowSlots];
      } weighed = {};
      if (squad_ == 0) {
        Scores scores;
        start_scores(scores, keys);
        finish_scores<0>(scores, work, keys);
        const auto decay = softmax.weigh(scores);
        weighed.decay[0] = decay.factors[0], weighed.decay[1] = decay.factors[1];
        narrow_weights(scores, weighed.weights);
      } else if constexpr (!Shape::kValuesInKeys) {
        release(keys);
      }
      shared_.relay.pass(weighed, squad_ == 0, relay_lap_);
      const float (&decay)[kRowSlots] = weighed.decay;
      softmax.rescale({wave_any(decay[0] != 1 || decay[1] != 1), {{decay[0], decay[1]}}});
      const Slot values = Shape::kValuesInKeys ? keys : receive();
      start_values(softmax, weighed.weights, values);
      finish_values(softmax, values);
    }
    release_queries();
    struct {
      float max, lane_sum;
    } rows[kRowSlots] = {{softmax.max[0], softmax.lane_sum[0]}, {softmax.max[1], softmax.lane_sum[1]}};
    shared_.relay.pass(rows, squad_ == 0, relay_lap_);
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot)
      softmax.max[slot] = rows[slot].max, softmax.lane_sum[slot] = rows[slot].lane_sum;
    return keys;
  }

  // Squads take turns to start their products, so that one's softmax runs beside another's products.
  static constexpr bool kTakesTurns = Shape::kOverlapped && Config::takes_turns;
  HRX_DEVICE void await_turn() const {
    if (kTakesTurns) meet_at(kFirstTurnBarrier + squad_, 2 * kSquadThreads);
  }
  HRX_DEVICE void end_turn() const {
    if (kTakesTurns)
      pass_by(kFirstTurnBarrier + (squad_ + 1 == Shape::kSquads ? 0 : squad_ + 1), 2 * kSquadThreads);
  }

  HRX_DEVICE Slot receive() {
    const u32 index = shared_.key_queue.receive(key_cursor_);
    const u32 flags = read_in_first_lane(shared_.notes[index].flags);
    if (!Shape::kPrefill || flags & TileNote::kCopiedByRows) order_for_async_units();
    return {index, flags};
  }
  HRX_DEVICE void release(const Slot& slot) { shared_.key_queue.release(slot.index); }

  HRX_DEVICE void take_queries() {
    if constexpr (Shape::kQueryInRegisters) {
      HRX_UNROLL
      for (int step = 0; step < kDepthTiles; ++step) {
        queries_[step] = shared_.queries[query_slot_].panels[step / 4].left_operand(Shape::first_row(),
                                                                                    step % 4 * kTileSize);
      }
      shared_.query_queue.release_by_lane(query_slot_);
    } else {
      order_for_async_units();
    }
  }
  HRX_DEVICE void release_queries() {
    if constexpr (!Shape::kQueryInRegisters) shared_.query_queue.release(query_slot_);
  }

  // scores = Q * K^T
  HRX_DEVICE void start_scores(Scores& scores, const Slot& slot) const {
    const u32 keys = shared_.keys[slot.index].descriptor();
    // Pinned, or each step's descriptor would hold a register through the whole loop.
    const u32 queries = pinned(shared_.queries[query_slot_].descriptor() +
                               QueryTile::offset(squad_ % Shape::kRowSquads * kSquadRows, 0));
    const auto multiply = [&]<bool Adds>(int step) HRX_INLINE_LAMBDA {
      const u32 right = keys + KeyTile::offset(0, step * kTileSize);
      if constexpr (Shape::kQueryInRegisters) {
        wgmma<Element, Shape::kKeys, Adds>(scores[0], queries_[step], right);
      } else {
        wgmma<Element, Shape::kKeys, Adds>(scores[0], queries + QueryTile::offset(0, step * kTileSize),
                                           right);
      }
    };
    begin_products();
    multiply.template operator()<false>(0);
    HRX_UNROLL
    for (int step = 1; step < kDepthTiles; ++step) multiply.template operator()<true>(step);
    commit_products();
  }

  template <int StillRunning>
  HRX_DEVICE void finish_scores(Scores& scores, const Work& work, const Slot& slot) {
    const bool listed = Shape::is_listed(work);
    const bool windowed = !listed && slot.flags & TileNote::kAtEdge;
    u32 visible[kRowSlots] = {};
    if (HRX_RARELY(windowed)) find_visible(work, slot, visible);  // while the product runs
    wait_for_products<StillRunning>();
    hold(scores[0]);
    const bool adjusts = !unscaled_ || slot.flags & (TileNote::kMasked | TileNote::kAtEdge);
    if (HRX_RARELY(adjusts)) {
      const TileNote& note = shared_.notes[slot.index];
      if constexpr (Shape::kBiased) {
        const int first_slot = read_in_first_lane(note.first_slot);
        if (!unscaled_)
          ScoreTile<Shape, Shape::kTakesLists>{scores, first_slot}.scale_and_bias(p_, work, nullptr);
        if (HRX_RARELY(slot.flags & TileNote::kMasked)) apply_mask(scores, work, first_slot);
      }
      if (listed) {
        const u64 live = read_in_first_lane(*reinterpret_cast<const volatile u64*>(note.live));
        if (~live) ScoreTile<Shape, true>{scores}.hide_dead_slots(live);
      } else if (!Shape::kBiased || windowed) {
        keep_visible(scores, visible);
      }
      __syncwarp();
    }
    if constexpr (!Shape::kValuesInKeys) release(slot);
  }

  // A bit for each of a lane's scores in each of its rows: whether the window shows it.
  HRX_DEVICE void find_visible(const Work& work, const Slot& tile, u32 (&visible)[kRowSlots]) const {
    const int first_key = read_in_first_lane(shared_.notes[tile.index].first_slot);
    const int first_new_key = first_key + (tile.flags >> TileNote::kRepeatsShift);
    const auto lane_columns_before = [&](int key) HRX_INLINE_LAMBDA {
      const int ahead = greater(key - first_key - accumulator_column(lane_index(), 0), 0);
      return low_bits(ahead / 8 * 2 + lesser(ahead % 8, 2));
    };
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const int token = work.row(p_, Shape::row_of(lane_index(), slot)).token;
      const KeyRange seen = work.seen_by_all(p_, token, token);
      visible[slot] =
          pinned(lane_columns_before(seen.end) & ~lane_columns_before(greater(seen.begin, first_new_key)));
    }
    __syncwarp();
  }

  static HRX_DEVICE void keep_visible(Scores& scores, const u32 (&visible)[kRowSlots]) {
    HRX_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      int count = 0;
      scores.each_in_row(slot, 0, [&](float& score, int) HRX_INLINE_LAMBDA {
        score = visible[slot] & 1u << count++ ? score : kHidden;
      });
    }
  }

  // In a rolled loop over parts, which pass through the first registers: whole, it would crowd the main loop.
  struct Part : Shape {
    static constexpr int kKeyTiles = 2 - Shape::kKeyTiles % 2;
    using Scores = FloatTile<1, kKeyTiles>;
  };
  HRX_DEVICE void apply_mask(Scores& scores, const Work& work, int first_slot) const {
    HRX_NO_UNROLL
    for (int first = 0; first < Shape::kKeys; first += Part::kKeyTiles * kTileSize) {
      typename Part::Scores part;
      HRX_UNROLL
      for (int i = 0; i < Part::kKeyTiles; ++i) part[0][i] = scores[0][i];
      ScoreTile<Part, Shape::kTakesLists>{part, first_slot + first}.apply_mask(p_, work);
      HRX_UNROLL
      for (int i = Part::kKeyTiles; i < Shape::kKeyTiles + Part::kKeyTiles; ++i) {
        scores[0][i - Part::kKeyTiles] = i < Shape::kKeyTiles ? scores[0][i] : part[0][i - Shape::kKeyTiles];
      }
    }
    __syncwarp();
  }

  static HRX_DEVICE void narrow_weights(const Scores& scores, Weights& weights) {
    HRX_UNROLL
    for (int i = 0; i < Shape::kKeyTiles; ++i) weights[i] = to_left_operand<Element>(scores[0][i]);
  }

  // values += weights * V
  HRX_DEVICE void start_values(Softmax<Shape>& softmax, const Weights& weights, const Slot& slot) const {
    constexpr int kColumns = lesser(Shape::kSquadChannels, 128);
    const u32 values =
        shared_.keys[slot.index].descriptor() +
        KeyTile::offset(0, squad_ / Shape::kRowSquads % Shape::kChannelSquads * Shape::kSquadChannels);
    hold(softmax.values[0]);
    begin_products();
    HRX_UNROLL
    for (int step = 0; step < Shape::kKeyTiles; ++step) {
      HRX_UNROLL
      for (int column = 0; column < Shape::kSquadChannels; column += kColumns) {
        wgmma<Element, kColumns, true, true>(softmax.values[0] + column / kTileSize, weights[step],
                                             values + KeyTile::offset(step * kTileSize, column));
      }
    }
    commit_products();
  }

  HRX_DEVICE void finish_values(Softmax<Shape>& softmax, const Slot& slot) {
    wait_for_products<0>();
    hold(softmax.values[0]);
    release(slot);
  }

  const Params& p_;
  Shared& shared_;
  const u32 squad_;
  const bool unscaled_;
  typename Queue<Shape::kQuerySlots>::Cursor query_cursor_;
  typename Queue<Shape::kKeySlots>::Cursor key_cursor_;
  u32 query_slot_, relay_lap_ = 0;
  Operand<Element> queries_[Shape::kQueryInRegisters ? kDepthTiles : 1];
};

}  // namespace hrx::attention::hopper
