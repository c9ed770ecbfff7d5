// Attention in float32 on the vector units, for whatever the matrix-unit kernels decline: any head size,
// any mix of element types, any strides. A hidden key is left out of a sum rather than weighted by 0.
#pragma once

#include "attention/cache_rows.h"
#include "attention/epilogue.h"
#include "attention/scores.h"

namespace hrx::attention {

template <class Config>
class General {
  static constexpr int kRows = Config::rows;
  static constexpr int kKeys = Config::threads;  // a thread scores one key for all rows
  static constexpr int kRuns = Config::head_dim / kChunkSize;
  static constexpr int kRowLanes = Config::threads / kRows;  // then these threads share one row
  static constexpr int kLaneRuns = (kRuns + kRowLanes - 1) / kRowLanes;
  static_assert(kRowLanes <= kWaveSize);

 public:
  using Params = AttentionParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    alignas(kChunkBytes) Run queries[kRows][kRuns];
    float scores[kRows][kKeys];
    KeyPlace places[kKeys];
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const Work work = find_work<kRows>(p);
    if (work.rows <= 0) return;
    const int index = thread_index() / kRowLanes, lane = thread_index() % kRowLanes;
    const QueryRow row = work.row(p, index);
    const char* query = work.sequence.locate_row(p.q, row);
    HRX_NO_UNROLL
    for (int run = lane; run * kChunkSize < p.q.extent[kChannel]; run += kRowLanes) {
      shared.queries[index][run] = load_run(p.q, query, run * kChunkSize);
    }

    SoftmaxState state = SoftmaxState::none();
    Run means[kLaneRuns] = {};
    for (int first_slot = work.slots.range.begin; first_slot < work.slots.range.end; first_slot += kKeys) {
      barrier();
      score_key(reread(p), work, work.key(p, first_slot + thread_index()), shared);
      barrier();
      const SoftmaxState whole = state.joined(tile_state(shared.scores[index], lane));
      const float kept = state.share_of(whole);
      state = whole;
      HRX_UNROLL
      for (int i = 0; i < kLaneRuns; ++i) {
        const int channel = (lane + i * kRowLanes) * kChunkSize;
        if (index >= work.rows || channel >= p.out.extent[kChannel]) continue;
        const Run added = weigh_values(reread(p), work, shared.places, shared.scores[index], whole, channel);
        HRX_UNROLL
        for (int c = 0; c < kChunkSize; ++c)
          means[i].value[c] = fused(means[i].value[c], kept, added.value[c]);
      }
    }

    const Params& late = reread(p);
    const float factor =
        lanes_sum<kRowLanes>(lane == 0 && index < work.rows ? emit_state(late, work, row, state) : 0);
    HRX_UNROLL
    for (int i = 0; i < kLaneRuns; ++i) {
      const int channel = (lane + i * kRowLanes) * kChunkSize;
      emit_run(late, work, row, channel, scaled(means[i], factor),
               index < work.rows && channel < p.out.extent[kChannel]);
    }
  }

 private:
  static HRX_DEVICE void score_key(const Params& p, const Work& work, int key, Shared& shared) {
    float dots[kRows] = {};
    if (key >= 0) {
      const KeyPlace place = shared.places[thread_index()] = work.sequence.place(p, key);
      const char* key_row = locate(p.k, place.page_or_batch, place.token, work.kv_head);
      HRX_NO_UNROLL
      for (int run = 0; run * kChunkSize < p.q.extent[kChannel]; ++run) {
        const Run keys = load_cache_run(p.k, static_cast<CacheFormat>(p.k_format), key_row, run);
        HRX_UNROLL
        for (int index = 0; index < kRows; ++index)
          dots[index] = add_dot(dots[index], load_aligned_floats(&shared.queries[index][run]), keys);
      }
    }
    HRX_UNROLL
    for (int index = 0; index < kRows; ++index) shared.scores[index][thread_index()] = dots[index];
    HRX_NO_UNROLL
    for (int index = 0; index < work.rows; ++index) {
      float& score = shared.scores[index][thread_index()];
      score = finish_score(p, work.sequence, work.row(p, index), key, score);
    }
  }

  static HRX_DEVICE SoftmaxState tile_state(const float* scores, int lane) {
    float max = -kFloatMax, sum = 0;
    for (int key = lane; key < kKeys; key += kRowLanes) max = max_number(max, scores[key]);
    max = lanes_max<kRowLanes>(max);
    for (int key = lane; key < kKeys; key += kRowLanes) sum += exp_fast(scores[key] - max);
    return {max, lanes_sum<kRowLanes>(sum)};
  }

  // This tile's contribution to one run of the row's mean.
  static HRX_DEVICE Run weigh_values(const Params& p, const Work& work, const KeyPlace* places,
                                     const float* scores, const SoftmaxState& whole, int channel) {
    const float inverse_sum = 1 / whole.sum;
    Run sum = {};
    HRX_NO_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      if (scores[key] == kHidden) continue;
      const float weight = exp_fast(scores[key] - whole.max) * inverse_sum;
      const char* row = locate(p.v, places[key].page_or_batch, places[key].token, work.kv_head);
      const Run values = load_cache_run(p.v, static_cast<CacheFormat>(p.v_format), row, channel / kChunkSize);
      HRX_UNROLL
      for (int c = 0; c < kChunkSize; ++c) sum.value[c] = fused(weight, values.value[c], sum.value[c]);
    }
    return sum;
  }
};

}  // namespace hrx::attention
