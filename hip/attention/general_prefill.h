// general.h for many queries: keys and values pass through LDS as float32, 64 channels at a time, and each
// thread keeps a small tile of both products in registers.
#pragma once

#include "attention/cache_rows.h"
#include "attention/epilogue.h"
#include "attention/key_walk.h"

namespace hrx::attention {

template <class Config>
class GeneralPrefill {
  static constexpr int kRows = Config::rows, kKeys = 64, kSlab = 64, kSlabs = Config::head_dim / kSlab;
  static constexpr int kRowLanes = 16;  // they share some rows, with four keys or four channels each
  static constexpr int kRowStep = Config::threads / kRowLanes, kOwnRows = kRows / kRowStep;
  static constexpr int kSlabRuns = kSlab / kChunkSize, kPadding = 4;  // which keeps rows on different banks
  using Walk = KeyWalk<kKeys, Config::threads>;
  using Quads = float[kOwnRows][4];

 public:
  using Params = AttentionParams;
  static constexpr int kThreads = Config::threads;

  struct Shared {
    alignas(kChunkBytes) float queries[kRows][Config::head_dim + kPadding];
    alignas(kChunkBytes) float slab[kKeys][kSlab + kPadding];  // of K or of V
    alignas(kChunkBytes) float weights[kRows][kKeys + kPadding];
    KeyScan scan;
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const Work work = find_work<kRows, false>(p);
    if (work.rows <= 0) return;
    HRX_NO_UNROLL
    for (u32 item = thread_index(); item < kRows * kSlabs * kSlabRuns; item += kThreads) {
      const int row = item / (kSlabs * kSlabRuns), channel = item % (kSlabs * kSlabRuns) * kChunkSize;
      if (channel >= p.q.extent[kChannel]) continue;
      const char* query = work.sequence.locate_row(p.q, work.row(p, row));
      store_aligned_floats(&shared.queries[row][channel], load_run(p.q, query, channel));
    }

    SoftmaxState states[kOwnRows];
    HRX_UNROLL
    for (SoftmaxState& state : states) state = SoftmaxState::none();
    Quads means[kSlabs] = {};
    Walk walk(p, work);
    for (KeyTile tile; (tile = walk.next(p, work, shared.scan)).live;) {
      Quads scores = {};
      HRX_NO_UNROLL
      for (int first = 0; first < p.q.extent[kChannel]; first += kSlab) {
        const Params& now = reread(p);
        const int channels = lesser(now.q.extent[kChannel] - first, kSlab);
        stage(now, work, walk, tile, now.k, now.k_format, first, channels, shared);
        add_dots(scores, first, channels, shared);
      }
      finish_scores(reread(p), work, tile, scores, shared);
      weigh(scores, states, means, shared);
      HRX_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const Params& now = reread(p);
        if (slab * kSlab >= now.out.extent[kChannel]) break;
        stage(now, work, walk, tile, now.v, now.v_format, slab * kSlab,
              now.out.extent[kChannel] - slab * kSlab, shared);
        add_weighted(means[slab], shared);
      }
    }
    write(reread(p), work, states, means, shared);
  }

 private:
  static HRX_DEVICE int lane() { return static_cast<u32>(thread_index()) % kRowLanes; }
  static HRX_DEVICE int own_row(int index) {
    return static_cast<u32>(thread_index()) / kRowLanes + index * kRowStep;
  }
  static HRX_DEVICE int own_key(int index) { return lane() + index * kRowLanes; }

  struct Quad {
    alignas(kChunkBytes) float value[4];
  };
  static HRX_DEVICE Quad quad_at(const float& first) {
    return bit_cast<Quad>(reinterpret_cast<const Chunk&>(first));
  }

