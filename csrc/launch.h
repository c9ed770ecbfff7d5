// One kernel launch, with its arguments packed except for the arrays.
#pragma once

#include <vector>

#include "batch.h"
#include "layouts.h"

namespace hrx {

class Launch {
 public:
  // `fields` maps a field's name to a number, to (slot, axes) for a tensor, or to (slot, first element,
  // element count) for bytes that travel in the launch. Fields that are not named are zero.
  // `groups` and an integer field may be (slot, axis, factor): that multiple of an extent in each run.
  Launch(Kernel kernel, const py::object& groups, const std::string& layout, const py::dict& fields);
  // A kernel that Python launches: `launcher(stream, addresses)` gets the address of each of `slots`.
  Launch(py::function launcher, std::vector<int> slots);

  void run(Driver& driver, const std::vector<Operand>& slots, void* stream) const;
  bool is_native() const { return !launcher_; }
  // What `run` would give the driver.
  void pack(const std::vector<Operand>& slots, PackedLaunch& packed) const;

 private:
  struct Count {
    int slot = -1, axis = 0, factor = 0;

    static Count from(py::handle value);
    int in(const std::vector<Operand>& slots) const {
      return slot < 0 ? factor : factor * static_cast<int>(slots[slot].shape[axis]);
    }
  };
  struct TensorBinding {
    const Field* field;
    int slot;
    std::vector<int> axes;
  };
  struct BytesBinding {
    const Field* field;
    int slot, first_element, elements;
  };

  void fill(const std::vector<Operand>& slots, std::byte* params) const;

  py::function launcher_;
  std::vector<int> launcher_slots_;
  Kernel kernel_ = {};
  Count groups_;
  std::vector<std::byte> params_;
  std::vector<TensorBinding> tensors_;
  std::vector<std::pair<const Field*, Count>> counts_;
  std::vector<BytesBinding> inline_bytes_;
};

}  // namespace hrx
