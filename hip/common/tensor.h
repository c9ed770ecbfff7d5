// Types that cross from the host into a kernel. Header-free, so that gfx11 builds need no SDK.
#pragma once

namespace hrx {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

enum class DType : int {
  float16,
  bfloat16,
  float32,
  float64,
  int32,
  int64,
  boolean,
  uint8,
  float8_e4m3fn,
  other
};

// How a cache stores a row. The block formats are ggml's: 32 channels after one float16 scale.
enum class CacheFormat : int { plain, q8_0, q4_0, fp8 };
constexpr int kBlockChannels = 32;
constexpr int kQ8BlockBytes = 34, kQ4BlockBytes = 18;

// An array as a kernel sees it. `data` is null for an argument that was not given. An axis of extent 1
// has stride 0, so it broadcasts.
template <int Rank>
struct Tensor {
  char* data;
  i64 stride_bytes[Rank];
  int extent[Rank];
  DType dtype;
};

// The axes of q, k, v and results. Arrays with a value for each head stop after kHead.
enum Axis { kBatch, kToken, kHead, kChannel };

}  // namespace hrx
