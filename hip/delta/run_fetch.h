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
  u32 offsets = static_cast<u32>(reinterpret_cast<u64>(tensor.data));
  HRX_UNROLL
  for (int axis = 0; axis < Rank - 1; ++axis) offsets |= static_cast<u32>(tensor.stride_bytes[axis]);
  return tensor.dtype == dtype && offsets % kChunkBytes == 0 && tensor.extent[Rank - 1] % kChunkSize == 0 &&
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
template <class Format, int Tokens, int Rank = 4>
class RunFetch {
  static constexpr int kChunks = Format::dtype == DType::float32 ? 2 : 1;

 public:
  // `first_row` is the address of the row of token 0.
  HRX_DEVICE RunFetch(const Tensor<Rank>& tensor, const char* first_row, int channel)
      : tensor_(tensor), first_row_(first_row), channel_(channel) {}

  // Channels past the last are zero. A token from `end` on is not read: its run is zero, or one fetched
  // before.
  HRX_DEVICE void start(int token, int end) {
    row_ = first_row_ + token * tensor_.stride_bytes[kToken];
    live_ = channel_ < tensor_.extent[Rank - 1] ? end - token : 0;
    if constexpr (Format::kVectors) {
      const char* address = row_ + channel_ * (2 * kChunks);
      HRX_UNROLL
      for (int i = 0; i < Tokens; ++i, address += tensor_.stride_bytes[kToken]) {
        HRX_UNROLL
        for (int c = 0; c < kChunks; ++c) {
          if (i < live_) held_[i][c] = reinterpret_cast<const Chunk*>(address)[c];
        }
      }
    }
  }

  HRX_DEVICE Run run(int i) const {
    if constexpr (!Format::kVectors) {
      return i < live_ ? load_run(tensor_, row_ + i * tensor_.stride_bytes[kToken], pinned(channel_)) : Run{};
    } else if constexpr (Format::dtype == DType::float32) {
      return load_aligned_floats(held_[i]);
    } else {
      return widen(held_[i][0], Format::dtype);
    }
  }

 private:
  const Tensor<Rank>& tensor_;
  const char *first_row_, *row_ = nullptr;
  int channel_, live_ = 0;
  Chunk held_[Tokens][kChunks] = {};
};

}  // namespace hrx::delta
