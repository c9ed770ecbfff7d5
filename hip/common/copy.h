// Brings arguments to where, and how, a kernel can address them.
#pragma once

#include "common/elements.h"
#include "common/params.h"

namespace hrx {

// Copies between any two layouts of one shape. A thread takes 8 elements along the last axis.
template <class Config>
struct StridedCopy {
  using Params = CopyParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;
  static constexpr int kLast = kCopyRank - 1;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    u32 index = global_thread_index<kThreads>();
    const u32 runs = ceil_div(p.destination.extent[kLast], kChunkSize);
    const int first = index % runs * kChunkSize;
    const char* source = p.source.data + first * p.source.stride_bytes[kLast];
    char* destination = p.destination.data + first * p.destination.stride_bytes[kLast];
    index /= runs;
    HRX_UNROLL
    for (int axis = kLast - 1; axis >= 0; --axis) {
      const u32 extent = p.destination.extent[axis];
      source += index % extent * p.source.stride_bytes[axis];
      destination += index % extent * p.destination.stride_bytes[axis];
      index /= extent;
    }
    if (index != 0) return;

    const int count = lesser(kChunkSize, p.destination.extent[kLast] - first);
    if (p.word_bytes >= 4) {
      copy_run<u32>(p, source, destination, count);
    } else if (p.word_bytes == 2) {
      copy_run<u16>(p, source, destination, count);
    } else {
      copy_run<u8>(p, source, destination, count);
    }
  }

  template <class Word>
  static HRX_DEVICE void copy_run(const Params& p, const char* source, char* destination, int count) {
    for (int byte = 0; byte < p.element_bytes; byte += sizeof(Word)) {
      Word words[kChunkSize];
      HRX_UNROLL
      for (int i = 0; i < kChunkSize; ++i) {
        words[i] = at<Word>(source + lesser(i, count - 1) * p.source.stride_bytes[kLast] + byte);
      }
      HRX_UNROLL
      for (int i = 0; i < kChunkSize; ++i) {
        if (i < count) at<Word>(destination + i * p.destination.stride_bytes[kLast] + byte) = words[i];
      }
    }
  }
};

// Writes out bytes that travel in the launch itself. Unlike a memcpy from pageable memory, this never
// waits for the stream and can be captured into a graph.
template <class Config>
struct Upload {
  using Params = UploadParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;

  static HRX_DEVICE void run(const Params& p, Shared&) {
    for (int i = thread_index(); i < p.byte_count; i += kThreads) {
      at<u8>(p.destination.data + p.first_byte + i) = p.source.byte[i];
    }
  }
};

}  // namespace hrx
