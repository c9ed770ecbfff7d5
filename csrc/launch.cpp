#include "launch.h"

#include <pybind11/stl.h>

#include <cstring>

namespace hrx {

constexpr std::size_t kMaxParamsBytes = 4096;  // the limit of both HIP and CUDA

// Elements are counted in row-major order.
static const char* element_at(const View& view, i64 index) {
  const char* address = view.data;
  for (int axis = view.rank - 1; axis > 0; --axis) {
    address += index % view.shape[axis] * view.stride_bytes[axis];
    index /= view.shape[axis];
  }
  return address + index * view.stride_bytes[0];
}

Launch::Count Launch::Count::from(py::handle value) {
  if (!py::isinstance<py::tuple>(value)) return {.factor = value.cast<int>()};
  const auto [slot, axis, factor] = value.cast<std::tuple<int, int, int>>();
  return {slot, axis, factor};
}

Launch::Launch(Kernel kernel, const py::object& groups, const std::string& layout_name,
               const py::dict& fields)
    : kernel_(std::move(kernel)), groups_(Count::from(groups)) {
  const Layout& layout = layouts().at(layout_name);
  if (layout.size_bytes > kMaxParamsBytes)
    throw py::value_error(layout_name + " is too large to launch with");
  params_.resize(layout.size_bytes);
  for (const auto [key, value] : fields) {
    const auto found = layout.fields.find(key.cast<std::string>());
    if (found == layout.fields.end())
      throw py::key_error(layout_name + " has no field " + key.cast<std::string>());
    const Field& field = found->second;
    const auto store = [&](auto number) {
      std::memcpy(&params_[field.offset_bytes], &number, sizeof number);
    };
    switch (field.kind) {
      case Field::Kind::integer:
        if (const Count count = Count::from(value); count.slot < 0) {
          store(count.factor);
        } else {
          counts_.emplace_back(&field, count);
        }
        break;
      case Field::Kind::real:
        store(value.cast<float>());
        break;
      case Field::Kind::tensor: {
        auto [slot, axes] = value.cast<std::pair<int, std::vector<int>>>();
        if (std::ssize(axes) > field.rank) throw py::value_error("too many axes for " + found->first);
        axes.insert(axes.begin(), field.rank - axes.size(), -1);
        tensors_.push_back({&field, slot, std::move(axes)});
        break;
      }
      case Field::Kind::inline_bytes: {
        const auto [slot, first_element, elements] = value.cast<std::tuple<int, int, int>>();
        inline_bytes_.push_back({&field, slot, first_element, elements});
        break;
      }
    }
  }
}

Launch::Launch(py::function launcher, std::vector<int> slots)
    : launcher_(std::move(launcher)), launcher_slots_(std::move(slots)) {}

void Launch::run(Driver& driver, const std::vector<Operand>& slots, void* stream) const {
  if (launcher_) {
    py::list addresses;
    for (const int slot : launcher_slots_) addresses.append(reinterpret_cast<u64>(slots[slot].data));
    call_python(launcher_, reinterpret_cast<u64>(stream), addresses);
    return;
  }
  alignas(16) std::byte params[kMaxParamsBytes];
  fill(slots, params);
  driver.launch(kernel_, groups_.in(slots), {params, params_.size()}, stream);
}

void Launch::pack(const std::vector<Operand>& slots, PackedLaunch& packed) const {
  packed.kernel = &kernel_;
  packed.groups = groups_.in(slots);
  packed.params.resize(params_.size());
  fill(slots, packed.params.data());
}

void Launch::fill(const std::vector<Operand>& slots, std::byte* params) const {
  std::memcpy(params, params_.data(), params_.size());
  for (const auto& [field, slot, axes] : tensors_) {
    field->write_tensor(params + field->offset_bytes, slots[slot], axes.data());
  }
  for (const auto& [field, count] : counts_) {
    const int value = count.in(slots);
    std::memcpy(params + field->offset_bytes, &value, sizeof value);
  }
  for (const auto& [field, slot, first_element, elements] : inline_bytes_) {
    const Operand& source = slots[slot];
    for (int i = 0; i < elements; ++i) {
      std::memcpy(params + field->offset_bytes + i * source.element_bytes,
                  element_at(source, first_element + i), source.element_bytes);
    }
  }
}

}  // namespace hrx
