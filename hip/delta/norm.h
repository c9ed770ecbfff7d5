// l2_norm and gated_rms_norm. Half a wave takes one row.
#pragma once

#include "delta/row_norm.h"

namespace hrx::delta {

template <class Config>
struct Norm {
  using Params = NormParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;
  static constexpr int kLast = kNormRank - 1;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    u32 index = global_thread_index<kThreads>() / kRowLanes;
    const char *x = p.x.data, *gate = p.gate.data;
    char* out = p.out.data;
    HRX_UNROLL
    for (int axis = kLast - 1; axis >= 0; --axis) {
      const u32 extent = p.x.extent[axis];
      if (extent == 1) continue;
      x += index % extent * p.x.stride_bytes[axis];
      gate += index % extent * p.gate.stride_bytes[axis];
      out += index % extent * p.out.stride_bytes[axis];
      index /= extent;
    }
    // Lanes past the last row still take part in their wave's reductions.
    const int channels = index == 0 ? p.x.extent[kLast] : 0;
    const int pieces = ceil_div(p.x.extent[kLast], kPieceChannels);
    const auto load = [&](int piece) HRX_INLINE_LAMBDA {
      return piece_channel(piece) < channels ? load_run(p.x, x, piece_channel(piece)) : Run{};
    };
    const Run first = load(0);
    const auto run_of = [&](int piece) HRX_INLINE_LAMBDA { return piece == 0 ? first : load(piece); };

    const RowLength length = measure_row<kRowLanes>(pieces, run_of);
    for (int piece = 0; piece_channel(piece) < channels; ++piece) {
      const int channel = piece_channel(piece);
      store_run(p.out, out, channel, apply_norm(p.norm, run_of(piece), length, p.gate, gate, channel));
    }
  }
};

}  // namespace hrx::delta
