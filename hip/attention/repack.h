// Copies the keys and values that a long prefill sees into dense 16-bit rows, head by head. Each is then
// looked up and converted once, and not once for each tile of rows. The values are those that
// flash_quantized.h makes.
#pragma once

#include "attention/cache_rows.h"
#include "attention/work.h"

namespace hrx::attention {

template <class Config>
struct Repack {
  using Params = RepackParams;
  using Shared = NoShared;
  using Element = typename Config::Element;
  static constexpr int kThreads = Config::threads;
  static constexpr int kRowLanes = 8;  // they write one 128-byte line
  static constexpr int kStepKeys = kThreads / kRowLanes, kSteps = Config::keys / kStepKeys;

  static HRX_DEVICE void run(const Params& params, Shared&) {
    const AttentionParams& p = params.from;
    const GroupPlace place = place_group(p, group_index());
    const Sequence sequence = find_sequence(p, place.batch);
    if (place.index == 0 && thread_index() == 0)
      at<int>(locate(params.kv_lens, place.batch)) = sequence.kv_len;
    const KeyRange seen = all_keys(p, sequence).range;
    if (!takes(p, sequence) || !seen.meets(place.index * Config::keys, Config::keys)) return;

    // A key out of sight stands for the nearest one in sight, so that no branch lies between the loads.
    int keys[kSteps];
    KeyPlace places[kSteps];
    HRX_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      keys[step] = place.index * Config::keys + step * kStepKeys + thread_index() / kRowLanes;
      places[step] = sequence.place(p, clamp(keys[step], seen.begin, seen.end - 1));
    }
    const auto copy = [&](const Tensor<4>& from, int format, int channels,
                          const Tensor<4>& to) HRX_INLINE_LAMBDA {
      char* head = locate(to, place.batch - p.first_batch, 0, place.kv_head - p.first_kv_head);
      HRX_NO_UNROLL
      for (int run = thread_index() % kRowLanes; run * kChunkSize < to.extent[kChannel]; run += kRowLanes) {
        Chunk chunks[kSteps] = {};
        if (run * kChunkSize < channels)
          read(chunks, from, static_cast<CacheFormat>(format), places, place.kv_head, run);
        HRX_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          char* row = head + keys[step] * to.stride_bytes[kToken];
          if (seen.contains(keys[step])) store_whole(at<Chunk>(row + run * kChunkBytes), chunks[step]);
        }
      }
    };
    copy(p.k, p.k_format, p.q.extent[kChannel], params.k);
    copy(p.v, p.v_format, p.out.extent[kChannel], params.v);
  }

  static HRX_DEVICE void read(Chunk (&chunks)[kSteps], const Tensor<4>& cache, CacheFormat format,
                              const KeyPlace (&places)[kSteps], int kv_head, int run) {
    const auto row = [&](int step) HRX_INLINE_LAMBDA -> const char* {
      return locate(cache, places[step].page_or_batch, places[step].token, kv_head);
    };
    if (format == CacheFormat::plain) {
      HRX_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        copy_chunk(chunks[step], load_whole(*reinterpret_cast<const Chunk*>(row(step) + run * kChunkBytes)));
      }
      return;
    }
    RunBytes bytes[kSteps];
    HRX_UNROLL
    for (int step = 0; step < kSteps; ++step) bytes[step] = load_run_bytes(format, row(step), run);
    HRX_UNROLL
    for (int step = 0; step < kSteps; ++step) dequantize_to<Element>(chunks[step], format, run, bytes[step]);
  }
};

}  // namespace hrx::attention
