// Reads the same eight channels of a few adjacent tokens, with all loads in flight together.
#pragma once

#include "common/elements.h"

namespace hrx::delta {

// How a loop reads its tensors: as whole, aligned runs of one type, or, with DType::other, as any view of
// any type. All formats give the same values.
template <DType Type>
struct Format {
  static constexpr DType dtype = Type;
  static constexpr bool kVectors = Type != DType::other;
};

template <int Rank>
HRX_DEVICE bool moves_as_vectors(const Tensor<Rank>& tensor, DType dtype) {
  return tensor.dtype == dtype && row_alignment(tensor) % kChunkBytes == 0 &&
         tensor.extent[Rank - 1] % kChunkSize == 0 &&
         tensor.stride_bytes[Rank - 1] == (dtype == DType::float32 ? 4 : 2);
}

// Calls `body` with the best Format for all of the tensors. Choosing once keeps branches out of its loops.
template <class Body, class First, class... Others>
HRX_DEVICE void with_format(const Body& body, const First& first, const Others&... others) {
  if (!(moves_as_vectors(first, first.dtype) && ... && moves_as_vectors(others, first.dtype))) {
    body(Format<DType::other>{});
  } else if (first.dtype == DType::bfloat16) {
    body(Format<DType::bfloat16>{});
  } else if (first.dtype == DType::float16) {
    body(Format<DType::float16>{});
  } else {
    body(Format<DType::float32>{});
  }
}

// store_run, for a tensor that moves as vectors of the format's type.
template <class Format>
HRX_DEVICE void store_vector_run(char* address, const Run& run) {
  if constexpr (Format::dtype == DType::float32) {
    store_aligned_floats(address, run);
  } else {
    at<Chunk>(address) = narrow(run, Format::dtype);
  }
}

// Vectors wait in registers, as they were stored, from start() to run(). Any other view is read in run().
// Each of `Panels` lies `PanelChannels` past the one before.
template <class Format, int Tokens, int Rank = 4, int Panels = 1, int PanelChannels = 0>
class RunFetch {
  static constexpr int kChunks = Format::dtype == DType::float32 ? 2 : 1;

 public:
  // `first_row` is the address of the row of token 0.
  HRX_DEVICE RunFetch(const Tensor<Rank>& tensor, const char* first_row, int channel)
      : tensor_(tensor), first_row_(first_row), channel_(channel) {}

  // Channels past the last and tokens from `end` on are +0. On gfx11 even a zero's sign would move a sum.
  HRX_DEVICE void start(int token, int end) {
    row_ = first_row_ + token * tensor_.stride_bytes[kToken];
    live_tokens_ = end - token;
    if constexpr (Format::kVectors) {
      if (HRX_RARELY(live_tokens_ < Tokens)) clear();
      const char* address = row_ + channel_ * (2 * kChunks);
      HRX_UNROLL
      for (int i = 0; i < Tokens; ++i, address += tensor_.stride_bytes[kToken]) {
        HRX_UNROLL
        for (int panel = 0; panel < Panels; ++panel) {
          if (i >= live_tokens_ || channel_ + panel * PanelChannels >= tensor_.extent[Rank - 1]) continue;
          const Chunk* source =
              reinterpret_cast<const Chunk*>(address + panel * PanelChannels * (2 * kChunks));
          HRX_UNROLL
          for (int c = 0; c < kChunks; ++c) copy_chunk(held_[i * Panels + panel][c], load_whole(source[c]));
        }
      }
    }
  }

  HRX_DEVICE Run run(int i, int panel = 0) const {
    if constexpr (!Format::kVectors) {
      const int channel = pinned(channel_) + panel * PanelChannels;
      const bool live = i < live_tokens_ && channel < tensor_.extent[Rank - 1];
      return live ? load_run(tensor_, row_ + i * tensor_.stride_bytes[kToken], channel) : Run{};
    } else if constexpr (Format::dtype == DType::float32) {
      return load_aligned_floats(held_[i * Panels + panel]);
    } else {
      return widen(held_[i * Panels + panel][0], Format::dtype);
    }
  }

  // Keeps the code for other views short: on the H100, a cold kernel stalls on code past its first 64 KiB.
  HRX_DEVICE void take_all(Run (&runs)[Tokens]) const {
    [[maybe_unused]] constexpr int kUnrolled = Format::kVectors ? Tokens : 1;
    HRX_UNROLL_BY(kUnrolled)
    for (int i = 0; i < Tokens; ++i) {
      HRX_UNROLL
      for (int j = 1; j < Tokens; ++j) runs[j - 1] = runs[j];
      runs[Tokens - 1] = run(i);
    }
  }

 private:
  HRX_DEVICE void clear() {
    HRX_UNROLL
    for (int i = 0; i < Tokens * Panels * kChunks; ++i) copy_chunk(held_[i / kChunks][i % kChunks], {});
  }

  const Tensor<Rank>& tensor_;
  const char *first_row_, *row_ = nullptr;
  int channel_, live_tokens_ = 0;
  Chunk held_[Tokens * Panels][kChunks] = {};
};

}  // namespace hrx::delta
