// Holds an array's memory, and tells whether the array still lies there.
#pragma once

#include <pybind11/numpy.h>

#include "operand.h"

namespace hrx {

// A reference to the array is not enough. torch's `data`, `set_` and `resize_`, and NumPy's `resize`, give an
// array other memory and free the old, even under its views. CuPy's and DLPack's memory never moves.
class Anchor {
 public:
  explicit Anchor(py::handle array) : was_(locate(array)) {
    if (was_.framework == Framework::torch) {
      memory_ = array.attr("untyped_storage")();
      memory_bytes_ = memory_.attr("nbytes");
    } else if (was_.framework == Framework::numpy) {
      for (memory_ = was_.owner; py::isinstance<py::array>(memory_.attr("base"));) {
        memory_ = memory_.attr("base");
      }
    }
    extent_ = extent();
  }

  const Operand& was() const { return was_; }
  bool moved() const { return was_.present() && (locate(was_.owner).data != was_.data || resized()); }
  // Also if only its type, shape or strides are others.
  bool changed() const { return !stands(was_) || resized(); }

 private:
  using Extent = std::pair<const void*, i64>;

  bool resized() const { return extent() != extent_; }

  Extent extent() const {
    if (memory_bytes_) return {nullptr, memory_bytes_().cast<i64>()};  // its address shows in the tensor's
    if (!memory_) return {};
    const auto whole = py::reinterpret_borrow<py::array>(memory_);
    return {whole.data(), whole.nbytes()};
  }

  Operand was_;
  py::object memory_, memory_bytes_;
  Extent extent_;
};

}  // namespace hrx
