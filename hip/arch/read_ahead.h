// Keeps LDS loads in flight across the products that use the loads before them.
#pragma once

#include "arch/arch.h"

namespace hrx {

// Hands out the operands `load(outer, inner)` of two nested, unrolled loops, which must take them in order.
// Each load starts `Ahead` turns before it is taken.
template <int Outer, int Inner, int Ahead, class Load>
class ReadAhead {
 public:
  HRX_DEVICE explicit ReadAhead(const Load& load) : load_(load) {
    if constexpr (Ahead > 0) {
      HRX_UNROLL
      for (int turn = 0; turn < Ahead; ++turn) start(turn);
      schedule_boundary();
    }
  }

  HRX_DEVICE auto take(int outer, int inner) {
    if constexpr (Ahead == 0) {
      return load_(outer, inner);
    } else {
      const int turn = outer * Inner + inner;
      start(turn + Ahead);
      schedule_boundary();
      return ring_[turn % (Ahead + 1)];
    }
  }

 private:
  HRX_DEVICE void start(int turn) {
    if (turn < Outer * Inner) ring_[turn % (Ahead + 1)] = load_(turn / Inner, turn % Inner);
  }

  Load load_;
  decltype(load_(0, 0)) ring_[Ahead + 1];
};

template <int Outer, int Inner, int Ahead, class Load>
HRX_DEVICE auto read_ahead(const Load& load) {
  return ReadAhead<Outer, Inner, Ahead, Load>(load);
}

}  // namespace hrx
