// Arguments of the kernels that fill a cache.
#pragma once

#include "common/tensor.h"

namespace hrx::cache {

constexpr int kMaxSections = 4;

// How the pairs of a row are dealt to the position axes. As in hrx_runtime/cache/rope.py.
enum class SectionMode : int { contiguous, cyclic, axial };

struct RopeParams {
  Tensor<4> x, out;     // [batch, token, head, channel]
  Tensor<3> positions;  // [axis, batch, token]
  Tensor<1> inv_freq;   // [pair], radians for each position; replaces the ratios
  // For each section, a pair's frequency over that of the pair before it: the words of a float64.
  int ratio_low[kMaxSections], ratio_high[kMaxSections];
  int section_pairs[kMaxSections];
  int sections;
  int section_mode;
  int pairs;
  int interleaved;
  float scale;
  int backwards;  // turns the other way, as the gradient does
};

struct AppendParams {
  Tensor<4> rows[2];    // K, then V: [batch, token, head, channel]
  Tensor<4> caches[2];  // [page or batch, cell, head, channel or byte]
  Tensor<2> slots;      // [batch, token]
  int formats[2];       // CacheFormat
  float scales[2];
  int key_groups;  // workgroups that take K; the rest take V
};

struct RopeAppendParams {
  RopeParams rope;  // without x and out: it turns the rows of K
  AppendParams append;
};

}  // namespace hrx::cache
