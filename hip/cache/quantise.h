// Encodes runs in the 8-bit and 4-bit cache formats. Four neighbouring lanes hold the runs of one ggml block,
// and the whole wave must take part. Divisions are exact ones, since the bytes must equal ggml's.
#pragma once

#include "common/elements.h"

namespace hrx::cache {

constexpr int kBlockRuns = kBlockChannels / kChunkSize;

// One byte for each channel of a run, the first in the lowest bits.
template <class Encode>
HRX_DEVICE u64 encode_run(const Run& run, const Encode& encode) {
  u64 bytes = 0;
  HRX_UNROLL
  for (int i = 0; i < kChunkSize; ++i) bytes |= u64{static_cast<u8>(encode(run.value[i]))} << 8 * i;
  return bytes;
}

// To nearest even, saturating.
HRX_DEVICE u32 float_to_e4m3(float x) {
  const u32 sign = bit_cast<u32>(x) >> 31 << 7;
  if (x != x) return sign | 0x7f;
  const float size = lesser(magnitude(x), 448.f);
  // Adding 2^14 rounds to a multiple of 2^-9, the subnormals' step.
  if (size < 0x1p-6f) return sign | (bit_cast<u32>(size + 0x1p14f) & 15);
  const u32 bits = bit_cast<u32>(size);
  return sign | (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

// Compares bits, so that NaN beats every number and shows in the block's scale.
HRX_DEVICE float first_largest(float earlier, float later) {
  return bit_cast<u32>(magnitude(later)) > bit_cast<u32>(magnitude(earlier)) ? later : earlier;
}

template <int Mask>
HRX_DEVICE float first_largest_of_lanes(float own) {
  const float other = lane_xor<Mask>(own);
  return lane_index() & Mask ? first_largest(other, own) : first_largest(own, other);
}

// The block's first value of the greatest magnitude, with its sign.
HRX_DEVICE float block_extreme(const Run& run) {
  float extreme = run.value[0];
  HRX_UNROLL
  for (int i = 1; i < kChunkSize; ++i) extreme = first_largest(extreme, run.value[i]);
  return first_largest_of_lanes<2>(first_largest_of_lanes<1>(extreme));
}

// Inf and NaN give 0. They arise only where the stored scale is 0 or not finite, so the code is moot.
HRX_DEVICE int truncated(float x) { return magnitude(x) <= 256 ? static_cast<int>(x) : 0; }

struct BlockPart {
  float scale;
  u64 codes;
};

HRX_DEVICE BlockPart encode_q8_0(const Run& run) {
  const float scale = magnitude(block_extreme(run)) / 127, inverse = scale == 0 ? 0 : 1 / scale;
  return {scale, encode_run(run, [&](float x) HRX_INLINE_LAMBDA {
            // Ties go away from zero. Adding 0.5 first would also round up the float just below a half.
            const float steps = x * inverse;
            const int whole = truncated(steps);
            return whole + truncated(2 * (steps - whole));
          })};
}

// Byte i of a block holds channels i and i + 16, so only the block's first two lanes get codes to store.
HRX_DEVICE BlockPart encode_q4_0(const Run& run) {
  const float scale = block_extreme(run) / -8, inverse = scale == 0 ? 0 : 1 / scale;
  const u64 own =
      encode_run(run, [&](float x) HRX_INLINE_LAMBDA { return lesser(truncated(x * inverse + 8.5f), 15); });
  const u64 other = shuffle_xor<2>(static_cast<u32>(own)) | u64{shuffle_xor<2>(static_cast<u32>(own >> 32))}
                                                                << 32;
  return {scale, own | other << 4};
}

}  // namespace hrx::cache
