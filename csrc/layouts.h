// Where each field of a kernel's argument struct lies, so that plans can fill them in by name.
#pragma once

#include <map>
#include <string>

#include "operand.h"

namespace hrx {

struct Field {
  enum class Kind { integer, real, tensor, inline_bytes } kind;
  std::size_t offset_bytes, size_bytes;
  int rank = 0;
  // For a tensor: `axes[i]` is the operand's axis that the kernel's axis i reads, or -1 for none.
  void (*write_tensor)(std::byte* field, const Operand& operand, const int* axes) = nullptr;
};

struct Layout {
  std::size_t size_bytes;
  std::map<std::string, Field> fields;
};

// By the struct's name.
inline std::map<std::string, Layout>& layouts() {
  static std::map<std::string, Layout> all;
  return all;
}

}  // namespace hrx
