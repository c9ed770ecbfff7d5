// One run of any type and layout, in flight from start() until value().
#pragma once

#include "common/elements.h"

namespace hrx::gradients {

// load_run() branches on the type and then waits, so several runs would take as many trips to memory.
class LateRun {
 public:
  // Past the last channel it is zeros. A run that is no vector is read at once.
  HRX_DEVICE void start(const Tensor<4>& tensor, const char* row, int channel) {
    const char* address = row + channel * tensor.stride_bytes[kChannel];
    if (HRX_RARELY(!is_vector_run(tensor, address, channel))) {
      dtype_ = DType::float32;
      store_aligned_floats(held_, channel < tensor.extent[kChannel] ? load_run(tensor, row, channel) : Run{});
      return;
    }
    dtype_ = tensor.dtype;
    const Chunk* source = reinterpret_cast<const Chunk*>(address);
    copy_chunk(held_[0], load_whole(source[0]));
    copy_chunk(held_[1], load_whole(source[dtype_ == DType::float32]));
  }

  HRX_DEVICE Run value() const {
    return dtype_ == DType::float32 ? load_aligned_floats(held_) : widen(held_[0], dtype_);
  }

 private:
  Chunk held_[2] = {};
  DType dtype_ = DType::float32;
};

}  // namespace hrx::gradients
