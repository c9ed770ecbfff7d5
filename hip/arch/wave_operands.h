// Right operands that a wave makes in its own registers, each lane a share of 8 values.
#pragma once

#include "arch/arch.h"

namespace hrx {

// A share has kRowSlots rows, those of accumulator_row, one after the other. In each it has so many terms of
// the sum.
constexpr int kShareTerms = kChunkSize / kRowSlots;

// Which of the lanes that have parts of one row this is.
HRX_DEVICE u32 place_in_row(int lane) { return static_cast<u32>(run_column(lane)) / kChunkSize; }
HRX_DEVICE u32 share_term(u32 place, u32 index) {
  return kRowSlots == 1 ? place * 8 + index : place * 2 + index % 2 + index / 2 * 8;
}

// An order of the 16 rows in which those of a share are neighbours.
HRX_DEVICE u32 row_by_shares(u32 row) {
  constexpr int kSlotRows = kTileSize / kRowSlots;
  return row % kSlotRows * kRowSlots + row / kSlotRows;
}

// `Count` operands for each of the `Waves`.
#if defined(__CUDACC__)
template <class Element, int Count, int Waves>
class WaveOperands {
 public:
  struct Shared {};

  HRX_DEVICE void set_share(Shared&, int index, const Chunk& share) { copy_chunk(shares_[index], share); }
  HRX_DEVICE Chunk share(const Shared&, int index) const { return shares_[index]; }
  HRX_DEVICE Operand<Element> operand(const Shared&, int index) const {
    const u32(&word)[4] = shares_[index].word;
    return {{word[0], word[1], word[2], word[3]}};
  }

 private:
  Chunk shares_[Count];
};
#else
// They wait in LDS, as the registers hold the next bytes. On gfx11 a lane also needs the other half-wave's
// share, after a wave_barrier(): LDS exchanges those in 3 instructions, and registers would take 12.
template <class Element, int Count, int Waves>
class WaveOperands {
 public:
  struct Shared {
    Chunk shares[Count][Waves * kWaveSize];
  };

  HRX_DEVICE void set_share(Shared& shared, int index, const Chunk& share) {
    store_whole(shared.shares[index][thread_index()], share);
  }
  HRX_DEVICE Chunk share(const Shared& shared, int index) const {
    return shared.shares[index][thread_index()];
  }
  HRX_DEVICE Operand<Element> operand(const Shared& shared, int index) const {
    return load_operand<Element>(&shared.shares[index][thread_index() & ~16], 16);
  }
};
#endif

}  // namespace hrx
