// Reads the same eight channels of a few adjacent tokens, with all loads in flight together.
#pragma once

#include "common/elements.h"

namespace hrx::delta {

// Whether every run of the tensor is whole, packed and aligned.
template <int Rank>
HRX_DEVICE bool moves_as_vectors(const Tensor<Rank>& tensor) {
  u32 offsets = static_cast<u32>(reinterpret_cast<u64>(tensor.data));
  HRX_UNROLL
  for (int axis = 0; axis < Rank - 1; ++axis) offsets |= static_cast<u32>(tensor.stride_bytes[axis]);
  return offsets % kChunkBytes == 0 && tensor.extent[Rank - 1] % kChunkSize == 0 &&
         tensor.stride_bytes[Rank - 1] == (tensor.dtype == DType::float32 ? 4 : 2);
}

// Runs wait in registers, as they were stored, from start() to finish(). A view that does not move as
// vectors is read element by element in finish(), and gives the same values.
template <int Tokens, int Rank = 4>
class RunFetch {
 public:
  // `first_row` is the address of the row of token 0.
  HRX_DEVICE RunFetch(const Tensor<Rank>& tensor, const char* first_row, int channel)
      : tensor_(tensor), first_row_(first_row), channel_(channel), vectors_(moves_as_vectors(tensor)) {}

  // Tokens from `end` on, and channels past the last, are not read and count as zero.
  HRX_DEVICE void start(int token, int end) {
    if (!vectors_) return;
    const char* address = row(token) + channel_ * tensor_.stride_bytes[Rank - 1];
    const int live = live_tokens(token, end);
    HRX_UNROLL
    for (int i = 0; i < Tokens; ++i, address += tensor_.stride_bytes[kToken]) {
      held_[i][0] = held_[i][1] = {};
      if (i < live) held_[i][0] = *reinterpret_cast<const Chunk*>(address);
      if (i < live && tensor_.dtype == DType::float32) {
        held_[i][1] = *reinterpret_cast<const Chunk*>(address + kChunkBytes);
      }
    }
  }

  // Takes the arguments that start() was given.
  HRX_DEVICE void finish(int token, int end, Run (&runs)[Tokens]) const {
    if (!vectors_) {
      const int live = live_tokens(token, end);
      HRX_UNROLL
      for (int i = 0; i < Tokens; ++i) {
        runs[i] = i < live ? load_run(tensor_, row(token + i), pinned(channel_)) : Run{};
      }
    } else if (tensor_.dtype == DType::float32) {
      HRX_UNROLL
      for (int i = 0; i < Tokens; ++i) runs[i] = load_aligned_floats(held_[i]);
    } else if (tensor_.dtype == DType::float16) {
      HRX_UNROLL
      for (int i = 0; i < Tokens; ++i) runs[i] = widen(held_[i][0], DType::float16);
    } else {
      HRX_UNROLL
      for (int i = 0; i < Tokens; ++i) runs[i] = widen(held_[i][0], DType::bfloat16);
    }
  }

 private:
  HRX_DEVICE const char* row(int token) const { return first_row_ + token * tensor_.stride_bytes[kToken]; }
  HRX_DEVICE int live_tokens(int token, int end) const {
    return channel_ < tensor_.extent[Rank - 1] ? end - token : 0;
  }

  const Tensor<Rank>& tensor_;
  const char* first_row_;
  int channel_;
  bool vectors_;
  Chunk held_[Tokens][2] = {};
};

}  // namespace hrx::delta
