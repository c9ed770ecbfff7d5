// NVIDIA's side of the accesses and hints that rdna_intrinsics.h and rdna.h explain.
#pragma once

#include "arch/nvidia_intrinsics.h"

#include "arch/base.h"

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
// And for one that differs between lanes, which would start with a wait for the thread's number.
HRX_DEVICE int kept(int value) { return __shfl_sync(kAllLanes, value, lane_index()); }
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

HRX_DEVICE u32 low_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x5410); }
HRX_DEVICE u32 high_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x7632); }

// A byte in the second byte of 32768.0 adds its value, which spares a slow conversion.
constexpr float kByteBias = 32768;
HRX_DEVICE float biased_byte(u32 word, int index) {
  // With the constant second, ptxas may load a register with the selector for each byte.
  return bit_cast<float>(__byte_perm(0x47000000, word, 0x3040 + (index << 4)));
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

template <class StartAll>
HRX_DEVICE void choose_loose_loads(u32 row_alignment, const StartAll& start_all) {
  row_alignment % sizeof(uint2) ? start_all(false) : start_all(true);
}

// Holds the aligned words that cover the block. L1 spends as long on a load of four bytes as on one of eight.
template <int Words>
struct LooseBlock {
  static_assert(Words == 8, "parts of blocks go through LooseRows");
  static constexpr int kWords = 11;
  u32 raw[kWords];

  HRX_DEVICE void start(const SourceRow& row, u32 before_bytes, u32, int words, bool wide) {
    wide ? start_wide(row, before_bytes, words) : start_narrow(row.address(before_bytes), words);
  }
  HRX_DEVICE void clear(u32 first_levels) {
    HRX_UNROLL
    for (int i = 0; i < kWords; ++i) raw[i] = i == kFlags ? kHalfFirst : i >= 1 && i <= 4 ? first_levels : 0;
  }
  HRX_DEVICE u16 scale() const {
    return __funnelshift_r(own(0), 0, raw[kFlags] & kScaleLow ? 0 : raw[kFlags]);
  }
  HRX_DEVICE u32 word(int index) const {
    return __funnelshift_rc(own(index), own(index + 1), 16 + (raw[kFlags] & kHalfFirst));
  }

 private:
  static constexpr int kFlags = kWords - 1;
  static constexpr u32 kHalfFirst = 16;  // the block has only the scale in its first word,
  static constexpr u32 kScaleLow = 64;   // and that in the low half
  static constexpr u32 kSpareWord = 32;  // its first word is raw[1]

  HRX_DEVICE u32 own(int index) const { return raw[kFlags] & kSpareWord ? raw[index + 1] : raw[index]; }

  // It reads six more bytes, which lie in the same row. L1 needs them only until the last of these loads, and
  // what L2 fetches around them is another head's, whose workgroup runs beside this one.
  HRX_DEVICE void start_wide(const SourceRow& row, u32 before_bytes, int words) {
    const u32 spare_bytes = before_bytes & 6;
    const uint2* pairs = reinterpret_cast<const uint2*>(row.address(before_bytes & ~7u));
    HRX_UNROLL
    for (int i = 0; i < 5; ++i) {
      if (i > 2 && words == 4) continue;
      asm volatile("ld.global.L1::evict_first.L2::256B.v2.u32 {%0, %1}, [%2];"
                   : "=r"(raw[2 * i]), "=r"(raw[2 * i + 1])
                   : "l"(pairs + i));
    }
    raw[kFlags] = spare_bytes * 8;
  }

  HRX_DEVICE void start_narrow(const char* address, int words) {
    const u32 odd_bytes = reinterpret_cast<u64>(address) & 2;
    const u16* halves = reinterpret_cast<const u16*>(address);
    raw[0] = halves[0];
    HRX_UNROLL
    for (int i = 0; i < 8; ++i)
      if (i < 4 || words > 4) raw[1 + i] = reinterpret_cast<const u32*>(address + odd_bytes)[i];
    if (words == 4) raw[5] = halves[8];
    raw[9] = halves[2 * words];
    raw[kFlags] = odd_bytes ? kHalfFirst | kScaleLow : kSpareWord;
  }
};

}  // namespace hrx
