// The instructions that gfx11.h and gfx12.h are written in. The simulator replaces this file and nothing
// else.
#pragma once

#include "common/tensor.h"

#define HRX_DEVICE __attribute__((device, always_inline)) inline
#define HRX_INLINE_LAMBDA __attribute__((always_inline))
#define HRX_PRAGMA(text) _Pragma(#text)
#define HRX_UNROLL HRX_PRAGMA(unroll)
#define HRX_UNROLL_BY(count) HRX_PRAGMA(unroll count)
#define HRX_NO_UNROLL HRX_PRAGMA(nounroll)

// Put first in a branch that only some turns of a hot loop take. It costs nothing: it leaves a comment in the
// listing, and `hrx isa` counts the branch only for the paths that name it.
#define HRX_SIDE_PATH(name) asm volatile("; side path: " name)

#define HRX_KERNEL(name, Kernel, resident_groups)                                                          \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(Kernel::kThreads, Kernel::kThreads))) void \
  name(const Kernel::Params params) {                                                                      \
    __attribute__((shared)) Kernel::Shared shared;                                                         \
    Kernel::run(params, shared);                                                                           \
  }

namespace hrx {

template <class To, class From>
HRX_DEVICE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

HRX_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
HRX_DEVICE int group_index() { return __builtin_amdgcn_workgroup_id_x(); }

#if defined(__GFX12__)
__attribute__((device)) void wait_for_lds_until(u16 pending) __asm("llvm.amdgcn.s.wait.dscnt");
HRX_DEVICE void wait_for_lds() { wait_for_lds_until(0); }
#else
HRX_DEVICE void wait_for_lds() { __builtin_amdgcn_s_waitcnt(0xfc07); }  // lgkmcnt(0)
#endif

// Orders LDS only, so global loads stay in flight across it. The wait is spelt out, since clang 22 has
// dropped the fence's own after an inner loop that stores to LDS.
HRX_DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  wait_for_lds();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// Ends a branch whose lanes may all skip the use of an LDS or scalar load. The compiler would otherwise wait
// for that load after the branch, and so also for the loads that the loop has started by then.
HRX_DEVICE void drain_lds_loads() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local"); }

HRX_DEVICE u32 ballot(bool condition) { return __builtin_amdgcn_ballot_w32(condition); }
HRX_DEVICE int count_bits(u32 bits) { return __builtin_popcount(bits); }

// Moves a value that all lanes share into a scalar register.
HRX_DEVICE int wave_uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// Keeps what is computed from `value` from being hoisted out of a rare branch into long-lived registers.
HRX_DEVICE int pinned(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

// The same, for a value that all lanes share.
HRX_DEVICE int pinned_uniform(int value) {
  value = wave_uniform(value);
  asm volatile("" : "+s"(value));
  return value;
}

// The kernel's own arguments, to be read again where they are used. Otherwise every field that a rare
// branch needs is loaded at entry and holds a scalar register throughout.
template <class Params>
HRX_DEVICE const Params& reread(const Params&) {
  auto* arguments = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(arguments));
  return *(const Params*)arguments;
}

// Makes the products behind a tile happen here. The compiler would otherwise sink them to their first use
// and keep all their operands alive until then.
HRX_DEVICE void settle(float (&tile)[8]) {
  using Sums = float __attribute__((ext_vector_type(8)));
  Sums sums = {tile[0], tile[1], tile[2], tile[3], tile[4], tile[5], tile[6], tile[7]};
  asm volatile("" : "+v"(sums));
  HRX_UNROLL
  for (int e = 0; e < 8; ++e) tile[e] = sums[e];
}

HRX_DEVICE void settle(float& sum) { asm volatile("" : "+v"(sum)); }

// Keeps the compiler from moving instructions across this point, which bounds the operands in flight.
HRX_DEVICE void schedule_boundary() { __builtin_amdgcn_sched_barrier(0); }

// One access of up to 16 bytes, which the compiler will not split and the simulator can count.
using FourWords = u32 __attribute__((ext_vector_type(4)));
template <class T>
HRX_DEVICE T load_whole(const T& from) {
  if constexpr (alignof(T) == 16) return bit_cast<T>(*reinterpret_cast<const FourWords*>(&from));
  return from;
}
template <class T>
HRX_DEVICE void store_whole(T& to, const T& value) {
  if constexpr (alignof(T) == 16) {
    *reinterpret_cast<FourWords*>(&to) = bit_cast<FourWords>(value);
  } else {
    to = value;
  }
}

// The same, from global memory that is aligned to only two bytes.
template <int Words>
HRX_DEVICE void load_unaligned(u32* words, const char* address) {
  typedef u32 Loose __attribute__((ext_vector_type(Words), aligned(2)));
  const Loose loaded = *reinterpret_cast<const Loose*>(address);
  HRX_UNROLL
  for (int i = 0; i < Words; ++i) words[i] = loaded[i];
}

template <int Mask>
HRX_DEVICE u32 shuffle_xor(u32 value) {
  static_assert(Mask <= 16);
  constexpr int kRowXmask = 0x160;
  if constexpr (Mask == 16) {
    return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, true);
  } else {
    return __builtin_amdgcn_update_dpp(0u, value, kRowXmask | Mask, 0xf, 0xf, true);
  }
}

