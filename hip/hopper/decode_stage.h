// A wave's own buffer for one tile of K and V, and the operands that it makes of them.
//
// A product does not care in which order it takes channels. So each stage has its own order, the one that
// is cheapest to read, and says where the queries' and the results' channels lie in it.
#pragma once

#include "arch/hopper.h"
#include "common/elements.h"

namespace hrx::attention::hopper {

// A tile whose keys are all live and evenly spaced. For any other, lane i has the address of key i's row, or
// null if that is not live.
struct EvenRows {
  const char* first;
  i64 key_stride_bytes;

  HRX_DEVICE EvenRows from(u32 key) const { return {first + key * key_stride_bytes, key_stride_bytes}; }
};

template <class Element, int Keys, int Channels>
struct PlainStage {
  PanelTile<Element, Keys, Channels> k;
  PanelTile<Element, Keys, Channels, ColumnTile> v;

  static HRX_DEVICE bool takes(const EvenRows&) { return true; }

  // `tile` is k or v.
  template <class Tile>
  static HRX_DEVICE void start(Tile& tile, const EvenRows& rows, CachePolicy policy) {
    tile.start_even_rows(rows.first, rows.key_stride_bytes, policy);
  }
  template <class Tile>
  static HRX_DEVICE void start(Tile& tile, const char* own, CachePolicy policy) {
    tile.template start_rows<Keys, Channels>(0, own, Channels / kChunkSize, policy);
  }

  // The first of the two channels that this lane holds in one half of a step's operand.
  static HRX_DEVICE int query_channel(int step, int half) {
    return step * kTileSize + half * 8 + lane_index() % 4 * 2;
  }
  static HRX_DEVICE int result_channel(int tile, int column) { return tile * kTileSize + column; }

  template <class Body>
  HRX_DEVICE void for_each_key_operand(int first_key, const Body& body) const {
    HRX_UNROLL
    for (int step = 0; step < Channels / kTileSize; ++step) {
      body(step, k.right_operand(first_key, step * kTileSize));
    }
  }

  template <class Body>
  HRX_DEVICE void for_each_value_operand(int first_key, const Body& body) const {
    HRX_UNROLL
    for (int tile = 0; tile < Channels / kTileSize; ++tile) {
      body(tile, v.right_operand(first_key, tile * kTileSize));
    }
  }
};

// q8_0 rows stay as they are until they become operands. A lane takes adjacent channels of one block.
template <class Element, int Keys, int Channels>
struct alignas(kChunkBytes) Q8Stage {
  static constexpr int kRowBytes = Channels / kBlockChannels * kQ8BlockBytes;
  static constexpr int kPieceBytes = kRowBytes / 17;  // a packed row's alignment
  static_assert(Keys == kWaveSize);
  // A row's last word is read with the one after it, which must not be one that a copy is filling.
  alignas(kChunkBytes) char k[Keys][kRowBytes];
  u32 after_k;
  alignas(kChunkBytes) char v[Keys][kRowBytes];
  u32 after_v;

  static HRX_DEVICE bool takes(const EvenRows& rows) {
    return (reinterpret_cast<u64>(rows.first) | rows.key_stride_bytes) % kPieceBytes == 0;
  }

  // Half a wave takes the first 16 pieces of a row, and the row's own lane the last. There is no policy,
  // since neighbouring heads share the lines at a row's ends.
  static HRX_DEVICE void start(char (&rows)[Keys][kRowBytes], const EvenRows& even, CachePolicy) {
    const char* source = even.from(first_row()).first + first_byte();
    HRX_UNROLL
    for (int row = 0; row < Keys; row += 2, source += 2 * even.key_stride_bytes) {
      copy(rows[first_row() + row][first_byte()], source, true);
    }
    copy(rows[lane_index()][kLastByte], even.from(lane_index()).first + kLastByte, true);
  }

