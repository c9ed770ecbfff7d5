// Hopper: tiles that wgmma reads, and the queue that hands them from a loading squad to computing ones.
// A wave's 16 rows of a product lie in its lanes as nvidia.h has them.
#pragma once

#include "arch/hopper_wgmma.h"

namespace hrx {

constexpr int kSquadRows = kSquadWaves * kTileSize;
constexpr int kPanelColumns = 64;

// Row-major panels of 64 columns side by side, each with the 128-byte swizzle of wgmma and the copy engine.
// `Panel` says which way operands are read from it for mma.sync.
template <class Element, int Rows, int Columns, template <class, int, int> class Panel = RowTile>
struct alignas(1024) PanelTile {
  static constexpr int kPanels = Columns / kPanelColumns;
  static constexpr u32 kRowBytes = 128, kPanelBytes = Rows * kRowBytes;
  Panel<Element, Rows, kPanelColumns> panels[kPanels];

  HRX_DEVICE Chunk& chunk(int row, int index) {
    constexpr int kPanelChunks = kPanelColumns / kChunkSize;
    return panels[index / kPanelChunks].chunk(row, index % kPanelChunks);
  }
  HRX_DEVICE Operand<Element> right_operand(int first_row, int first_column) const {
    return panels[first_column / kPanelColumns].right_operand(first_row, first_column % kPanelColumns);
  }

  // The low word of wgmma's description: panel stride and address, in 16 bytes. Add offset() for a part.
  HRX_DEVICE u32 descriptor() const {
    // In a cluster, an address carries the workgroup's rank above its 24 bits.
    const u32 address = kInClusters ? shared_address(this) % (1 << 24) : shared_address(this);
    return (kPanelBytes / 16 << 16) + address / 16;
  }
  static HRX_DEVICE constexpr u32 offset(u32 row, u32 column) {
    return (column / kPanelColumns * kPanelBytes + row * kRowBytes + column % kPanelColumns * 2) / 16;
  }

  // A wave starts copying `Count` rows of `Width` columns. Lane i has the address of row `first_row + i`, or
  // null for a row of +0. Chunks from `live_chunks` on are +0 too.
  template <int Count, int Width, class... Policy>
  HRX_DEVICE void start_rows(int first_row, const char* own_row, int live_chunks, Policy... policy) {
    const int chunk = lane_index() % 8;
    HRX_UNROLL_BY(4)
    for (int row = lane_index() / 8, pass = 0; pass < Count / 4; ++pass, row += 4) {
      const char* source = from_lane(own_row, row);
      const u32 destination = shared_address(&panels[0].chunk(first_row + row, chunk));
      HRX_UNROLL
      for (int panel = 0; panel < Width / kPanelColumns; ++panel) {
        copy_async(destination + panel * kPanelBytes, source + (panel * 8 + chunk) * kChunkBytes,
                   source && panel * 8 + chunk < live_chunks, policy...);
      }
    }
  }

  // The same for a whole tile of evenly spaced rows.
  HRX_DEVICE void start_even_rows(const char* first, i64 row_stride_bytes, CachePolicy policy) {
    const u32 row = lane_index() / 8, chunk = lane_index() % 8;
    const char* source = first + row * row_stride_bytes + chunk * kChunkBytes;
    HRX_UNROLL
    for (int ahead = 0; ahead < Rows; ahead += 4, source += 4 * row_stride_bytes) {
      const u32 destination =
          shared_address(&panels[0].chunk(row + ahead % 8, chunk)) + ahead / 8 * 8 * kRowBytes;
      HRX_UNROLL
      for (int panel = 0; panel < kPanels; ++panel)
        copy_async(destination + panel * kPanelBytes, source + panel * kRowBytes, true, policy);
    }
  }
};

// Hands over `Slots` buffers in order. Every wave on either side keeps a Cursor and makes every call.
template <int Slots>
class Queue {
 public:
  struct Cursor {
    u32 slot = 0, lap = 0;

    HRX_DEVICE Cursor advance() {
      const Cursor before = *this;
      if (++slot == Slots) slot = 0, lap ^= 1;
      return before;
    }
  };

  // By one thread, before a barrier.
  HRX_DEVICE void reset(int releases) {
    HRX_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      filled_[slot].reset(kFillers);
      freed_[slot].reset(releases);
    }
  }

  HRX_DEVICE u32 claim(Cursor& cursor) {
    freed_[cursor.slot].wait(cursor.lap ^ 1);
    return cursor.advance().slot;
  }
  HRX_DEVICE Gate& filled(u32 slot) { return filled_[slot]; }
  HRX_DEVICE void hand_over(u32 slot) {
    filled_[slot].arrive_after_copies();
    arrive_as_wave(filled_[slot]);
  }

  // For a slot that one thread fills alone. The other waves only advance their cursors, and must then meet
  // this one before their next claim: a lap's parity is ambiguous from further ahead.
  HRX_DEVICE void hand_over_for_all(u32 slot) { filled_[slot].arrive(kFillers); }

  HRX_DEVICE u32 receive(Cursor& cursor) {
    filled_[cursor.slot].wait(cursor.lap);
    return cursor.advance().slot;
  }
  HRX_DEVICE void release(u32 slot) { arrive_as_wave(freed_[slot]); }
  // For a slot that every lane has read: racecheck does not take one lane's word for the others.
  HRX_DEVICE void release_by_lane(u32 slot) { freed_[slot].arrive(); }

 private:
  static constexpr int kFillers =
      kSquadThreads + kSquadWaves;  // each thread's copies, and each wave's stores

  static HRX_DEVICE void arrive_as_wave(Gate& gate) {
    __syncwarp();
    if (lane_index() == 0) gate.arrive();
  }

  Gate filled_[Slots], freed_[Slots];
};

// For what travels with a slot: the lane that will release it reads it, so the two are ordered in one thread.
template <class T>
HRX_DEVICE auto read_in_first_lane(const T& value) {
  return __shfl_sync(kAllLanes, lane_index() == 0 ? value : 0, 0);
}

}  // namespace hrx
