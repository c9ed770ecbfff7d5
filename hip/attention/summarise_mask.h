// Finds, for each tile of rows, the keys that the mask shows and those that it alters. Heads that share the
// mask then share the finding, and a hidden tile costs each of them a word.
#pragma once

#include "attention/scores.h"

namespace hrx::attention {

template <class Config>
struct SummariseMask {
  using Params = AttentionParams;
  using Shared = NoShared;
  static constexpr int kThreads = Config::threads;  // each takes one key

  static HRX_DEVICE void run(const Params& p, Shared&) {
    const Tensor<4>& summary = p.mask_summary;
    const u32 words = summary.extent[3], tiles = summary.extent[2], heads = summary.extent[1];
    const u32 blocks = ceil_div<u32>(words, kThreads / kWaveSize), row = group_index() / blocks;
    const u32 word = group_index() % blocks * (kThreads / kWaveSize) + wave_index();
    const int tile = row % tiles, kv_head = row / tiles % heads, batch = row / tiles / heads;
    const Sequence sequence = find_sequence(p, batch);
    const int key = word * kWaveSize + lane_index();
    if (word >= words || !takes(p, sequence)) return;
    const u32 last_row = lesser((tile + 1) * p.tile_rows, sequence.q_len * p.head_ratio) - 1;
    const Sighting sighting = sight_key(p, sequence, kv_head, divide(tile * p.tile_rows, p.by_head_ratio),
                                        divide(last_row, p.by_head_ratio), key < sequence.kv_len ? key : -1);
    const Sightings found = {ballot(sighting.seen), ballot(sighting.altered)};
    if (lane_index() == 0) at<Sightings>(locate(summary, batch, kv_head, tile, word)) = found;
  }
};

}  // namespace hrx::attention