  static HRX_DEVICE void start(char (&rows)[Keys][kRowBytes], const char* own, CachePolicy) {
    if (HRX_RARELY(wave_any(reinterpret_cast<u64>(own) % kPieceBytes))) {
      // A view may be aligned to no more than a block is.
      HRX_NO_UNROLL
      for (int byte = 0; byte < kRowBytes; byte += 2)
        at<u16>(&rows[lane_index()][byte]) = own ? at<u16>(own + byte) : 0;
      return;
    }
    HRX_UNROLL
    for (int row = 0; row < Keys; row += 2) {
      const char* source = from_lane(own, first_row() + row);
      copy(rows[first_row() + row][first_byte()], source + first_byte(), source);
    }
    copy(rows[lane_index()][kLastByte], own + kLastByte, own);
  }

  static HRX_DEVICE int query_channel(int step, int half) {
    return lane_index() % 4 * (Channels / 4) + step * 4 + half * 2;
  }
  static HRX_DEVICE int result_channel(int tile, int column) {
    return column % 8 * (Channels / 8) + tile * 2 + column / 8;
  }

  template <class Body>
  HRX_DEVICE void for_each_key_operand(int first_key, const Body& body) const {
    const int key = first_key + lane_index() / 4, part = lane_index() % 4;
    const Levels<Channels / 4> rows[2] = {{k[key], part}, {k[key + 8], part}};
    HRX_UNROLL
    for (int step = 0; step < Channels / kTileSize; ++step) {
      Operand<Element> operand;
      HRX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int channel = step * 4 + i % 2 * 2;
        operand.word[i] = pack_pair_saturating<Element>(rows[i / 2][channel], rows[i / 2][channel + 1]);
      }
      body(step, operand);
    }
  }

  template <class Body>
  HRX_DEVICE void for_each_value_operand(int first_key, const Body& body) const {
    const int key = first_key + lane_index() % 4 * 2, part = lane_index() / 4;
    const Levels<Channels / 8> rows[4] = {
        {v[key], part}, {v[key + 1], part}, {v[key + 8], part}, {v[key + 9], part}};
    HRX_UNROLL
    for (int tile = 0; tile < Channels / kTileSize; ++tile) {
      Operand<Element> operand;
      HRX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int channel = tile * 2 + i / 2;
        operand.word[i] =
            pack_pair_saturating<Element>(rows[i % 2 * 2][channel], rows[i % 2 * 2 + 1][channel]);
      }
      body(tile, operand);
    }
  }

 private:
  // The `part`th `Count` channels of a row.
  template <int Count>
  struct Levels {
    u32 words[Count / 4];
    float scale, offset;

    HRX_DEVICE Levels(const char* row, int part) {
      const u32 channel = part * Count, block_byte = channel / kBlockChannels * kQ8BlockBytes;
      const u32 first_byte = block_byte + 2 + channel % kBlockChannels;
      const u32* aligned = reinterpret_cast<const u32*>(row + first_byte / 4 * 4);
      HRX_UNROLL
      for (int i = 0; i < Count / 4; ++i) {
        words[i] = __funnelshift_r(aligned[i], aligned[i + 1], first_byte * 8) ^ 0x80808080;
      }
      scale = float16_to_float(at<u16>(row + block_byte));
      offset = -scale * (kByteBias + 128);
    }

    HRX_DEVICE float operator[](int channel) const {
      return fused(biased_byte(words[channel / 4], channel % 4), scale, offset);
    }
  };

  static constexpr int kLastByte = 16 * kPieceBytes;
  static HRX_DEVICE int first_row() { return lane_index() / 16; }
  static HRX_DEVICE int first_byte() { return lane_index() % 16 * kPieceBytes; }
  static HRX_DEVICE void copy(char& destination, const char* source, bool live) {
    copy_piece_async<kPieceBytes>(shared_address(&destination), source, live);
  }
};

}  // namespace hrx::attention::hopper
