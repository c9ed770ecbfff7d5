// IEEE binary16 conversions; host compilers differ on _Float16.
#pragma once

#include <bit>
#include <cstdint>

namespace hrx::sim {

inline float widen_float16(std::uint16_t bits) {
  const std::uint32_t sign = std::uint32_t{bits} >> 15 << 31, body = bits & 0x7fff;
  const std::uint32_t wide = body >= 0x7c00  ? body << 13 | 0x7f800000
                             : body >= 0x400 ? (body << 13) + (112 << 23)
                                             : std::bit_cast<std::uint32_t>(body * 0x1p-24f);
  return std::bit_cast<float>(sign | wide);
}

inline std::uint16_t narrow_float16(float x) {
  const std::uint32_t sign = std::bit_cast<std::uint32_t>(x) >> 31 << 15;
  const std::uint32_t body = std::bit_cast<std::uint32_t>(x) & 0x7fffffff;
  const float size = std::bit_cast<float>(body);
  if (size != size) return sign | 0x7e00;
  if (size >= 65520.f) return sign | 0x7c00;
  // Adding 0.5 rounds to a multiple of 2^-24, the subnormals' step.
  if (size < 0x1p-14f) return sign | (std::bit_cast<std::uint32_t>(size + 0.5f) & 0x7ff);
  return sign | (body - (112 << 23) + 0xfff + (body >> 13 & 1)) >> 13;
}

}  // namespace hrx::sim
