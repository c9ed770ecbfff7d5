// The loading squad: finds a workgroup's items and their live keys, and fills the queues ahead of the others.
//
// As in attention/key_walk.h, a tile that no row sees is skipped, and a key that no row sees is never read.
#pragma once

#include "arch/roles.h"
#include "attention/scores.h"
#include "hopper/cache_policy.h"
#include "hopper/keys_ahead.h"
#include "hopper/mask_glance.h"

namespace hrx::attention::hopper {

template <class Shape>
class Loader {
  using KeyTile = typename Shape::KeyTile;
  static constexpr int kWaveKeys = Shape::kKeys / kSquadWaves;
  static constexpr bool kUsesMaps = Shape::kPrefill && TensorMap::kAvailable;

 public:
  HRX_DEVICE Loader(const AttentionParams& p, Shared<Shape>& shared) : p_(p), shared_(shared) {
    if constexpr (kUsesMaps) {
      mapped_ = !given(p.block_table) && p.k.extent[kToken] >= Shape::kKeys && TensorMap::can_describe(p.k) &&
                TensorMap::can_describe(p.v);
    }
  }

  HRX_DEVICE void run() {
    if constexpr (kUsesMaps) publish_maps();
    HRX_NO_UNROLL
    for (u32 work_slot = 0;; work_slot = (work_slot + 1) % Shared<Shape>::kWorkSlots) {
      Work& work = shared_.works[work_slot];
      if (leads_) works_found_ = (works_found_ ? works_found_ : find_works(work_slot)) - 1;
      __syncwarp();
      if (!started_) barrier_across_roles();  // the queues are set up
      meet_at(kLoadersBarrier, kSquadThreads);
      const u32 slot = shared_.query_queue.claim(query_cursor_);
      const bool ends = from_first_lane(work.rows) == 0;
      if constexpr (kUsesMaps) {
        // Before any copy, which this would wait for.
        if (!started_ && leads_ && mapped_) maps()[0].acquire(), maps()[1].acquire();
      }
      started_ = true;
      if (!ends) {
        if (Shape::is_listed(work)) KeysAhead<Shape>::prefetch_list(p_, work);
        start_queries(p_, work, shared_.queries[slot]);
      }
      shared_.query_queue.hand_over(slot);
      if (ends) break;
      send_keys(work);
      __syncwarp();
    }
    wait_for_async_copies();
  }

  // By any one squad.
  template <class... Policy>
  static HRX_DEVICE void start_queries(const AttentionParams& p, const Work& work,
                                       typename Shape::QueryTile& tile, Policy... policy) {
    HRX_NO_UNROLL
    for (int first = wave_index() % kSquadWaves * kTileSize; first < Shape::kRows; first += kSquadRows) {
      const int row = first + lane_index() % kTileSize;
      const char* address = row < work.rows ? work.sequence.locate_row(p.q, work.row(p, row)) : nullptr;
      tile.template start_rows<kTileSize, Shape::kHeadDim>(first, address, p.q.extent[kChannel] / kChunkSize,
                                                           policy...);
    }
  }

  // In the order of use: prefill multiplies by a tile's V after the next tile's K.
  HRX_DEVICE void send_keys(const Work& work) {
    const KeyRange inside = work.seen_by_all(p_, work.first_token, work.last_token);
    Tile pending = {TileNote::kEnd, 0, {}};
    HRX_NO_UNROLL
    for (int next_slot = work.slots.range.begin; next_slot < work.slots.range.end;
         next_slot += Shape::kKeys) {
      // A last tile that starts early is whole, and so can go through the copy engine.
      const bool may_repeat = Shape::kPrefill && !Shape::kBiased && next_slot != work.slots.range.begin;
      const int first_slot = may_repeat ? lesser(next_slot, work.slots.range.end - Shape::kKeys) : next_slot;
      Tile tile = find_tile(work, first_slot);
      if (tile.flags & TileNote::kEnd) continue;
      tile.flags |= (next_slot - first_slot) << TileNote::kRepeatsShift;
      if (!inside.covers(next_slot, Shape::kKeys) || Shape::is_listed(work)) tile.flags |= TileNote::kAtEdge;
      send<false>(work, tile, tile.flags);
      if constexpr (Shape::kOverlapped) {
        if (!(pending.flags & TileNote::kEnd)) send<true>(work, pending, pending.flags);
        pending = tile;
      } else if constexpr (!Shape::kValuesInKeys) {
        send<true>(work, tile, tile.flags);
      }
    }
    if (!(pending.flags & TileNote::kEnd)) return send<true>(work, pending, pending.flags | TileNote::kEnd);
    const u32 slot = claim_together();
    if (thread_index() == 0) shared_.notes[slot].flags = TileNote::kEnd;
    shared_.key_queue.hand_over(slot);
  }

