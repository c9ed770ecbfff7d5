// The accumulator takes a few products at a time, each generation in its own way. Doubles hold every
// intermediate exactly, which lets the compiler work on a row of results at once.
#include "sim/wmma.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "sim/float16.h"

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
#define HRX_WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define HRX_WIDE_VECTORS
#endif

namespace hrx::sim {
namespace {

constexpr int kSize = 16;
constexpr std::uint64_t kExponentBits = 0x7ffull << 52, kSignBit = 1ull << 63;

std::uint64_t bits(double x) { return std::bit_cast<std::uint64_t>(x); }
double binade(double x) { return std::bit_cast<double>(bits(x) & kExponentBits); }
double sign_of(double x) { return std::bit_cast<double>((bits(x) & kSignBit) | bits(1.0)); }
double inverse_of_power_of_two(double x) { return std::bit_cast<double>((2046ull << 52) - bits(x)); }

// Indexed [k][row].
struct Factors {
  double value[kSize][kSize];
  double binade[kSize][kSize];  // 0 for a zero; a subnormal takes the smallest normal's
  bool finite = true;
};

// A term of a sum, and the product of its factors' binades.
struct Product {
  double value, binade;
};

constexpr double kLeastNormal = 0x1p-126;
constexpr double kNoUnit = 0x1p-400;  // below any product's, for a step of zeros

// As AMD describes it in ROCm/rocm-systems#12056. The three terms are truncated to a common unit: 2^-24 of
// the larger product's binade, or 2^-26 of the accumulator's if that is more. A term whose sign differs from
// the accumulator's enters as a one's complement, so even a zero can take one unit away. The total is rounded
// to nearest even; float32 and bfloat16 subnormals are flushed.
struct Gfx11 {
  static constexpr int kProducts = 2;
  static constexpr bool kFlushes = true;

  static double add(double sum, const Product (&terms)[kProducts]) {
    const double largest = std::max(terms[0].binade, terms[1].binade);
    const double unit = std::max(std::max(largest * 0x1p-24, binade(sum) * 0x1p-26), kNoUnit);
    const double to_units = inverse_of_power_of_two(unit) * sign_of(sum);
    const auto truncated = [&](const Product& term) {
      const double units = term.value * to_units;
      return static_cast<int>(units) + static_cast<int>(sign_of(units) * 0.5 - 0.5);
    };
    const int total = static_cast<int>(sum * to_units) + truncated(terms[0]) + truncated(terms[1]);
    const double rounded = static_cast<float>(total) * (unit * sign_of(sum));
    return std::abs(rounded) < kLeastNormal ? 0 : rounded;
  }
};

// As AMD's emulator, rocjitsu, models it from results of a gfx1201. Each pair of products is rounded down to
// 2^-24 of its larger binade and added. Both pairs and the accumulator are then rounded down to the coarser
// of those units, or to 2^-26 of the accumulator's binade, and the total to nearest even. Subnormals are
// kept, and a zero is a zero whatever its sign.
struct Gfx12 {
  static constexpr int kProducts = 4;
  static constexpr bool kFlushes = false;

