// v_wmma_f32_16x16x16 with gfx11's and gfx12's layouts and rounding.
#pragma once

#include <cstdint>

#include "sim/wave.h"

namespace hrx::sim {

// The registers that one lane brings.
struct WmmaLane {
  const std::uint32_t* a;
  const std::uint32_t* b;
  float* c;
};

// A lane brings 8 words of each operand on gfx11, and 4 on gfx12.
template <bool BFloat, int Words>
const char* wmma(void* const (&lanes)[kLanes]);

}  // namespace hrx::sim
