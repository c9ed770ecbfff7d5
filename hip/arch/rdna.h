// What gfx11 and gfx12 have in common before their lane layouts. On both, the operands of WMMA are swapped,
// so that lanes i and i + 16 own one row of C, 8 adjacent columns each, and softmax needs one exchange.
#pragma once

#if defined(HRX_SIMULATOR)
#include "sim/intrinsics.h"
#else
#include "arch/rdna_intrinsics.h"
#endif

#include "arch/base.h"

namespace hrx {

constexpr int kRowSlots = 1;

// A value that all lanes share. They call this together.
HRX_DEVICE int agreed(int value) { return wave_uniform(value); }
HRX_DEVICE int invariant(int value) { return wave_uniform(value); }
// One that differs between lanes, to be kept through a loop.
HRX_DEVICE int kept(int value) { return value; }
template <class T>
HRX_DEVICE T& invariant_lds(T& lds) {
  return lds;
}

// NaN stays NaN, so that a spoilt value does not pass for a low one.
HRX_DEVICE float relu(float x) { return x < 0 ? 0 : x; }

// Kernels of one stream never overlap here.
HRX_DEVICE void allow_next_kernel() {}
HRX_DEVICE void wait_for_previous_kernel() {}

HRX_DEVICE int half_wave(u32 lane) { return lane / 16; }
HRX_DEVICE constexpr int row_slot(int) { return 0; }
HRX_DEVICE int accumulator_column(int lane, int element) { return half_wave(lane) * 8 + element; }

HRX_DEVICE float other_half(float x) { return bit_cast<float>(shuffle_xor<16>(bit_cast<u32>(x))); }
HRX_DEVICE float row_max(float x) { return max_number(x, other_half(x)); }
HRX_DEVICE float row_sum(float x) { return x + other_half(x); }

HRX_DEVICE u16 float_to_bfloat16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? u16{0x7fc0} : static_cast<u16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <class T>
HRX_DEVICE u32 pack_pair(float first, float second) {
  if constexpr (T::dtype == DType::float16) {
    return float_to_float16(first) | u32{float_to_float16(second)} << 16;
  } else {
    // There is no bfloat16 conversion; rounding ties away from zero costs a third of ties to even.
    return high_halves(bit_cast<u32>(first) + 0x8000, bit_cast<u32>(second) + 0x8000);
  }
}

// Clang lays a branch's ways end to end, so what one of them needs holds its registers through the others.
constexpr bool kWaysKeepEachOthersRegisters = true;

// It takes one instruction for a pair, and rounding takes three.
constexpr bool kTruncatingIsCheaper = true;
template <class T>
HRX_DEVICE u32 truncate_pair(float first, float second) {
  if constexpr (T::dtype == DType::float16) return truncate_to_float16(first, second);
  return high_halves(bit_cast<u32>(first), bit_cast<u32>(second));
}

template <class T>
HRX_DEVICE u32 pack_pair_to_even(float first, float second) {
  if constexpr (T::dtype == DType::float16) return pack_pair<T>(first, second);
  return float_to_bfloat16(first) | u32{float_to_bfloat16(second)} << 16;
}

// One fp8 byte of each word, neither of them NaN. Its bits need only move to the low end of a wider exponent.
template <class T>
HRX_DEVICE u32 widen_fp8_pair(u32 first, int first_byte, u32 second, int second_byte) {
  const auto over_256 = [](u32 high_bytes)
                            HRX_INLINE_LAMBDA { return halve_signed_pair(high_bytes) & 0xbf80bf80; };
  if constexpr (T::dtype == DType::float16)
    return scale_float16_pair(over_256(bytes_times_256(first, first_byte, second, second_byte)), 256);
  // A fused multiply-add widens its operands for nothing, and a plain product would not. The factor is
  // pinned, or it would hold a scalar register throughout.
  const float more = bit_cast<float>(pinned_uniform(bit_cast<int>(255.f)));
  const auto widen = [&](u32 word, int byte) HRX_INLINE_LAMBDA {
    const float x = float16_to_float(over_256(byte % 2 ? word : word << 8) >> byte / 2 * 16);
    return fused(x, more, x);
  };
  return truncate_pair<T>(widen(first, first_byte), widen(second, second_byte));
}

// A lane's 8 values of one row are adjacent already.
HRX_DEVICE void gather_run(u32 (&)[4]) {}
HRX_DEVICE int run_column(int lane) { return accumulator_column(lane, 0); }

// One byte of a word as a float, plus kByteBias. A fused multiply-add widens its factor for nothing.
constexpr float kByteBias = 1024;
HRX_DEVICE float biased_byte(u32 word, int index) {
  return float16_to_float(bytes_over_1024(word, index / 2 * 2) >> index % 2 * 16);
}

// Eight bytes from an address that is aligned to only two. Global loads need no alignment here.
HRX_DEVICE u64 load_loose(const char* address) {
  u32 words[2];
  load_unaligned<2>(words, address);
  return u64{words[1]} << 32 | words[0];
}

// Calls `start_all(wide)`. Where loads must be aligned, rows of some alignments allow wider ones.
template <class StartAll>
HRX_DEVICE void choose_loose_loads(u32 /* row_alignment */, const StartAll& start_all) {
  start_all(true);
}

// A block's 16-bit scale and `Words` of its levels, from such an address. start() does not wait for them.
template <int Words>
struct LooseBlock {
  u32 raw[Words + 1];

  // Of 8 words, it may read only 4.
  HRX_DEVICE void start(const SourceRow& row, u32 scale_bytes, u32 skipped_bytes, int words,
                        bool /* wide */) {
    // A load into half a register would be waited for at once.
    load_unaligned<1>(raw + Words, row.address(scale_bytes));
    const char* levels = row.address(scale_bytes + skipped_bytes) + sizeof(u16);
    load_unaligned<lesser(Words, 4)>(raw, levels);
    if constexpr (Words > 4)
      if (words > 4) load_unaligned<4>(raw + 4, levels + kChunkBytes);
  }
  // A scale of 0, up to four words of `first_levels`, and zeros.
  HRX_DEVICE void clear(u32 first_levels) {
    HRX_UNROLL
    for (int i = 0; i <= Words; ++i) raw[i] = i < lesser(Words, 4) ? first_levels : 0;
  }
  HRX_DEVICE u16 scale() const { return raw[Words]; }
  HRX_DEVICE u32 word(int index) const { return raw[index]; }
};

}  // namespace hrx
