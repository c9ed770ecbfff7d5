#include "layouts.h"

#include <cstring>

#include "attention/params.h"
#include "common/params.h"

namespace hrx {
namespace {

template <int Rank>
void write_tensor(std::byte* field, const Operand& operand, const int* axes) {
  Tensor<Rank> tensor = {operand.data, {}, {}, operand.dtype};
  for (int i = 0; i < Rank; ++i) {
    tensor.extent[i] = axes[i] < 0 ? 1 : static_cast<int>(operand.shape[axes[i]]);
    tensor.stride_bytes[i] = tensor.extent[i] == 1 ? 0 : operand.stride_bytes[axes[i]];
  }
  std::memcpy(field, &tensor, sizeof tensor);
}

void add(Layout& layout, const std::string& name, std::size_t offset, const int*) {
  layout.fields[name] = {Field::Kind::integer, offset, sizeof(int)};
}
void add(Layout& layout, const std::string& name, std::size_t offset, const float*) {
  layout.fields[name] = {Field::Kind::real, offset, sizeof(float)};
}
void add(Layout& layout, const std::string& name, std::size_t offset, const InlineBytes*) {
  layout.fields[name] = {Field::Kind::inline_bytes, offset, sizeof(InlineBytes)};
}
template <int Rank>
void add(Layout& layout, const std::string& name, std::size_t offset, const Tensor<Rank>*) {
  layout.fields[name] = {Field::Kind::tensor, offset, sizeof(Tensor<Rank>), Rank, write_tensor<Rank>};
}
template <class T, std::size_t Count>
void add(Layout& layout, const std::string& name, std::size_t offset, const T (*)[Count]) {
  for (std::size_t i = 0; i < Count; ++i) {
    add(layout, name + "[" + std::to_string(i) + "]", offset + i * sizeof(T), static_cast<const T*>(nullptr));
  }
}

}  // namespace

#define HRX_FIELD(name) \
  add(layout, #name, offsetof(Params, name), static_cast<decltype(Params::name)*>(nullptr))
#define HRX_LAYOUT(Struct, ...)         \
  {                                     \
    using Params = Struct;              \
    Layout& layout = all[#Struct];      \
    layout.size_bytes = sizeof(Params); \
    __VA_ARGS__;                        \
  }

const std::map<std::string, Layout>& layouts() {
  using namespace attention;
  static const auto table = [] {
    std::map<std::string, Layout> all;
    HRX_LAYOUT(CopyParams, HRX_FIELD(source), HRX_FIELD(destination), HRX_FIELD(element_bytes),
               HRX_FIELD(word_bytes));
    HRX_LAYOUT(UploadParams, HRX_FIELD(destination), HRX_FIELD(first_byte), HRX_FIELD(byte_count),
               HRX_FIELD(source));
    HRX_LAYOUT(AttentionParams, HRX_FIELD(q), HRX_FIELD(k), HRX_FIELD(v), HRX_FIELD(out), HRX_FIELD(lse),
               HRX_FIELD(mask), HRX_FIELD(sinks), HRX_FIELD(alibi_slopes), HRX_FIELD(kv_lens),
               HRX_FIELD(split_means), HRX_FIELD(split_states), HRX_FIELD(scale), HRX_FIELD(softcap),
               HRX_FIELD(window_left), HRX_FIELD(window_right), HRX_FIELD(head_ratio), HRX_FIELD(row_tiles),
               HRX_FIELD(grid_splits), HRX_FIELD(max_splits), HRX_FIELD(heads_together));
    HRX_LAYOUT(MergeParams, HRX_FIELD(outs), HRX_FIELD(lses), HRX_FIELD(sinks), HRX_FIELD(out),
               HRX_FIELD(lse), HRX_FIELD(stacks));
    HRX_LAYOUT(SinkRescaleParams, HRX_FIELD(out), HRX_FIELD(lse), HRX_FIELD(sinks));
    return all;
  }();
  return table;
}

}  // namespace hrx