 private:
  // Items come longest first, so dealing them back and forth evens out the workgroups' loads. Each lane finds
  // one; many may be empty, since the host counted them without the lengths. Returns how many it wrote.
  HRX_DEVICE u32 find_works(u32 first_slot) {
    constexpr u32 kBatch = Shared<Shape>::kWorkBatch;
    const u32 items = p_.work_items;
    HRX_NO_UNROLL
    while (next_round_ * group_count() < items) {
      const u32 round = next_round_ + lane_index();
      const u32 item =
          round * group_count() + (round % 2 ? group_count() - 1 - group_index() : group_index());
      next_round_ += kBatch;
      const Work work =
          lane_index() < kBatch && item < items
              ? find_work<Shape::kRows, Shape::kTakesLists, !Shape::kPrefill, Shape::kPrefill>(p_, item)
              : Work{};
      const u32 found = ballot(work.rows > 0);
      if (work.rows > 0)
        shared_.works[(first_slot + count_bits(found & low_bits(lane_index()))) % Shared<Shape>::kWorkSlots] =
            work;
      if (found) return count_bits(found);
    }
    if (lane_index() == 0) shared_.works[first_slot].rows = 0;
    return 1;
  }

  // The squad's view of a tile: each of the first kWaveKeys lanes of a wave stands for one key.
  struct Tile {
    u32 flags;
    int first_slot;
    KeyPlace own;  // a token of -1 for a key that is not live
  };

  HRX_DEVICE TensorMap* maps() const {
    const u64 aligned = ceil_div<u64>(reinterpret_cast<u64>(p_.tensor_maps.data), sizeof(TensorMap));
    return reinterpret_cast<TensorMap*>(aligned * sizeof(TensorMap)) + 2 * group_index();
  }

  // By the second and third waves, while the first looks for work.
  HRX_DEVICE void publish_maps() {
    const u32 index = from_first_lane(wave_index()) - 1;
    if (!mapped_ || index >= 2) return;
    const int channels = (index ? p_.out : p_.q).extent[kChannel];
    shared_.draft_maps[index].publish(index ? p_.v : p_.k, channels, Shape::kKeys, maps() + index);
  }

  // Its flags are kEnd if no row sees any of its keys.
  HRX_DEVICE Tile find_tile(const Work& work, int first_slot) {
    const bool listed = Shape::is_listed(work);
    const bool masked = Shape::kBiased && p_.mask.data;
    Glance glance = masked || listed ? Glance::look_closer : Glance::all_visible;
    if (Shape::kPrefill && masked) {
      glance = p_.mask_summary.data ? summary_.at(p_, work, first_slot)
                                    : glance_at_mask<Shape::kKeys>(p_, work, first_slot);
    }
    if (glance == Glance::all_hidden) return {TileNote::kEnd, 0, {}};
    const bool whole = work.slots.range.covers(first_slot, Shape::kKeys);
    if (mapped_ && glance == Glance::all_visible && whole) return {0, first_slot, {}};

    Key key;
    if constexpr (Shape::kTakesLists) {
      key = keys_ahead_.take(p_, work, first_slot);
    } else {
      key.index =
          lane_index() < kWaveKeys ? work.key(p_, first_slot + wave_index() * kWaveKeys + lane_index()) : -1;
    }
    u32 flags = TileNote::kCopiedByRows;
    bool seen = key.index >= 0;
    if (HRX_RARELY(glance == Glance::look_closer)) {
      const Sighting sighting = sight_key<Shape::kBiased>(p_, work.sequence, work.kv_head, work.first_token,
                                                          work.last_token, key.index);
      seen = sighting.seen;
      if (!any_at(kLoadersBarrier, kSquadThreads, seen)) return {TileNote::kEnd, 0, {}};
      if (masked && any_at(kLoadersBarrier, kSquadThreads, sighting.altered)) flags |= TileNote::kMasked;
    }
    if (!seen) return {flags, first_slot, {0, -1}};
    return {flags, first_slot, Shape::kTakesLists ? key.place : work.sequence.place(p_, key.index)};
  }

