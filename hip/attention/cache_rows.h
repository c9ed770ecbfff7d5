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

// `pairs` holds two of the run's bytes in each word.
HRX_DEVICE Run dequantize(CacheFormat format, int run, const u32 (&pairs)[4], u16 scale_bits) {
  Run values;
  if (format == CacheFormat::fp8) {
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i) values.value[i] = widen_fp8(pairs[i / 2] >> i % 2 * 8);
    return values;
  }
  // An unsigned byte in the second byte of 32768.0 adds its value, which spares a conversion; the fused
  // multiply-add then takes the offset off exactly.
  const bool q8 = format == CacheFormat::q8_0;
  const float scale = float16_to_float(scale_bits), offset = -scale * (q8 ? 32768 + 128 : 32768 + 8);
  HRX_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 pair = q8 ? pairs[i] ^ 0x8080 : pairs[i] >> run / 2 % 2 * 4 & 0x0f0f;
    values.value[2 * i] = fused(bit_cast<float>(0x47000000 | (pair << 8 & 0xff00)), scale, offset);
    values.value[2 * i + 1] = fused(bit_cast<float>(0x47000000 | (pair & 0xff00)), scale, offset);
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
  return dequantize(format, run, {pair(first), pair(first + 2), pair(first + 4), pair(first + 6)},
                    pair(scale_byte));
}

}  // namespace hrx::attention