HRX_DEVICE float exp2_fast(float x) { return __builtin_amdgcn_exp2f(x); }
HRX_DEVICE float log2_fast(float x) { return __builtin_amdgcn_logf(x); }
HRX_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
HRX_DEVICE float square_root(float x) { return __builtin_amdgcn_sqrtf(x); }
HRX_DEVICE float max_number(float a, float b) { return __builtin_fmaxf(a, b); }
HRX_DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

HRX_DEVICE float float16_to_float(u16 bits) { return bit_cast<_Float16>(bits); }
HRX_DEVICE u16 float_to_float16(float x) { return bit_cast<u16>(static_cast<_Float16>(x)); }
HRX_DEVICE u32 truncate_to_float16(float first, float second) {
  return bit_cast<u32>(__builtin_amdgcn_cvt_pkrtz(first, second));
}

// The low, or the high, 16 bits of `first` then those of `second`.
HRX_DEVICE u32 low_halves(u32 first, u32 second) { return __builtin_amdgcn_perm(second, first, 0x05040100); }
HRX_DEVICE u32 high_halves(u32 first, u32 second) { return __builtin_amdgcn_perm(second, first, 0x07060302); }

HRX_DEVICE u32 scale_float16_pair(u32 pair, float factor) {
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(bit_cast<Pair>(pair) * static_cast<_Float16>(factor));
}

// Bytes `first` and `first + 1` of a word, each plus 1024, in float16.
HRX_DEVICE u32 bytes_over_1024(u32 word, int first) {
  return __builtin_amdgcn_perm(0x64646464, word, 0x04010400 + first * 0x00010001);
}

// Those bytes less `offset`, times the float16 `scale`, rounded once.
HRX_DEVICE u32 scale_bytes_to_float16(u32 word, int first, int offset, u16 scale) {
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  const Pair biased = bit_cast<Pair>(bytes_over_1024(word, first));
  return bit_cast<u32>((biased - static_cast<_Float16>(1024 + offset)) * bit_cast<_Float16>(scale));
}

// One byte of each word, times 256, in 16 bits.
HRX_DEVICE u32 bytes_times_256(u32 first, int first_byte, u32 second, int second_byte) {
  return __builtin_amdgcn_perm(second, first, 0x040c000c + (first_byte << 8) + (second_byte << 24));
}

HRX_DEVICE u32 halve_signed_pair(u32 pair) {
  using Pair = short __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(bit_cast<Pair>(pair) >> 1);
}

// The greater of each 16-bit half, compared as `Half`.
template <class Half>
HRX_DEVICE u32 packed_max(u32 a, u32 b) {
  using Pair = Half __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(__builtin_elementwise_max(bit_cast<Pair>(a), bit_cast<Pair>(b)));
}

// Operands have 8 words on gfx11 and 4 on gfx12.
template <DType Type, int Count>
HRX_DEVICE void wmma(const u32 (&a)[Count], const u32 (&b)[Count], float (&c)[8]) {
#if defined(__GFX12__)
#define HRX_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32_gfx12
#else
#define HRX_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32
#endif
  using Words = u32 __attribute__((ext_vector_type(Count)));
  using Sums = float __attribute__((ext_vector_type(8)));
  using Halves = _Float16 __attribute__((ext_vector_type(2 * Count)));
  using Shorts = short __attribute__((ext_vector_type(2 * Count)));
  Words left, right;
  HRX_UNROLL
  for (int i = 0; i < Count; ++i) left[i] = a[i], right[i] = b[i];
  Sums sums = {c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]};
  if constexpr (Type == DType::float16) {
    sums = HRX_WMMA(f16)(bit_cast<Halves>(left), bit_cast<Halves>(right), sums);
  } else {
    sums = HRX_WMMA(bf16)(bit_cast<Shorts>(left), bit_cast<Shorts>(right), sums);
  }
#undef HRX_WMMA
  HRX_UNROLL
  for (int e = 0; e < 8; ++e) c[e] = sums[e];
}

}  // namespace hrx