  // Keys that no row sees, and channels past the head's, become 0.
  static HRX_DEVICE void stage(const Params& p, const Work& work, const Walk& walk, const KeyTile& tile,
                               const Tensor<4>& cache, int format, int first_channel, int channels,
                               Shared& shared) {
    constexpr int kStepKeys = kThreads / kSlabRuns, kSteps = kKeys / kStepKeys;
    const u32 thread = pinned(thread_index());
    const int in_slab = thread % kSlabRuns * kChunkSize;
    const auto row = [&](int key) HRX_INLINE_LAMBDA -> const char* {
      const KeyPlace place =
          walk.place(shared.scan, key, keys_are_scattered(p), work.sequence.place_unpaged(0));
      return locate(cache, place.page_or_batch, place.token, work.kv_head);
    };
    const bool aligned = row_alignment(cache) % kChunkBytes == 0;
    if (cache.dtype == DType::float32 && aligned && cache.stride_bytes[kChannel] == sizeof(float) &&
        channels % kChunkSize == 0 && tile.live == kAllLive<kKeys>) {
      // With no branch between them, these loads are in flight together, and across the barrier.
      Run runs[kSteps];
      const int channel = first_channel + lesser(in_slab, channels - kChunkSize);
      HRX_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        runs[step] =
            load_aligned_floats(row(thread / kSlabRuns + step * kStepKeys) + channel * sizeof(float));
      }
      barrier();
      HRX_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        store_aligned_floats(&shared.slab[thread / kSlabRuns + step * kStepKeys][in_slab], runs[step]);
      }
    } else {
      barrier();
      HRX_NO_UNROLL
      for (int key = thread / kSlabRuns; key < kKeys; key += kStepKeys) {
        Run run = {};
        if (in_slab < channels && tile.live >> key & 1) {
          run = load_cache_run(cache, static_cast<CacheFormat>(format), row(key),
                               (first_channel + in_slab) / kChunkSize);
        }
        store_aligned_floats(&shared.slab[key][in_slab], run);
      }
    }
    barrier();
  }

  static HRX_DEVICE void add_dots(Quads& dots, int first_channel, int channels, const Shared& shared) {
    HRX_UNROLL_BY(2)
    for (int channel = 0; channel < channels; channel += 4) {
      Quad keys[4];
      HRX_UNROLL
      for (int key = 0; key < 4; ++key) keys[key] = quad_at(shared.slab[own_key(key)][channel]);
      HRX_UNROLL
      for (int row = 0; row < kOwnRows; ++row) {
        const Quad query = quad_at(shared.queries[own_row(row)][first_channel + channel]);
        HRX_UNROLL
        for (int i = 0; i < 16; ++i)
          dots[row][i % 4] = fused(query.value[i / 4], keys[i % 4].value[i / 4], dots[row][i % 4]);
      }
    }
  }

  static HRX_DEVICE void finish_scores(const Params& p, const Work& work, const KeyTile& tile, Quads& scores,
                                       Shared& shared) {
    const auto each = [&](const auto& body) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int i = 0; i < kOwnRows * 4; ++i)
        body(scores[i / 4][i % 4], shared.weights[own_row(i / 4)][own_key(i % 4)]);
    };
    if (!tile.needs_mask && p.softcap == 0 && !p.alibi_slopes.data &&
        work.seen_by_all(p, work.first_token, work.last_token).covers(tile.first_slot, kKeys)) {
      return each([&](float& score, float&) HRX_INLINE_LAMBDA { score *= p.scale; });
    }
    // Through LDS, so that the loop can stay rolled.
    each([](float& score, float& parked) HRX_INLINE_LAMBDA { parked = score; });
    HRX_NO_UNROLL
    for (u32 i = 0; i < kOwnRows * 4; ++i) {
      float& score = shared.weights[own_row(i / 4)][own_key(i % 4)];
      score = finish_score(p, work.sequence, work.row(p, own_row(i / 4)),
                           work.key(p, tile.first_slot + own_key(i % 4)), score);
    }
    each([](float& score, float& parked) HRX_INLINE_LAMBDA { score = parked; });
  }

  // Weights are shares of the sum so far, so a row holds a mean, which cannot overflow.
  static HRX_DEVICE void weigh(Quads& scores, SoftmaxState (&states)[kOwnRows], Quads (&means)[kSlabs],
                               Shared& shared) {
    HRX_UNROLL
    for (int row = 0; row < kOwnRows; ++row) {
      SoftmaxState whole = {states[row].max, 0};
      HRX_UNROLL
      for (float score : scores[row]) whole.max = max_number(whole.max, score);
      whole.max = lanes_max<kRowLanes>(whole.max);
      HRX_UNROLL
      for (float& score : scores[row]) whole.sum += score = exp_fast(score - whole.max);
      const float earlier = states[row].sum_at(whole.max);
      whole.sum = lanes_sum<kRowLanes>(whole.sum) + earlier;
      states[row] = whole;
      const float inverse = whole.sum == 0 ? 0 : 1 / whole.sum, kept = earlier * inverse;
      HRX_UNROLL
      for (int key = 0; key < 4; ++key)
        shared.weights[own_row(row)][own_key(key)] = scores[row][key] * inverse;
      HRX_UNROLL
      for (int i = 0; i < kSlabs * 4; ++i) means[i / 4][row][i % 4] *= kept;
    }
  }

  static HRX_DEVICE void add_weighted(Quads& means, const Shared& shared) {
    Quads sums = {};
    HRX_UNROLL_BY(2)
    for (int key = 0; key < kKeys; key += 4) {
      Quad values[4];
      HRX_UNROLL
      for (int i = 0; i < 4; ++i) values[i] = quad_at(shared.slab[key + i][4 * lane()]);
      HRX_UNROLL
      for (int row = 0; row < kOwnRows; ++row) {
        const Quad weights = quad_at(shared.weights[own_row(row)][key]);
        HRX_UNROLL
        for (int i = 0; i < 16; ++i)
          sums[row][i % 4] = fused(weights.value[i / 4], values[i / 4].value[i % 4], sums[row][i % 4]);
      }
    }
    HRX_UNROLL
    for (int i = 0; i < kOwnRows * 4; ++i) means[i / 4][i % 4] += sums[i / 4][i % 4];
  }

  // Through the queries' room, as the epilogue takes runs of eight channels.
  static HRX_DEVICE void write(const Params& p, const Work& work, const SoftmaxState (&states)[kOwnRows],
                               const Quads (&means)[kSlabs], Shared& shared) {
    barrier();
    HRX_UNROLL
    for (int row = 0; row < kOwnRows; ++row) {
      if (lane() == 0)
        shared.weights[own_row(row)][0] = states[row].max, shared.weights[own_row(row)][1] = states[row].sum;
      HRX_UNROLL
      for (int i = 0; i < kSlabs * 4; ++i)
        shared.queries[own_row(row)][i / 4 * kSlab + 4 * lane() + i % 4] =
            states[row].empty() ? 0 : means[i / 4][row][i % 4];
    }
    barrier();
    if (thread_index() < work.rows) {
      float* own = shared.weights[thread_index()];
      own[0] = emit_state(p, work, work.row(p, thread_index()), {own[0], own[1]});
    }
    barrier();
    HRX_NO_UNROLL
    for (u32 item = thread_index(); item < kRows * kSlabs * kSlabRuns; item += kThreads) {
      const int row = item / (kSlabs * kSlabRuns), channel = item % (kSlabs * kSlabRuns) * kChunkSize;
      const Run mean = scaled(load_aligned_floats(&shared.queries[row][channel]), shared.weights[row][0]);
      emit_run(p, work, work.row(p, row), channel, mean, row < work.rows && channel < p.out.extent[kChannel]);
    }
  }
};

}  // namespace hrx::attention
