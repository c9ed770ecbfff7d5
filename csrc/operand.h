// An array of any framework, reduced to what a launch needs.
#pragma once

#include <string>

#include "common/tensor.h"
#include "driver.h"
#include "interpreter.h"
#include "overlap.h"

namespace hrx {

enum class Framework : int { absent, numpy, torch, cupy, dlpack };

struct Operand : View {
  Framework framework = Framework::absent;
  DType dtype = DType::other;
  Device device;
  bool writable = true;
  bool needs_gradient = false;
  py::object other_dtype;  // how the framework spells a type that DType lacks
  py::object owner;        // keeps the memory alive

  bool present() const { return framework != Framework::absent; }
  // True too where that cannot be decided.
  bool overlaps(const Operand& other) const {
    return device == other.device && find_overlap(*this, other) != Overlap::none;
  }
  // Gives an axis, which is not empty, another extent. Strides that are multiples of its span stay so.
  void resize(int axis, i64 extent) {
    const i64 span_bytes = shape[axis] * stride_bytes[axis];
    for (int other = 0; other < rank && span_bytes != 0; ++other) {
      if (other != axis && stride_bytes[other] % span_bytes == 0)
        stride_bytes[other] = stride_bytes[other] / shape[axis] * extent;
    }
    shape[axis] = extent;
  }
  // The largest power of two, up to 16, that divides the address.
  int alignment_bytes() const { return 1 << __builtin_ctzll(reinterpret_cast<u64>(data) | 16); }
};

Framework framework_of(py::handle array);

// Describes a NumPy, torch or CuPy array or a DLPack capsule; anything else comes back absent.
Operand describe_with_gradient(py::handle array, const std::string& name);
// The same for a graph, which refuses a tensor that needs a gradient.
Operand describe(py::handle array, const std::string& name);

// Where a NumPy or torch array lies now, whether or not a call would take it. Absent for any other.
Operand locate(py::handle array);

// Whether the array that was described still has that address, type, shape and strides.
bool stands(const Operand& was);

// The address of an array of one of those frameworks.
char* address_of(py::handle array);

// Address, shape and strides, for a message.
std::string placement(const Operand& operand);

// NumPy's name for a type.
py::object dtype_name(const Operand& operand);
DType dtype_named(std::string_view name);

void set_rank(Operand& operand, std::size_t rank, const std::string& name);

}  // namespace hrx
