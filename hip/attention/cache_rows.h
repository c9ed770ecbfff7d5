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

HRX_DEVICE float widen_fp8(u32 byte) {
  const u16 as_float16 = (byte & 0x7f) == 0x7f ? 0x7e00 : (byte & 0x7f) << 7 | (byte & 0x80) << 8;
  return float16_to_float(as_float16) * 256;
}

// `words` holds the run's 8 bytes.
HRX_DEVICE Run dequantize(CacheFormat format, int run, const u32 (&words)[2], u16 scale_bits) {
  Run values;
  if (format == CacheFormat::fp8) {
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i) values.value[i] = widen_fp8(words[i / 4] >> i % 4 * 8);
    return values;
  }
  // Levels become unsigned bytes; the fused multiply-add takes their offset off exactly.
  const bool q8 = format == CacheFormat::q8_0;
  const float scale = float16_to_float(scale_bits), offset = -scale * (kByteBias + (q8 ? 128 : 8));
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) {
    const u32 levels = q8 ? words[i / 4] ^ 0x80808080 : words[i / 4] >> run / 2 % 2 * 4 & 0x0f0f0f0f;
    values.value[i] = fused(biased_byte(levels, i % 4), scale, offset);
  }
  return values;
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
  return dequantize(format, run, {word(first), word(first + 4)}, pair(scale_byte));
}

}  // namespace hrx::attention
