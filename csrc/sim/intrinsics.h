// hip/arch/rdna_intrinsics.h, on the CPU. That file says what each of these is for.
#pragma once

#include <bit>

#include "common/tensor.h"
#include "sim/counters.h"
#include "sim/float16.h"
#include "sim/wmma.h"

#define HRX_DEVICE inline
#define HRX_INLINE_LAMBDA
#define HRX_UNROLL
#define HRX_UNROLL_BY(count)
#define HRX_NO_UNROLL
#define HRX_SIDE_PATH(name)

#define HRX_KERNEL(name, Type, resident_groups)                                                    \
  static_assert(sizeof(Type::Shared) <= 64 << 10, "gfx11 gives a workgroup 64 KiB of LDS");        \
  HRX_EXPORT const hrx::sim::Kernel name = {[](const void* params, void* shared) {                 \
                                              Type::run(*static_cast<const Type::Params*>(params), \
                                                        *static_cast<Type::Shared*>(shared));      \
                                            },                                                     \
                                            Type::kThreads, sizeof(Type::Shared), sizeof(Type::Params)};

namespace hrx {

using std::bit_cast;

inline int thread_index() { return sim::position.thread; }
inline int group_index() { return sim::position.group; }
inline void barrier(int site = __builtin_LINE()) { sim::wait_at_barrier(site); }

inline int count_bits(u32 bits) { return std::popcount(bits); }

inline u32 ballot(bool condition) {
  u32 vote = condition;
  sim::meet(
      [](void* const(&lanes)[sim::kLanes]) -> const char* {
        u32 votes = 0;
        for (int lane = 0; lane < sim::kLanes; ++lane) votes |= *static_cast<u32*>(lanes[lane]) << lane;
        for (void* lane : lanes) *static_cast<u32*>(lane) = votes;
        return nullptr;
      },
      &vote);
  return vote;
}

inline int wave_uniform(int value) { return value; }
inline int pinned(int value) { return value; }
inline int pinned_uniform(int value) { return value; }
template <class Params>
inline const Params& reread(const Params& params) {
  return params;
}
inline void settle(float (&)[8]) {}
inline void settle(float&) {}
inline void drain_lds_loads() {}
inline void schedule_boundary() {}

#if defined(HRX_SIMULATE_GFX12)
constexpr sim::Access kRead = sim::Access::read;
#else
constexpr sim::Access kRead = sim::Access::gfx11_read;
#endif

template <class T>
T load_whole(const T& from, sim::Site site = sim::Site::current()) {
  static_assert(sizeof(T) <= 16);
  if (sim::counting) sim::record(&from, sizeof(T), kRead, site);
  return from;
}
template <class T>
void store_whole(T& to, const T& value, sim::Site site = sim::Site::current()) {
  static_assert(sizeof(T) <= 16);
  if (sim::counting) sim::record(&to, sizeof(T), sim::Access::write, site);
  to = value;
}
template <int Words>
void load_unaligned(u32* words, const char* address, sim::Site site = sim::Site::current()) {
  if (sim::counting) sim::record(address, 4 * Words, kRead, site);
  __builtin_memcpy(words, address, 4 * Words);
}

template <int Mask>
u32 shuffle_xor(u32 value) {
  sim::meet(
      [](void* const(&lanes)[sim::kLanes]) -> const char* {
        u32 before[sim::kLanes];
        for (int lane = 0; lane < sim::kLanes; ++lane) before[lane] = *static_cast<u32*>(lanes[lane]);
        for (int lane = 0; lane < sim::kLanes; ++lane) *static_cast<u32*>(lanes[lane]) = before[lane ^ Mask];
        return nullptr;
      },
      &value);
  return value;
}

// The hardware's transcendental instructions flush subnormals on the way in and out.
inline float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
inline float exp2_fast(float x) { return flushed(__builtin_exp2f(x)); }
inline float log2_fast(float x) { return __builtin_log2f(flushed(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float square_root(float x) { return __builtin_sqrtf(flushed(x)); }
inline float max_number(float a, float b) { return a < b || a != a ? b : a; }
inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline float float16_to_float(u16 bits) { return sim::widen_float16(bits); }
inline u16 float_to_float16(float x) { return sim::narrow_float16(x); }
inline u32 truncate_to_float16(float first, float second) {
  const auto truncated = [](float x) -> u32 {
    const u16 nearest = float_to_float16(x);
    return nearest - (__builtin_fabsf(float16_to_float(nearest)) > __builtin_fabsf(x));
  };
  return truncated(first) | truncated(second) << 16;
}

inline u32 low_halves(u32 first, u32 second) { return (first & 0xffff) | second << 16; }
inline u32 high_halves(u32 first, u32 second) { return first >> 16 | (second & 0xffff0000); }

inline u32 scale_float16_pair(u32 pair, float factor) {
  const auto scaled = [&](u16 half) -> u32 { return float_to_float16(float16_to_float(half) * factor); };
  return scaled(pair) | scaled(pair >> 16) << 16;
}
inline u32 bytes_over_1024(u32 word, int first) {
  return (word >> 8 * first & 0xff) | (word >> 8 * first & 0xff00) << 8 | 0x64006400;
}
inline u32 scale_bytes_to_float16(u32 word, int first, int offset, u16 scale) {
  const auto scaled = [&](int index) -> u32 {
    return float_to_float16((static_cast<int>(word >> 8 * index & 0xff) - offset) * float16_to_float(scale));
  };
  return scaled(first) | scaled(first + 1) << 16;
}
inline u32 bytes_times_256(u32 first, int first_byte, u32 second, int second_byte) {
  return (first >> 8 * first_byte & 0xff) << 8 | second >> 8 * second_byte << 24;
}
inline u32 halve_signed_pair(u32 pair) { return (pair >> 1 & 0x7fff7fff) | (pair & 0x80008000); }

template <class Half>
u32 packed_max(u32 a, u32 b) {
  const auto larger = [](Half x, Half y) { return static_cast<u16>(x < y ? y : x); };
  return larger(a, b) | u32{larger(a >> 16, b >> 16)} << 16;
}

template <DType Type, int Count>
void wmma(const u32 (&a)[Count], const u32 (&b)[Count], float (&c)[8]) {
  sim::WmmaLane lane = {a, b, c};
  sim::meet(sim::wmma<Type == DType::bfloat16, Count>, &lane);
}

}  // namespace hrx
