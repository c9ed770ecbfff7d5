// The derivatives of the activations in delta/row_norm.h.
#pragma once

#include "delta/row_norm.h"

namespace hrx::gradients {

HRX_DEVICE float activation_slope(float x, int activation) {
  if (activation == delta::kIdentity) return 1;
  const float open = sigmoid(x), closed = sigmoid(-x);
  return open * (activation == delta::kSilu ? fused(x, closed, 1) : closed);
}

}  // namespace hrx::gradients
