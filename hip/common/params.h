// Arguments of the kernels that every family uses.
#pragma once

#include "common/tensor.h"

namespace hrx {

constexpr int kCopyRank = 5;

struct CopyParams {
  Tensor<kCopyRank> source;
  Tensor<kCopyRank> destination;
  int element_bytes;
  int word_bytes;  // the widest access, up to element_bytes, that both sides' alignment allows
};

struct InlineBytes {
  u8 byte[2048];
};

struct UploadParams {
  Tensor<1> destination;
  int first_byte;
  int byte_count;
  InlineBytes source;
};

}  // namespace hrx
