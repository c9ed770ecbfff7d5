// Scalar functions and reductions over lanes, built on the target's intrinsics.
#pragma once

#include "arch/arch.h"

namespace hrx {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

HRX_DEVICE float magnitude(float x) { return __builtin_fabsf(x); }
HRX_DEVICE float exp_fast(float x) { return exp2_fast(x * kLog2E); }
HRX_DEVICE float log_fast(float x) { return log2_fast(x) * kLn2; }
HRX_DEVICE float sigmoid(float x) { return reciprocal(1 + exp_fast(-x)); }

HRX_DEVICE float tanh_fast(float x) {
  // The exponential form cancels near zero, where a large softcap would magnify its error.
  const float square = x * x;
  const float series = x * fused(square, fused(square, 2.f / 15, -1.f / 3), 1);
  const float exponential = 1 - 2 * reciprocal(1 + exp2_fast(2 * kLog2E * x));
  return square < 0.01f ? series : exponential;
}

// 2 to the power of `exponent`, for -126 to 127.
HRX_DEVICE float power_of_two(int exponent) {
  return bit_cast<float>(static_cast<u32>(exponent + 127) << 23);
}
// floor(log2 |x|); -127 for zero and 128 for Inf and NaN.
HRX_DEVICE int exponent_of(float x) { return static_cast<int>(bit_cast<u32>(x) >> 23 & 255) - 127; }

template <int Mask>
HRX_DEVICE float lane_xor(float x) {
  return bit_cast<float>(shuffle_xor<Mask>(bit_cast<u32>(x)));
}

// Over each aligned run of `Lanes` lanes; all of them get the result.
template <int Lanes>
HRX_DEVICE float lanes_max(float x) {
  if constexpr (Lanes > 1) x = lanes_max<Lanes / 2>(max_number(x, lane_xor<Lanes / 2>(x)));
  return x;
}
template <int Lanes>
HRX_DEVICE float lanes_sum(float x) {
  if constexpr (Lanes > 1) x = lanes_sum<Lanes / 2>(x + lane_xor<Lanes / 2>(x));
  return x;
}

template <class T>
struct LaneSums {
  T before;  // over the lower lanes
  T total;
};

// For a type of 32 bits.
template <int Lanes = kWaveSize, class T>
HRX_DEVICE LaneSums<T> sum_over_lanes(T x) {
  if constexpr (Lanes == 1) {
    return {0, x};
  } else {
    const LaneSums<T> half = sum_over_lanes<Lanes / 2>(x);
    const T other = bit_cast<T>(shuffle_xor<Lanes / 2>(bit_cast<u32>(half.total)));
    return {half.before + (lane_index() & Lanes / 2 ? other : 0), half.total + other};
  }
}

// From the waves' totals, at one barrier. `wave_totals` in LDS is free again after the next.
template <class T, int Waves>
HRX_DEVICE LaneSums<T> sum_over_waves(const LaneSums<T>& in_wave, T (&wave_totals)[Waves]) {
  if (lane_index() == 0) wave_totals[wave_index()] = in_wave.total;
  barrier();
  LaneSums<T> sums = {in_wave.before, 0};
  HRX_UNROLL
  for (int wave = 0; wave < Waves; ++wave) {
    sums.before += wave < wave_index() ? wave_totals[wave] : 0;
    sums.total += wave_totals[wave];
  }
  return sums;
}

// In a tree of pairs, which zeros at the end leave as it is.
template <int Count>
HRX_DEVICE float tree_sum(const float* terms) {
  static_assert(Count <= 8);
  constexpr int kFirst = Count > 4 ? 4 : Count > 2 ? 2 : 1;
  if constexpr (Count > 1) return tree_sum<kFirst>(terms) + tree_sum<Count - kFirst>(terms + kFirst);
  return *terms;
}

// Over the lanes of a wave that lie a multiple of `Stride` apart; all of them get the result.
template <int Stride, class Join>
HRX_DEVICE float across_lanes(float x, const Join& join) {
  if constexpr (Stride < kWaveSize) x = across_lanes<2 * Stride>(join(x, lane_xor<Stride>(x)), join);
  return x;
}

}  // namespace hrx
