// One token's decay of each row of the state.
#pragma once

#include "common/elements.h"

namespace hrx::delta {

// exp(g) for a run of key channels. `row` is the token's and head's, in a `g` that has one channel or all.
HRX_DEVICE Run load_decays(const Tensor<4>& g, const char* row, int channel) {
  Run run;
  if (g.extent[kChannel] == 1) {
    const float of_head = load_float(row, g.dtype);
    HRX_UNROLL
    for (float& x : run.value) x = of_head;
  } else {
    run = load_run(g, row, channel);
  }
  HRX_UNROLL
  for (float& x : run.value) x = exp_fast(x);
  return run;
}

}  // namespace hrx::delta
