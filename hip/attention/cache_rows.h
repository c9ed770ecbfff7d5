// Reads 8 channels of a K or V row in any cache format.
#pragma once

#include "common/elements.h"

namespace hrx::attention {

// Every 8-bit and 4-bit format keeps a run in 8 adjacent bytes; the block formats add a float16 scale.
struct RunPlace {
  u32 scale_byte, first_byte;
};

HRX_DEVICE RunPlace place_run(CacheFormat format, u32 run) {
  if (format == CacheFormat::fp8) return {0, run * kChunkSize};
  const bool q8 = format == CacheFormat::q8_0;
  const u32 block_byte = run / 4 * (q8 ? kQ8BlockBytes : kQ4BlockBytes);
  // q4_0 has channels 0 to 15 in the low nibbles and 16 to 31 in the high ones.
  return {block_byte, block_byte + 2 + run % (q8 ? 4 : 2) * kChunkSize};
}

struct RunBytes {
  u32 words[2];
  u16 scale;
};

// From a packed row that is aligned to two bytes.
HRX_DEVICE RunBytes load_run_bytes(CacheFormat format, const char* row, int run) {
  const RunPlace place = place_run(format, run);
  const u64 bytes = load_loose(row + place.first_byte);
  return {{static_cast<u32>(bytes), static_cast<u32>(bytes >> 32)}, at<u16>(row + place.scale_byte)};
}

HRX_DEVICE float widen_fp8(u32 byte) {
  const u16 as_float16 = (byte & 0x7f) == 0x7f ? 0x7e00 : (byte & 0x7f) << 7 | (byte & 0x80) << 8;
  return float16_to_float(as_float16) * 256;
}

// A block format's levels as unsigned bytes, which are then too high by level_offset.
HRX_DEVICE u32 unsigned_levels(CacheFormat format, int run, u32 word) {
  return format == CacheFormat::q8_0 ? word ^ 0x80808080 : word >> run / 2 % 2 * 4 & 0x0f0f0f0f;
}
HRX_DEVICE int level_offset(CacheFormat format) { return format == CacheFormat::q8_0 ? 128 : 8; }

HRX_DEVICE Run dequantize(CacheFormat format, int run, const RunBytes& bytes) {
  const auto& [words, scale_bits] = bytes;
  Run values;
  if (format == CacheFormat::fp8) {
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i) values.value[i] = widen_fp8(words[i / 4] >> i % 4 * 8);
    return values;
  }
  // The fused multiply-add takes the offset off exactly.
  const float scale = float16_to_float(scale_bits), offset = -scale * (kByteBias + level_offset(format));
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) {
    values.value[i] = fused(biased_byte(unsigned_levels(format, run, words[i / 4]), i % 4), scale, offset);
  }
  return values;
}

// Whether it holds a NaN of fp8's, or has a scale with which it could round past the largest float16.
template <class Element>
HRX_DEVICE bool needs_care(CacheFormat format, const RunBytes& bytes) {
  // Adding 1 flips a byte's top bit only if the rest are all ones, or by a carry from such a byte.
  const auto carried = [&](int i)
                           HRX_INLINE_LAMBDA { return (bytes.words[i] + 0x01010101) ^ bytes.words[i]; };
  if (format == CacheFormat::fp8) return (carried(0) | carried(1)) & 0x80808080;
  return Element::dtype == DType::float16 && magnitude(float16_to_float(bytes.scale)) > 65504 / 128;
}

// 1 in each half of a pair of 16-bit floats whose magnitude is at least that of `least`.
HRX_DEVICE u32 halves_from(u32 pair, u16 least) {
  return ((pair & 0x7fff7fff) + (0x8000 - least) * 0x10001u) >> 15 & 0x10001;
}

// As `dequantize`, narrowed. Care that is not needed changes no bit.
template <class Element>
HRX_DEVICE void dequantize_to(Chunk& to, CacheFormat format, int run, const RunBytes& bytes, bool careful) {
  constexpr bool kFloat16 = Element::dtype == DType::float16;
  if (format == CacheFormat::fp8) {
    constexpr u16 kWidenedNan = kFloat16 ? 0x5f80 : 0x43f0;  // 480, past the largest number
    HRX_UNROLL
    for (int i = 0; i < 4; ++i) {
      u32& pair = to.word[i];
      pair = widen_fp8_pair<Element>(bytes.words[i / 2], i % 2 * 2, bytes.words[i / 2], i % 2 * 2 + 1);
      if (careful) pair |= halves_from(pair, kWidenedNan) * 0x7fff;
    }
  } else if constexpr (kFloat16) {
    HRX_UNROLL
    for (int i = 0; i < 4; ++i) {
      u32& pair = to.word[i];
      pair = scale_bytes_to_float16(unsigned_levels(format, run, bytes.words[i / 2]), i % 2 * 2,
                                    level_offset(format), bytes.scale);
      // An Inf would reach rows that do not see it. A quiet NaN stays one.
      if (careful) pair -= halves_from(pair, 0x7c00);
    }
  } else {
    const Run values = dequantize(format, run, bytes);
    HRX_UNROLL
    for (int i = 0; i < 4; ++i) to.word[i] = pack_pair<Element>(values.value[2 * i], values.value[2 * i + 1]);
  }
}

template <class Element>
HRX_DEVICE void dequantize_to(Chunk& to, CacheFormat format, int run, const RunBytes& bytes) {
  if (HRX_RARELY(needs_care<Element>(format, bytes)))
    return dequantize_to<Element>(to, format, run, bytes, true);
  dequantize_to<Element>(to, format, run, bytes, false);
}

// For any strides; channels past the row read as 0.
HRX_DEVICE Run load_cache_run(const Tensor<4>& cache, CacheFormat format, const char* row, int run) {
  if (format == CacheFormat::plain) return load_run(cache, row, run * kChunkSize);
  const auto byte = [&](int index) HRX_INLINE_LAMBDA -> u32 {
    return index < cache.extent[kChannel] ? at<u8>(row + index * cache.stride_bytes[kChannel]) : 0;
  };
  const auto pair = [&](int index) HRX_INLINE_LAMBDA { return byte(index) | byte(index + 1) << 8; };
  const auto [scale_byte, first] = place_run(format, run);
  const auto word = [&](int index) HRX_INLINE_LAMBDA { return pair(index) | pair(index + 2) << 16; };
  return dequantize(format, run, {{word(first), word(first + 4)}, static_cast<u16>(pair(scale_byte))});
}

}  // namespace hrx::attention
