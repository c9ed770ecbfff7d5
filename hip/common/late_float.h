// One number of any float type, in flight from its construction until value().
#pragma once

#include "common/elements.h"

namespace hrx {

// load_float() branches on the type and then waits, so two gates would take two trips to memory.
class LateFloat {
 public:
  LateFloat() = default;

  // For any type but float64.
  HRX_DEVICE LateFloat(const char* address, DType dtype)
      : first_(at<u16>(address)),
        last_(at<u16>(address + (dtype == DType::float32 ? 2 : 0))),
        dtype_(dtype) {}

  template <int Rank, class... Index>
  static HRX_DEVICE LateFloat load(const Tensor<Rank>& tensor, Index... index) {
    const char* address = locate(tensor, index...);
    if (!HRX_RARELY(tensor.dtype == DType::float64)) return {address, tensor.dtype};
    const u32 bits = bit_cast<u32>(narrow_double(at<double>(address)));
    LateFloat narrowed;
    narrowed.first_ = static_cast<u16>(bits);
    narrowed.last_ = static_cast<u16>(bits >> 16);
    return narrowed;
  }

  HRX_DEVICE float value() const {
    const float as_float16 = float16_to_float(first_);
    const u32 bits = u32{last_} << 16 | (dtype_ == DType::float32 ? first_ : 0);
    return dtype_ == DType::float16 ? as_float16 : bit_cast<float>(bits);
  }

 private:
  u16 first_ = 0, last_ = 0;  // the same for a 16-bit type
  DType dtype_ = DType::float32;
};

}  // namespace hrx
