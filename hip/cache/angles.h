// The angle by which rope turns each pair. It is float64 until whole quarter turns are taken off: a float32
// angle has steps of 0.008 radians at position 100,000.
#pragma once

#include "cache/params.h"
#include "common/elements.h"

namespace hrx::cache {

struct Rotation {
  float cosine, sine;

  HRX_DEVICE void apply(float& first, float& second, float scale) const {
    const float turned_first = fused(first, cosine, -second * sine);
    second = fused(first, sine, second * cosine) * scale;
    first = turned_first * scale;
  }
};

HRX_DEVICE Rotation rotation_by(double radians) {
  constexpr double kQuarterTurn = 1.5707963267948966;
  constexpr double kRounder = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  const double quarters = radians * (1 / kQuarterTurn), rounded = quarters + kRounder;
  const u32 quadrant = static_cast<u32>(bit_cast<u64>(rounded));
  const float x = static_cast<float>((quarters - (rounded - kRounder)) * kQuarterTurn), square = x * x;

  // Taylor series, whose next terms are under 2e-9 within an eighth of a turn.
  float sine = fused(square, 1.f / 362880, -1.f / 5040);
  sine = fused(square, fused(square, sine, 1.f / 120), -1.f / 6);
  sine = fused(x * square, sine, x);
  float cosine = fused(square, fused(square, -1.f / 3628800, 1.f / 40320), -1.f / 720);
  cosine = fused(square, fused(square, fused(square, cosine, 1.f / 24), -0.5f), 1);

  const float sign = quadrant & 2 ? -1 : 1;
  return {sign * (quadrant & 1 ? -sine : cosine), sign * (quadrant & 1 ? cosine : sine)};
}

HRX_DEVICE double integer_power(double base, int exponent) {
  double power = 1;
  for (; exponent; exponent >>= 1, base *= base) power *= exponent & 1 ? base : 1;
  return power;
}

HRX_DEVICE double pair_angle(const RopeParams& p, int batch, int token, int pair) {
  const SectionMode mode = static_cast<SectionMode>(p.section_mode);
  int axis = 0, pair_in_section = pair;
  if (mode == SectionMode::cyclic) {
    axis = pair % p.sections;
    if (pair / p.sections >= p.section_pairs[axis]) axis = 0;
  } else {
    while (pair_in_section >= p.section_pairs[axis]) pair_in_section -= p.section_pairs[axis++];
  }

  double frequency;
  if (!p.inv_freq.data) {
    const u64 ratio = u64{static_cast<u32>(p.ratio_high[axis])} << 32 | static_cast<u32>(p.ratio_low[axis]);
    frequency = integer_power(bit_cast<double>(ratio), mode == SectionMode::axial ? pair_in_section : pair);
  } else if (p.inv_freq.dtype == DType::float64) {
    frequency = at<double>(locate(p.inv_freq, pair));
  } else {
    frequency = load_float(p.inv_freq, pair);
  }
  return static_cast<double>(load_integer(p.positions, axis, batch, token)) *
         (p.backwards ? -frequency : frequency);
}

}  // namespace hrx::cache
