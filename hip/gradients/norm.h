// The backward of delta/norm.h. With n = x / length and its gradient dn: dx = (dn - n (n . dn)) / length.
#pragma once

#include "gradients/activations.h"
#include "gradients/params.h"

namespace hrx::gradients {

// Half a wave takes one row. `grad_x` may be `x` or `grad_out` itself.
template <class Config>
struct NormBackward {
  using Params = NormBackwardParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads, kLast = delta::kNormRank - 1;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const delta::NormParams& forward = p.forward;
    const delta::NormFormula& norm = forward.norm;
    const u32 row_index = global_thread_index<kThreads>() / delta::kRowLanes;
    u32 index[kLast], rest = row_index;
    HRX_UNROLL
    for (int axis = kLast - 1; axis >= 0; --axis) {
      index[axis] = rest % forward.x.extent[axis];
      rest /= forward.x.extent[axis];
    }
    const auto row = [&](const Tensor<delta::kNormRank>& tensor)
                         HRX_INLINE_LAMBDA { return locate(tensor, index[0], index[1], index[2], index[3]); };
    // Lanes past the last row still take part in their wave's sums.
    const int channels = rest == 0 ? forward.x.extent[kLast] : 0;
    const int pieces = ceil_div(forward.x.extent[kLast], delta::kPieceChannels);
    const auto input = [&](int piece) HRX_INLINE_LAMBDA {
      const int channel = delta::piece_channel(piece);
      return channel < channels ? load_run(forward.x, row(forward.x), channel) : Run{};
    };
    const delta::RowLength length = delta::measure_row<delta::kRowLanes>(pieces, input);

    float overlap = 0;  // n . dn
    HRX_NO_UNROLL
    for (int pass = 0; pass < 2; ++pass) {
      const float whole_overlap = lanes_sum<delta::kRowLanes>(overlap);
      HRX_NO_UNROLL
      for (int piece = 0; delta::piece_channel(piece) < channels; ++piece) {
        const int channel = delta::piece_channel(piece);
        const Run normal = delta::normalised(input(piece), length, norm.root_eps);
        Run grad = scaled(load_run(p.grad_out, row(p.grad_out), channel), norm.gain);
        if (forward.gate.data) {
          Run of_gate = load_run(forward.gate, row(forward.gate), channel), of_weight;
          const Run weights = norm.weight.data ? load_run(norm.weight, norm.weight.data, channel) : Run{};
          HRX_UNROLL
          for (int i = 0; i < kChunkSize; ++i) {
            const float gate = of_gate.value[i], activated = delta::activate(gate, norm.activation);
            const float weight = norm.weight.data ? weights.value[i] : 1,
                        both = grad.value[i] * normal.value[i];
            of_gate.value[i] = both * weight * activation_slope(gate, norm.activation);
            of_weight.value[i] = both * activated;
            grad.value[i] *= weight * activated;
          }
          if (pass == 1) store_run(p.grad_gate, row(p.grad_gate), channel, of_gate);
          if (pass == 1 && norm.weight.data)
            store_run(p.weight_terms, locate(p.weight_terms, row_index), channel, of_weight);
        }
        HRX_UNROLL
        for (int i = 0; i < kChunkSize; ++i) {
          overlap = fused(normal.value[i], grad.value[i], overlap);
          grad.value[i] = fused(-normal.value[i], whole_overlap, grad.value[i]);
        }
        if (pass == 1) store_run(p.grad_x, row(p.grad_x), channel, length.divided(grad, norm.root_eps));
      }
    }
  }
};

}  // namespace hrx::gradients