  static double add(double sum, const Product (&terms)[kProducts]) {
    const auto down = [](double x, double unit) {
      return std::floor(x * inverse_of_power_of_two(unit)) * unit;
    };
    const auto unit_of_pair = [&](int first) {
      return std::max(std::max(terms[first].binade, terms[first + 1].binade) * 0x1p-24, kNoUnit);
    };
    const double low_unit = unit_of_pair(0), high_unit = unit_of_pair(2);
    const double low = down(terms[0].value, low_unit) + down(terms[1].value, low_unit);
    const double high = down(terms[2].value, high_unit) + down(terms[3].value, high_unit);
    const double unit =
        std::max(std::max(low_unit, high_unit), std::max(binade(sum), kLeastNormal) * 0x1p-26);
    // An accumulator that is less than a unit vanishes, even a negative one, unless the unit is subnormal.
    const bool vanishes = (std::abs(sum) < unit) & (unit > kLeastNormal);
    return static_cast<float>(down(vanishes ? 0 : sum, unit) + down(low, unit) + down(high, unit)) + 0.f;
  }
};

template <class Unit, bool BFloat>
void unpack(const std::uint32_t* words, int row, Factors& factors) {
  for (int k = 0; k < kSize; ++k) {
    std::uint16_t half = words[k / 2] >> k % 2 * 16;
    if (Unit::kFlushes && BFloat && (half & 0x7f80) == 0) half &= 0x8000;
    const double value = BFloat ? std::bit_cast<float>(std::uint32_t{half} << 16) : widen_float16(half);
    factors.value[k][row] = value;
    factors.binade[k][row] = value == 0 ? 0 : std::max(binade(value), BFloat ? kLeastNormal : 0x1p-14);
    factors.finite &= std::isfinite(value);
  }
}

// Unless the sums are known to stay `Finite`, Inf and NaN follow IEEE.
template <class Unit, bool Finite>
[[gnu::always_inline]] inline void multiply(const Factors& a, const Factors& b,
                                            double (&sums)[kSize][kSize]) {
  for (int first = 0; first < kSize; first += Unit::kProducts) {
    for (int row = 0; row < kSize; ++row) {
      Product left[Unit::kProducts];
      for (int k = 0; k < Unit::kProducts; ++k) left[k] = {a.value[first + k][row], a.binade[first + k][row]};
      double* __restrict sum = sums[row];
#pragma GCC unroll 1
      for (int column = 0; column < kSize; ++column) {
        Product terms[Unit::kProducts];
        double plain = sum[column];
#pragma GCC unroll 4
        for (int k = 0; k < Unit::kProducts; ++k) {
          terms[k].value = left[k].value * b.value[first + k][column];
          terms[k].binade = left[k].binade * b.binade[first + k][column];
          plain += terms[k].value;
        }
        sum[column] = Finite
                          ? Unit::add(sum[column], terms)
                          : static_cast<float>(std::isfinite(plain) ? Unit::add(sum[column], terms) : plain);
      }
    }
  }
}

HRX_WIDE_VECTORS void multiply_finite(bool gfx12, const Factors& a, const Factors& b,
                                      double (&sums)[kSize][kSize]) {
  gfx12 ? multiply<Gfx12, true>(a, b, sums) : multiply<Gfx11, true>(a, b, sums);
}

double largest_binade(const Factors& factors) {
  double largest = 0;
  for (const auto& column : factors.binade) {
    for (double value : column) largest = std::max(largest, value);
  }
  return largest;
}

// gfx12 deals a row to the two half-waves four elements at a time.
template <bool BFloat>
void unpack_halves(const std::uint32_t* low, const std::uint32_t* high, int row, Factors& factors) {
  const std::uint32_t words[] = {low[0], low[1], high[0], high[1], low[2], low[3], high[2], high[3]};
  unpack<Gfx12, BFloat>(words, row, factors);
}

}  // namespace

template <bool BFloat, int Words>
const char* wmma(void* const (&lanes)[kLanes]) {
  constexpr bool kGfx12 = Words == 4;
  using Unit = std::conditional_t<kGfx12, Gfx12, Gfx11>;
  const auto lane = [&](int index) { return *static_cast<const WmmaLane*>(lanes[index]); };
  Factors a, b;
  for (int row = 0; row < kSize; ++row) {
    const WmmaLane low = lane(row), high = lane(row + kSize);
    if constexpr (kGfx12) {
      unpack_halves<BFloat>(low.a, high.a, row, a);
      unpack_halves<BFloat>(low.b, high.b, row, b);
    } else {
      if (std::memcmp(low.a, high.a, 2 * kSize) || std::memcmp(low.b, high.b, 2 * kSize)) {
        return "a WMMA operand differs between the two half-waves";
      }
      unpack<Gfx11, BFloat>(low.a, row, a);
      unpack<Gfx11, BFloat>(low.b, row, b);
    }
  }

  double sums[kSize][kSize];
  const auto sum_of = [&](int index, int e) -> double& {
    return sums[kGfx12 ? 8 * (index / kSize) + e : 2 * e + index / kSize][index % kSize];
  };
  bool stays_finite = a.finite && b.finite && (!BFloat || largest_binade(a) * largest_binade(b) < 0x1p120);
  for (int index = 0; index < kLanes; ++index) {
    for (int e = 0; e < 8; ++e) {
      const float sum = lane(index).c[e];
      sum_of(index, e) = Unit::kFlushes && std::abs(sum) < kLeastNormal ? std::copysign(0.f, sum) : sum;
      stays_finite &= std::abs(sum) < 0x1p126f;
    }
  }
  stays_finite ? multiply_finite(kGfx12, a, b, sums) : multiply<Unit, false>(a, b, sums);
  for (int index = 0; index < kLanes; ++index) {
    for (int e = 0; e < 8; ++e) lane(index).c[e] = static_cast<float>(sum_of(index, e));
  }
  return nullptr;
}

template const char* wmma<false, 8>(void* const (&)[kLanes]);
template const char* wmma<true, 8>(void* const (&)[kLanes]);
template const char* wmma<false, 4>(void* const (&)[kLanes]);
template const char* wmma<true, 4>(void* const (&)[kLanes]);

}  // namespace hrx::sim
