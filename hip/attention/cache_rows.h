// Reads 8 channels of a K or V row in any cache format.
#pragma once

#include "common/elements.h"

namespace hrx::attention {

// That kBlockChannels take.
HRX_DEVICE int block_bytes(CacheFormat format) {
  if (format == CacheFormat::plain) return kBlockChannels * sizeof(u16);
  return format == CacheFormat::fp8    ? kBlockChannels
         : format == CacheFormat::q8_0 ? kQ8BlockBytes
                                       : kQ4BlockBytes;
}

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

// For values that are to be truncated to bfloat16: larger by what that takes on average, which leaves one
// that it holds exactly as it is. The scale keeps 16 bits, so that its offset stays exact.
HRX_DEVICE float lifted_scale(u16 bits) {
  return bit_cast<float>(bit_cast<u32>(float16_to_float(bits) * (1 + 0x1.6p-9f)) & ~0xffu);
}

template <bool Lifted = false>
HRX_DEVICE Run dequantize(CacheFormat format, int run, const RunBytes& bytes) {
  const auto& [words, scale_bits] = bytes;
  Run values;
  if (format == CacheFormat::fp8) {
    HRX_UNROLL
    for (int i = 0; i < kChunkSize; ++i) values.value[i] = widen_fp8(words[i / 4] >> i % 4 * 8);
    return values;
  }
  // The fused multiply-add takes the offset off exactly.
  const float scale = Lifted ? lifted_scale(scale_bits) : float16_to_float(scale_bits);
  const float offset = -scale * (kByteBias + level_offset(format));
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) {
    values.value[i] = fused(biased_byte(unsigned_levels(format, run, words[i / 4]), i % 4), scale, offset);
  }
  return values;
}

// Whether widen_pair takes it. Blocks become float16 two neighbours at a time.
template <class Element>
HRX_DEVICE bool widens_any_pair(CacheFormat format) {
  return format == CacheFormat::fp8 || Element::dtype == DType::bfloat16;
}

// A channel from each of two runs that lie alike in their rows, narrowed into one word.
template <class Element, bool Truncates = false>
HRX_DEVICE u32 widen_pair(CacheFormat format, int run, const RunBytes& low, int low_channel,
                          const RunBytes& high, int high_channel) {
  if (format == CacheFormat::fp8) {
    return widen_fp8_pair<Element>(low.words[low_channel / 4], low_channel % 4, high.words[high_channel / 4],
                                   high_channel % 4);
  }
  const float first = dequantize<Truncates>(format, run, low).value[low_channel];
  const float second = dequantize<Truncates>(format, run, high).value[high_channel];
  return Truncates ? high_halves(bit_cast<u32>(first), bit_cast<u32>(second))
                   : pack_pair<Element>(first, second);
}

template <class Element>
HRX_DEVICE bool may_need_care(CacheFormat format) {
  return format == CacheFormat::fp8 || Element::dtype == DType::float16;
}

// Whether it holds a NaN of fp8's, or has a scale with which it could round past the largest float16.
template <class Element>
HRX_DEVICE bool needs_care(CacheFormat format, const RunBytes& bytes) {
  // Adding 1 flips a byte's top bit only if the rest are all ones, or by a carry from such a byte.
  const auto carried = [&](int i)
                           HRX_INLINE_LAMBDA { return (bytes.words[i] + 0x01010101) ^ bytes.words[i]; };
  if (format == CacheFormat::fp8) return (carried(0) | carried(1)) & 0x80808080;
  return may_need_care<Element>(format) && magnitude(float16_to_float(bytes.scale)) > 65504 / 128;
}

// 1 in each half of a pair of 16-bit floats whose magnitude is at least that of `least`.
HRX_DEVICE u32 halves_from(u32 pair, u16 least) {
  return ((pair & 0x7fff7fff) + (0x8000 - least) * 0x10001u) >> 15 & 0x10001;
}

// Mends a widened pair, and changes no bit of one that needed no care.
template <class Element>
HRX_DEVICE void take_care(u32& pair, CacheFormat format) {
  constexpr bool kFloat16 = Element::dtype == DType::float16;
  constexpr u16 kWidenedNan = kFloat16 ? 0x5f80 : 0x43f0;  // 480, past fp8's largest number
  if (format == CacheFormat::fp8) {
    pair |= halves_from(pair, kWidenedNan) * 0x7fff;
  } else if (kFloat16) {
    pair -= halves_from(pair, 0x7c00);  // An Inf would reach rows that do not see it. A quiet NaN stays one.
  }
}

// As `dequantize`, narrowed.
template <class Element>
HRX_DEVICE void dequantize_to(Chunk& to, CacheFormat format, int run, const RunBytes& bytes, bool careful) {
  if (format == CacheFormat::fp8) {
    HRX_UNROLL
    for (int i = 0; i < 4; ++i) {
      to.word[i] = widen_fp8_pair<Element>(bytes.words[i / 2], i % 2 * 2, bytes.words[i / 2], i % 2 * 2 + 1);
      if (careful) take_care<Element>(to.word[i], format);
    }
  } else if constexpr (Element::dtype == DType::float16) {
    HRX_UNROLL
    for (int i = 0; i < 4; ++i) {
      to.word[i] = scale_bytes_to_float16(unsigned_levels(format, run, bytes.words[i / 2]), i % 2 * 2,
                                          level_offset(format), bytes.scale);
      if (careful) take_care<Element>(to.word[i], format);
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
