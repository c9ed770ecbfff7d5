// A number that all lanes share, and by which a loop chooses between its ways.
#pragma once

#include "arch/arch.h"

namespace hrx {

// The compiler cannot relate one reading to another. Otherwise each test would hold a scalar register through
// the loop, and ways would be nested: each would load into other registers, and wait to copy them.
struct Selector {
  int value;

  // Every lane calls this together, before the loop.
  static HRX_DEVICE Selector for_loop(int value) { return {pinned_uniform(invariant(value))}; }
  HRX_DEVICE operator int() const { return pinned_uniform(value); }
};

}  // namespace hrx
