// What the targets have in common. Included after the target's intrinsics.
#pragma once

#include "common/tensor.h"

namespace hrx {

constexpr int kWaveSize = 32;
constexpr int kTileSize = 16;
constexpr int kChunkSize = 8;  // elements in a 16-byte access to 16-bit data
constexpr int kChunkBytes = 16;
constexpr float kInfinity = __builtin_huge_valf();
constexpr float kFloatMax = 3.402823466e38f;

struct Float16 {
  static constexpr DType dtype = DType::float16;
};
struct BFloat16 {
  static constexpr DType dtype = DType::bfloat16;
};

struct alignas(kChunkBytes) Chunk {
  u32 word[4];
};

// Word by word: assigning the struct would be a memcpy, which can force its target out of registers.
HRX_DEVICE void copy_chunk(Chunk& to, const Chunk& from) {
  HRX_UNROLL
  for (int i = 0; i < 4; ++i) to.word[i] = from.word[i];
}

struct Accumulator {
  static constexpr int kElements = 8;
  float value[kElements];
};

template <class T>
HRX_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
HRX_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
HRX_DEVICE constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}
template <class T>
HRX_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <bool Wanted, class T>
struct Optional {
  T value;
};
template <class T>
struct Optional<false, T> {};

template <bool First, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B>
using Either = typename Choice<First, A, B>::Type;

// Moves a branch out of the common path. A short kernel spends much of its time fetching instructions.
#define HRX_RARELY(condition) __builtin_expect(static_cast<bool>(condition), false)

HRX_DEVICE int lane_index() { return thread_index() % kWaveSize; }
HRX_DEVICE int wave_index() { return wave_uniform(thread_index() / kWaveSize); }
HRX_DEVICE bool wave_any(bool condition) { return ballot(condition) != 0; }

// Where a TileCopy reads one row. A row that is not live is not read, and lands as +0.
struct SourceRow {
  const char* start;
  bool live;
  u32 own_bytes = 0;  // past `start`; where all lanes share a start, gfx11's loads add this themselves

  HRX_DEVICE const char* address(u32 ahead_bytes = 0) const { return start + (own_bytes + ahead_bytes); }
};

// A row that is to be read later. Rows are aligned to two bytes, so the lowest bit can say that it is live.
struct RowPlace {
  u64 bits;

  static HRX_DEVICE RowPlace of(const SourceRow& row, const char* origin) {
    return {static_cast<u64>(row.address() - origin) | row.live};
  }
  HRX_DEVICE bool live() const { return bits % 2; }
  HRX_DEVICE const char* address(const char* origin) const { return origin + static_cast<i64>(bits - 1); }
};

// What a TileCopy leaves in a live row's chunks past its last. Any of the row's own may cost less than zeros.
enum class Padding { zeros, finite };

// Deals Rows x Chunks of 16 bytes to the threads so that 8 neighbouring lanes read one 128-byte line.
template <int Rows, int Chunks, int Threads>
struct CopyLayout {
  static constexpr int kRowStep = Rows < Threads / 8 ? Rows : Threads / 8;
  static constexpr int kChunkStep = Threads / kRowStep;
  static constexpr int kRowPasses = Rows / kRowStep;
  static constexpr int kChunkPasses = (Chunks + kChunkStep - 1) / kChunkStep;
  static_assert(Rows % kRowStep == 0 && Threads % (8 * kRowStep) == 0 && Chunks % 8 == 0);

  static HRX_DEVICE int first_row() { return thread_index() / 8 % kRowStep; }
  static HRX_DEVICE int first_chunk() { return thread_index() / (8 * kRowStep) * 8 + thread_index() % 8; }
  static HRX_DEVICE bool in_tile(int chunk) { return Chunks % kChunkStep == 0 || chunk < Chunks; }
};

}  // namespace hrx
