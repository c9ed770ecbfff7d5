// Whether two strided views share a byte.
#pragma once

#include <cstdint>

namespace hrx {

constexpr int kMaxRank = 6;

struct View {
  char* data = nullptr;
  int rank = 0;
  int element_bytes = 0;
  std::int64_t shape[kMaxRank] = {};
  std::int64_t stride_bytes[kMaxRank] = {};

  bool empty() const;
  // The same elements at the same indices.
  bool same_as(const View& other) const;
};

// The exact question is NP-hard. `undecided` takes strides that share no structure, which slicing never
// makes.
enum class Overlap { none, some, undecided };

Overlap find_overlap(const View& a, const View& b);

// Whether two different elements of one view share a byte.
Overlap find_self_overlap(const View& view);

}  // namespace hrx
