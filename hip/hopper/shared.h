// How a workgroup of Hopper's attention kernel is cut up, and what its squads pass to each other.
#pragma once

#include "arch/hopper.h"
#include "arch/hopper_tensor_map.h"
#include "attention/work.h"
#include "hopper/barriers.h"
#include "hopper/relay.h"
#include "hopper/softmax.h"

namespace hrx::attention::hopper {

// The first squad loads. The others compute, and divide the work by query rows or by V's channels.
template <class Config>
struct Shape : SoftmaxShape {
  using Element = typename Config::Element;
  static constexpr int kHeadDim = Config::head_dim;
  static constexpr int kValueDim = Config::value_dim;
  static constexpr int kRows = Config::rows;
  static constexpr int kKeys = Config::keys;
  static constexpr int kThreads = Config::threads;
  static constexpr int kKeySlots = Config::key_slots;  // buffers, each for a tile of K or of V
  static constexpr int kQuerySlots = Config::query_slots;
  static constexpr bool kQueryInRegisters = Config::query_in_registers;
  static constexpr bool kValuesInKeys = Config::values_in_keys;
  static constexpr bool kTakesLists = Config::takes_lists;
  static constexpr int kCluster = Config::cluster;  // see list_cluster.h
  static constexpr bool kPrefill = !kTakesLists;
  // Whether it takes masks, softcap and ALiBi. Their code is most of a kernel, and slow to jump over.
  static constexpr bool kBiased = Config::biased;
  // Whether a tile's softmax runs beside the products of the one before, which takes more registers.
  static constexpr bool kOverlapped = Config::overlapped;

  static constexpr int kSquads = kThreads / kSquadThreads - 1;  // that compute
  static constexpr int kRowSquads = kRows / kSquadRows;
  static constexpr int kChannelSquads = kSquads / kRowSquads;
  static constexpr int kSquadChannels = kValueDim / kChannelSquads;

  static constexpr int kKeyTiles = kKeys / kTileSize;
  static constexpr int kChannelTiles = kSquadChannels / kTileSize;
  static_assert(kValueDim <= kHeadDim && kKeys <= kSquadThreads && (kKeys == 64 || !kTakesLists));

  using Scores = FloatTile<kRowTiles, kKeyTiles>;
  using QueryTile = PanelTile<Element, kRows, kHeadDim>;
  using KeyTile = PanelTile<Element, kKeys, kHeadDim>;

  static HRX_DEVICE bool is_listed(const Work& work) {
    return kCluster > 1 || (kTakesLists && work.slots.list);
  }
  static HRX_DEVICE u32 squad() { return static_cast<u32>(thread_index()) / kSquadThreads - 1; }
  static HRX_DEVICE int first_row() {
    return (static_cast<u32>(wave_index()) - kSquadWaves) * kTileSize % kRows;
  }
  static HRX_DEVICE int first_channel() { return squad() / kRowSquads % kChannelSquads * kSquadChannels; }
  static HRX_DEVICE int row_of(int lane, int slot) { return first_row() + accumulator_row(lane, slot); }
};

// Travels with a key slot.
struct alignas(8) TileNote {
  enum Flag : u32 {
    kEnd = 1,           // the item has no more keys; in prefill the slot holds its last V, if it had any
    kCopiedByRows = 2,  // not by the copy engine
    kMasked = 4,        // the mask hides or biases some score
    kAtEdge = 8,        // the window or the range's end hides some score, or the slots are a list's
  };
  static constexpr int kRepeatsShift = 8;  // above the flags: how many of the first keys the tile before had
  u32 flags;
  int first_slot;
  u16 live[kSquadWaves];  // with a list, a bit for each slot
};

template <class Shape>
struct Shared {
  // Works are found a batch at a time, and each is still read after its queries' slot is released.
  static constexpr int kWorkSlots = 16, kWorkBatch = kWorkSlots - Shape::kQuerySlots - 1;

  typename Shape::QueryTile queries[Shape::kQuerySlots];
  typename Shape::KeyTile keys[Shape::kKeySlots];
  TensorMap draft_maps[2];  // K and V
  Either<Shape::kOverlapped, NoShared, Relay<Shape::kKeyTiles * 4 + kRowSlots>>
      relay;  // weights and their decay
  Queue<Shape::kQuerySlots> query_queue;
  Queue<Shape::kKeySlots> key_queue;
  TileNote notes[Shape::kKeySlots];
  Work works[kWorkSlots];  // one with no rows ends the kernel
};

}  // namespace hrx::attention::hopper
