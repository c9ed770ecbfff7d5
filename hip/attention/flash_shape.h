// How a workgroup of the matrix-unit kernel is cut up. The numbers come from instances.toml.
#pragma once

#include "attention/params.h"
#include "attention/tile.h"

namespace hrx::attention {

// Waves divide the work three ways: by query rows (prefill), by the keys of a tile (decode), and by
// channels (heads too large for one wave's registers).
template <class Config>
struct FlashShape {
  using Element = typename Config::Element;
  static constexpr int kHeadDim = Config::head_dim;
  static constexpr int kValueDim = Config::value_dim;
  static constexpr int kRowWaves = Config::row_waves;
  static constexpr int kKeyWaves = Config::key_waves;
  static constexpr int kChannelWaves = Config::channel_waves;
  static constexpr int kKeySteps = Config::key_steps;  // in which a wave takes its keys of a tile
  static constexpr bool kQueryInRegisters = Config::query_in_registers;
  static constexpr int kStages = Config::stages;  // K/V buffers in LDS
  static constexpr bool kQuantized = Config::quantized;
  static constexpr bool kOwnsKeys = Config::owns_keys;           // each wave; see flash_own_keys.h
  static constexpr bool kValuesInKeys = Config::values_in_keys;  // V is the first channels of K
  static constexpr bool kTakesLists = Config::takes_lists;
  static constexpr bool kReadsSummaries = Config::reads_summaries;  // of a mask
  static constexpr int kOperandsAhead = Config::operands_ahead;     // LDS loads in flight beside a product

  static constexpr int kWaves = kRowWaves * kKeyWaves * kChannelWaves;
  static constexpr int kThreads = kWaves * kWaveSize;
  static constexpr int kRows = Config::rows;
  static constexpr int kKeys = Config::keys;
  // Whether it pays to ask if a wave's rows see its keys. With one wave of rows, that is only at the ends.
  static constexpr bool kWavesMayIdle = kRowWaves > 1 || (kChannelWaves == 1 && !kOwnsKeys);
  static_assert(kThreads == Config::threads && (kKeySteps == 1 || kChannelWaves == 1));

  // LDS tiles are whole 128-byte lines wide.
  static constexpr int kKeyColumns = (kHeadDim + 63) / 64 * 64, kValueColumns = (kValueDim + 63) / 64 * 64;

  // One wave's part, in elements and in 16x16 tiles.
  static constexpr int kWaveRows = kRows / kRowWaves;
  static constexpr int kWaveKeys = kKeys / kKeyWaves / kKeySteps;  // at a time
  static constexpr int kWaveDepth = kHeadDim / kChannelWaves;      // channels of Q and K
  static constexpr int kWaveChannels = kValueDim / kChannelWaves;
  static constexpr int kRowTiles = kWaveRows / kTileSize;
  static constexpr int kKeyTiles = kWaveKeys / kTileSize;
  static constexpr int kDepthTiles = kWaveDepth / kTileSize;
  static constexpr int kChannelTiles = kWaveChannels / kTileSize;
  static_assert(kWaveRows % kTileSize == 0 && kWaveKeys % kTileSize == 0 && kWaveDepth % kTileSize == 0 &&
                kWaveChannels % (kChannelWaves > 1 ? 32 : kTileSize) == 0);

  using Scores = FloatTile<kRowTiles, kKeyTiles>;
  using Values = FloatTile<kRowTiles, kChannelTiles>;

  // From the thread's own number, so that the addresses which follow from it can leave the loop.
  static HRX_DEVICE u32 own_wave() { return static_cast<u32>(thread_index()) / kWaveSize; }
  static HRX_DEVICE int channel_wave() { return own_wave() % kChannelWaves; }
  static HRX_DEVICE int key_wave() { return static_cast<u32>(wave_index()) / kChannelWaves % kKeyWaves; }
  static HRX_DEVICE int row_wave() {
    return static_cast<u32>(wave_index()) / (kChannelWaves * kKeyWaves) % kRowWaves;
  }
  static HRX_DEVICE int first_row() { return row_wave() * kWaveRows; }
  static HRX_DEVICE int first_key() { return key_wave() * kWaveKeys; }  // in the first step
  static HRX_DEVICE int first_depth() { return channel_wave() * kWaveDepth; }
  static HRX_DEVICE int first_channel() { return channel_wave() * kWaveChannels; }
  // V's channels go in several launches only for the widest heads.
  static HRX_DEVICE int first_launch_channel(const AttentionParams& p) {
    return Config::slices_values ? p.first_channel : 0;
  }
};

}  // namespace hrx::attention
