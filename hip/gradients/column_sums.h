// Sums each block of `rows` rows, in their order. The gradient of a parameter takes a few such rounds.
#pragma once

#include "common/elements.h"
#include "gradients/params.h"

namespace hrx::gradients {

template <class Config>
struct ColumnSums {
  using Params = ColumnSumsParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const u32 index = global_thread_index<kThreads>(), columns = p.terms.extent[1];
    const GridItem own = find_item(index, p.sums, p.sums.extent[kChannel]);
    if (!own.in_range) return;
    const int first = p.rows ? index / columns * Config::rows : 0;
    const int end = lesser(first + Config::rows, p.rows);
    float sum = 0;
    HRX_UNROLL_BY(8)
    for (int row = first; row < end; ++row) sum += at<float>(locate(p.terms, row, index % columns));
    store_float(locate(p.sums, own.batch, own.token, own.head, own.item), p.sums.dtype, sum);
  }
};

}  // namespace hrx::gradients
