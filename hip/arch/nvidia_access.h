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
// ptxas then knows that the lanes agree, and keeps what follows from it out of their registers.
HRX_DEVICE int agreed(int value) { return __shfl_sync(kAllLanes, value, 0); }
// The same for a loop's invariant, which ptxas would otherwise compute again in each turn.
HRX_DEVICE int invariant(int value) { return agreed(value ^ threadIdx.x % 32); }
// On sm_90, each use of the workgroup's LDS would wait for the special register that locates it.
template <class T>
HRX_DEVICE T& invariant_lds(T& lds) {
  return *static_cast<T*>(__cvta_shared_to_generic(static_cast<u32>(invariant(shared_address(&lds)))));
}
HRX_DEVICE void drain_lds_loads() {}
HRX_DEVICE void settle(float&) {}

HRX_DEVICE float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// A byte in the second byte of 32768.0 adds its value, which spares a slow conversion.
constexpr float kByteBias = 32768;
HRX_DEVICE float biased_byte(u32 word, int index) {
  return bit_cast<float>(__byte_perm(word, 0x47000000, 0x7404 | index << 4));
}

template <class T>
HRX_DEVICE u32 widen_fp8_pair(u32 first, int first_byte, u32 second, int second_byte) {
  constexpr u32 kMinusZeros = 0x80008000;
  u32 pair;  // each byte under copies of its sign
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(first), "r"(second), "r"(0xc480 + first_byte * 0x11 + second_byte * 0x1100));
  if constexpr (T::dtype == DType::float16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(pair << 7 & 0xbf80bf80), "r"(pack_pair<T>(0x1p8f, 0x1p8f)), "r"(kMinusZeros));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(pair << 4 & 0x87f087f0), "r"(pack_pair<T>(0x1p120f, 0x1p120f)), "r"(kMinusZeros));
  }
  return pair;
}

HRX_DEVICE u32 scale_bytes_to_float16(u32 word, int first, int offset, u16 scale) {
  u32 pair = __byte_perm(word, 0x64646464, 0x4140 + first * 0x0101);
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"((0x6400 + offset) * 0x10001));
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scale * 0x10001u));
  return pair;
}

// Loads must be aligned here. Nothing past the end is touched.
HRX_DEVICE u64 load_loose(const char* address) {
  const bool early = reinterpret_cast<u64>(address) % 4;
  const u32* aligned = reinterpret_cast<const u32*>(address - 2 * early);
  const u32 last = early ? *reinterpret_cast<const u16*>(aligned + 2) : 0;
  return u64{__funnelshift_r(aligned[1], last, 16 * early)} << 32 |
         __funnelshift_r(aligned[0], aligned[1], 16 * early);
}

// Whole words, the two bytes that lie before or after them, and 16 if the scale is in the first word.
struct LooseBlock {
  static constexpr int kWords = 10, kHalfWord = 8, kShiftBits = 9;
  u32 raw[kWords];

  HRX_DEVICE void start(const char* address, int words) {
    const u32 early_bytes = reinterpret_cast<u64>(address) & 2;
    HRX_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i < 4 || words > 4) raw[i] = reinterpret_cast<const u32*>(address + early_bytes)[i];
    }
    raw[kHalfWord] = *reinterpret_cast<const u16*>(address + (early_bytes ? 0 : 4 * words));
    raw[kShiftBits] = 16 - 8 * early_bytes;
  }
  HRX_DEVICE u16 scale() const { return raw[kShiftBits] ? raw[0] : raw[kHalfWord]; }
  HRX_DEVICE u32 word(int index, int words) const {
    return __funnelshift_r(raw[index], raw[index + 1 < words ? index + 1 : kHalfWord], raw[kShiftBits]);
  }
};

}  // namespace hrx
