// Each family lists the fields of its argument structs in a file of this folder.
#pragma once

#include <cstring>

#include "common/params.h"
#include "layouts.h"

namespace hrx {

template <int Rank>
void bind_tensor(std::byte* field, const Operand& operand, const int* axes) {
  Tensor<Rank> tensor = {operand.data, {}, {}, operand.dtype};
  for (int i = 0; i < Rank; ++i) {
    tensor.extent[i] = axes[i] < 0 ? 1 : static_cast<int>(operand.shape[axes[i]]);
    tensor.stride_bytes[i] = tensor.extent[i] == 1 ? 0 : operand.stride_bytes[axes[i]];
  }
  std::memcpy(field, &tensor, sizeof tensor);
}

inline void add_field(Layout& layout, const std::string& name, std::size_t offset, const int*) {
  layout.fields[name] = {Field::Kind::integer, offset, sizeof(int)};
}
inline void add_field(Layout& layout, const std::string& name, std::size_t offset, const float*) {
  layout.fields[name] = {Field::Kind::real, offset, sizeof(float)};
}
inline void add_field(Layout& layout, const std::string& name, std::size_t offset, const InlineBytes*) {
  layout.fields[name] = {Field::Kind::inline_bytes, offset, sizeof(InlineBytes)};
}
template <int Rank>
void add_field(Layout& layout, const std::string& name, std::size_t offset, const Tensor<Rank>*) {
  layout.fields[name] = {Field::Kind::tensor, offset, sizeof(Tensor<Rank>), Rank, bind_tensor<Rank>};
}
// For a member whose own layout has been declared, as `name.field`.
inline void add_fields_of(Layout& layout, const std::string& name, std::size_t offset,
                          const std::string& inner) {
  for (auto [member, field] : layouts().at(inner).fields) {
    field.offset_bytes += offset;
    layout.fields[name + "." + member] = field;
  }
}
template <class T, std::size_t Count>
void add_field(Layout& layout, const std::string& name, std::size_t offset, const T (*)[Count]) {
  for (std::size_t i = 0; i < Count; ++i) {
    add_field(layout, name + "[" + std::to_string(i) + "]", offset + i * sizeof(T),
              static_cast<const T*>(nullptr));
  }
}

}  // namespace hrx

#define HRX_MEMBER(name) \
  add_field(layout, #name, offsetof(Params, name), static_cast<decltype(Params::name)*>(nullptr))
#define HRX_DECLARE_LAYOUT(Struct, ...)                         \
  [[maybe_unused]] static const bool k##Struct##Declared = [] { \
    using Params = Struct;                                      \
    Layout& layout = layouts()[#Struct] = {sizeof(Params), {}}; \
    __VA_ARGS__;                                                \
    return true;                                                \
  }()
