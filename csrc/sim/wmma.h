// v_wmma_f32_16x16x16 with gfx11's rounding.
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

const char* wmma_float16(void* const (&lanes)[kLanes]);
const char* wmma_bfloat16(void* const (&lanes)[kLanes]);

}  // namespace hrx::sim
