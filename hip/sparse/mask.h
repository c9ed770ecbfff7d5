// Lists of cells to a boolean mask, in two launches: a barrier does not order writes to global memory.
// A thread takes one run of one row.
#pragma once

#include "common/elements.h"
#include "sparse/params.h"

namespace hrx::sparse {

template <class Config>
struct ClearMask {
  using Params = IndexMaskParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const auto [batch, only, token, run, in_range] = find_run<kThreads>(p.mask);
    if (!in_range) return;
    const int count = lesser(kChunkSize, p.mask.extent[kChannel] - run * kChunkSize);
    const i64 cell_stride_bytes = p.mask.stride_bytes[kChannel];
    char* address = locate(p.mask, batch, only, token, run * kChunkSize);
    if (count == kChunkSize && cell_stride_bytes == 1 && reinterpret_cast<u64>(address) % sizeof(u64) == 0) {
      at<u64>(address) = 0;
    } else {
      for (int i = 0; i < count; ++i) at<u8>(address + i * cell_stride_bytes) = 0;
    }
  }
};

template <class Config>
struct ScatterMask {
  using Params = IndexMaskParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const auto [batch, only, token, run, in_range] = find_run<kThreads>(p.indices);
    if (!in_range) return;
    const int end_slot = lesser((run + 1) * kChunkSize, p.indices.extent[kChannel]);
    for (int slot = run * kChunkSize; slot < end_slot; ++slot) {
      const i64 cell = load_integer(p.indices, batch, only, token, slot);
      if (cell >= 0 && cell < p.mask.extent[kChannel]) at<u8>(locate(p.mask, batch, only, token, cell)) = 1;
    }
  }
};

}  // namespace hrx::sparse