  template <bool Values>
  HRX_DEVICE void send(const Work& work, const Tile& tile, u32 flags) {
    constexpr int kWidth = Values ? Shape::kValueDim : Shape::kHeadDim;
    if constexpr (kUsesMaps) {
      if (!(flags & TileNote::kCopiedByRows)) return send_box(work, tile, flags, kWidth, maps()[Values]);
    }
    const char* row = locate(Values ? p_.v : p_.k, tile.own.page_or_batch, tile.own.token, work.kv_head);
    const u32 slot = claim_together();
    const auto start = [&](auto... policy) HRX_INLINE_LAMBDA {
      shared_.keys[slot].template start_rows<kWaveKeys, kWidth>(
          wave_index() * kWaveKeys, tile.own.token < 0 ? nullptr : row,
          (Values ? p_.out : p_.q).extent[kChannel] / kChunkSize, policy...);
    };
    if constexpr (Shape::kPrefill) {
      start();
    } else {
      start(policy_for_keys(p_, work, Shape::kHeadDim * sizeof(u16)));
    }
    TileNote& note = shared_.notes[slot];
    if (thread_index() == 0) note.flags = flags, note.first_slot = tile.first_slot;
    if constexpr (Shape::kTakesLists && !Values) {
      const u32 live = ballot(tile.own.token >= 0);
      if (lane_index() == 0) note.live[wave_index()] = live;
    }
    shared_.key_queue.hand_over(slot);
  }

  // The other waves may have run ahead while the first sent boxes alone.
  HRX_DEVICE u32 claim_together() {
    if (mapped_) meet_at(kLoadersBarrier, kSquadThreads);
    return shared_.key_queue.claim(key_cursor_);
  }

  HRX_DEVICE void send_box(const Work& work, const Tile& tile, u32 flags, int width, const TensorMap& map) {
    if (!leads_) return static_cast<void>(key_cursor_.advance());
    const u32 slot = shared_.key_queue.claim(key_cursor_);
    if (elected()) {
      Gate& filled = shared_.key_queue.filled(slot);
      filled.expect_bytes(width / kPanelColumns * KeyTile::kPanelBytes);
      const int batch = p_.cu_seqlens_k.data ? 0 : work.sequence.batch;  // a map does not broadcast
      HRX_UNROLL
      for (int panel = 0; panel < width / kPanelColumns; ++panel) {
        map.copy_box(shared_address(&shared_.keys[slot].panels[panel]), batch,
                     work.sequence.kv_start + tile.first_slot, work.kv_head, panel * kPanelColumns, filled);
      }
      shared_.notes[slot].flags = flags, shared_.notes[slot].first_slot = tile.first_slot;
      shared_.key_queue.hand_over_for_all(slot);
    }
    __syncwarp();
  }

  const AttentionParams& p_;
  Shared<Shape>& shared_;
  typename Queue<Shape::kQuerySlots>::Cursor query_cursor_;
  typename Queue<Shape::kKeySlots>::Cursor key_cursor_;
  const bool leads_ = from_first_lane(wave_index()) == 0;
  u32 next_round_ = 0, works_found_ = 0;
  KeysAhead<Shape> keys_ahead_;
  SummaryGlances<Shape::kKeys> summary_;
  bool mapped_ = false, started_ = false;
};

}  // namespace hrx::attention::hopper
