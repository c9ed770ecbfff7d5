// NVIDIA's side of the accesses and hints that rdna_intrinsics.h and rdna.h explain.
#pragma once

#include "arch/nvidia_intrinsics.h"

#define HRX_SIDE_PATH(name)

namespace hrx {

template <class T>
HRX_DEVICE T load_whole(const T& from) {
  return from;
}
template <class T>
HRX_DEVICE void store_whole(T& to, const T& value) {
  to = value;
}

HRX_DEVICE int pinned_uniform(int value) { return value; }
HRX_DEVICE void drain_lds_loads() {}
HRX_DEVICE void settle(float&) {}

// A byte in the second byte of 32768.0 adds its value, which spares a slow conversion.
constexpr float kByteBias = 32768;
HRX_DEVICE float biased_byte(u32 word, int index) {
  return bit_cast<float>(__byte_perm(word, 0x47000000, 0x7404 | index << 4));
}

HRX_DEVICE u32 spread_bytes(u32 word, int first) { return __byte_perm(word, 0, 0x1404 + first * 0x1010); }

template <class T>
HRX_DEVICE u32 scale_pair(u32 pair, float factor) {
  constexpr u32 kMinusZeros = 0x80008000;
  if constexpr (T::dtype == DType::float16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(pack_pair<T>(factor, factor)), "r"(kMinusZeros));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(pack_pair<T>(factor, factor)), "r"(kMinusZeros));
  }
  return pair;
}

HRX_DEVICE u32 scale_bytes_to_float16(u32 word, int first, int offset, u16 scale) {
  u32 pair = __byte_perm(word, 0x64646464, 0x4140 + first * 0x0101);
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"((0x6400 + offset) * 0x10001));
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scale * 0x10001u));
  return pair;
}

// Loads must be aligned here, so this reads the words in which the bytes start, and the last two bytes apart.
// Nothing past the end is touched.
constexpr int kLooseWords = 6;
template <int Words>
HRX_DEVICE void start_loose_load(u32* held, const char* address) {
  const u32 early_bytes = reinterpret_cast<u64>(address) % 4;
  const u32* aligned = reinterpret_cast<const u32*>(address - early_bytes);
  HRX_UNROLL
  for (int i = 0; i < Words; ++i) held[i] = aligned[i];
  if (early_bytes) held[Words] = *reinterpret_cast<const u16*>(aligned + Words);
  held[kLooseWords - 1] = early_bytes * 8;
}
// For rows that are mostly aligned.
HRX_DEVICE void start_likely_aligned_load(u32* held, const char* address) {
  if (reinterpret_cast<u64>(address) % 16) return start_loose_load<4>(held, address);
  const uint4 words = *reinterpret_cast<const uint4*>(address);
  held[0] = words.x, held[1] = words.y, held[2] = words.z, held[3] = words.w;
}
HRX_DEVICE u32 loose_word(const u32* held, int index) {
  return __funnelshift_r(held[index], held[index + 1], held[kLooseWords - 1]);
}

}  // namespace hrx
