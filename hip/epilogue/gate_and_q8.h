// sigmoid_gate and quantize_q8. A thread takes one run of one row.
#pragma once

#include "attention/epilogue.h"
#include "epilogue/params.h"

namespace hrx::epilogue {

template <class Config>
struct GateAndQ8 {
  using Params = EpilogueParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const GridItem item = find_run<kThreads>(p.x);
    const auto row = [&](const Tensor<4>& tensor)
                         HRX_INLINE_LAMBDA { return locate(tensor, item.batch, item.token, item.head); };
    const int channel = item.item * kChunkSize;
    Run run = {};
    if (item.in_range) run = load_run(p.x, row(p.x), channel);
    if (item.in_range && p.gate.data) {
      run = attention::gated(run, load_run(p.gate, row(p.gate), channel));
      store_run(p.out, row(p.out), channel, run);
    }
    if (p.out_q8.data) attention::store_q8_1(p.out_q8, row(p.out_q8), channel, run, item.in_range);
  }
};

}  // namespace hrx::epilogue
