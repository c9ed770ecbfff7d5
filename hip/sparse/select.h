// The best pools of each query, in order, expanded to their cells. A workgroup takes one query.
//
// A search finds a floor that leaves few enough ranks to sort in LDS. It first bisects on the best score of
// each of some thousand groups of pools, which fit in registers: if top_k of those reach a floor, so do top_k
// pools. Only when far more do, as with many ties, does a radix search run on the scores themselves.
//
// Every thread has its own counters and its own places in the list, so nothing is atomic.
#pragma once

#include "sparse/pools.h"
#include "sparse/ranks.h"

namespace hrx::sparse {

template <class Config>
struct Select {
  using Params = SelectParams;
  static constexpr int kThreads = Config::threads, kCapacity = Config::max_top_k;
  static constexpr int kWaves = kThreads / kWaveSize;
  static constexpr int kDigitBits = 4, kDigits = 1 << kDigitBits;
  static constexpr int kGroups = 16, kBatch = 32;  // for each thread
  static constexpr int kBatchPools = kBatch * kThreads;
  static constexpr int kBatchesTogether = 8;  // between two barriers
  static_assert(kWaves == kDigits, "each wave adds up the counters of one digit");

  struct Shared {
    union {
      int counters[kDigits][kThreads];
      RankList<kCapacity, kThreads> ranks;
    };
    int digit_totals[kDigits];
    int wave_totals[2][kWaves];
  };

  // Sums over the workgroup's threads, at one barrier each.
  struct Tally {
    Shared& shared;
    int turn = 0;

    HRX_DEVICE LaneSums<int> operator()(int own) {
      return sum_over_waves(sum_over_lanes(own), shared.wave_totals[turn ^= 1]);
    }
  };

  // Threads take its pools in turn, so that a stretch of good ones falls into different groups.
  struct Row {
    const Tensor<3>& tensor;
    const char* scores;
    Span pools;  // the visible ones
    Ranking ranking;

    HRX_DEVICE const char* address(int pool) const {
      return scores + static_cast<u32>(pool) * tensor.stride_bytes[kPool];
    }
    HRX_DEVICE u64 rank(int pool) const {
      return ranking.rank(load_float(address(pool), tensor.dtype), pool);
    }

    // A thread's scores from the pool `start` on. Past the end, they are -inf.
    HRX_DEVICE void read(int start, float (&batch)[kBatch]) const {
      const int first = start + thread_index();
      if (start + kBatchPools <= pools.end && tensor.dtype == DType::float32 &&
          tensor.stride_bytes[kPool] == sizeof(float)) {
        const float* adjacent = reinterpret_cast<const float*>(scores) + first;
        HRX_UNROLL
        for (int i = 0; i < kBatch; ++i) batch[i] = adjacent[i * kThreads];
        return;
      }
      constexpr int kTogether = 16;  // each holds an address
      HRX_UNROLL
      for (int done = 0; done < kBatch; done += kTogether) {
        const int next = pinned(first) + done * kThreads;
        float found[kTogether];
        read_any(found, [&](int i) HRX_INLINE_LAMBDA { return lesser(next + i * kThreads, pools.end - 1); });
        HRX_UNROLL
        for (int i = 0; i < kTogether; ++i) {
          batch[done + i] = next + i * kThreads < pools.end ? found[i] : -kInfinity;
          settle(batch[done + i]);
        }
      }
    }

    template <int Count, class PoolOf>
    HRX_DEVICE void read_any(float (&found)[Count], const PoolOf& pool_of) const {
      with_float_reader(tensor.dtype, [&](const auto& read_at) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int i = 0; i < Count; ++i) found[i] = read_at(address(pool_of(i)));
      });
    }

    // Calls `visit(scores, the first one's pool)` in every thread.
    template <class Visit>
    HRX_DEVICE void for_each_batch(const Visit& visit) const {
      HRX_NO_UNROLL
      for (int start = pools.first; start < pools.end; start += kBatchPools) {
        float batch[kBatch];
        read(start, batch);
        visit(batch, start + thread_index());
      }
    }
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    wait_for_previous_kernel();
    const Horizon& horizon = p.horizon;
    const QueryTile query = find_queries(horizon, group_index(), 1);
    if (query.tokens <= 0) return;
    const int batch = query.batch, token = query.first_token, pool_size = horizon.pool_size;
    const Span cells = query.cells(horizon, token), pools = whole_pools(cells, pool_size);
    const Row row = {p.scores, score_row(p.scores, horizon, batch, token), pools, Ranking::of(pools.end)};

    // Sorting some ranks too many is cheaper than another pass of the search.
    const int room = clamp(p.top_k + p.top_k / 4, kThreads / 2, kCapacity);
    Tally tally = {shared};
    u64 floor = pools.end - pools.first > room ? floor_by_groups(row, p.top_k, room, tally) : 0;
    int count;
    while ((count = gather(row, floor, tally, shared)) > kCapacity)
      floor = exact_floor(row, p.top_k, room, shared);
    rank_pools(row, count, shared);
    shared.ranks.sort_descending(count);

    HRX_NO_UNROLL
    for (int slot = thread_index(); slot < p.out.extent[2]; slot += kThreads) {
      const int place = slot / pool_size, member = slot % pool_size;
      int cell = horizon.kv_len;
      if (place == p.top_k) {
        if (cells.has(pools.end * pool_size + member)) cell = pools.end * pool_size + member;
      } else if (place < count) {
        cell = row.ranking.pool(shared.ranks[place]) * pool_size + member;
      }
      char* address = locate(p.out, batch, token, slot);
      if (p.out.dtype == DType::int64) {
        at<i64>(address) = cell;
      } else {
        at<int>(address) = cell;
      }
    }
  }

  static HRX_DEVICE u64 floor_by_groups(const Row& row, int top_k, int room, Tally& tally) {
    float best[kGroups];
    HRX_UNROLL
    for (float& x : best) x = -kInfinity;
    row.for_each_batch([&](const float (&scores)[kBatch], int) HRX_INLINE_LAMBDA {
      HRX_UNROLL
      for (int i = 0; i < kBatch; ++i) best[i % kGroups] = max_number(best[i % kGroups], scores[i]);
    });
    u64 floor = 0;
    HRX_NO_UNROLL
    for (u64 bit = u64{1} << 63; bit >> 32; bit >>= 1) {  // those of the score
      const float least = Ranking::least_score(floor | bit);
      int own_count = 0;
      HRX_UNROLL
      for (float x : best) own_count += x >= least;
      const int count = tally(own_count).total;
      if (count < top_k) continue;
      floor |= bit;
      if (count <= room) break;
    }
    return floor;
  }

  // The ranks from the floor up include the top_k best, and are at most `room`.
  static HRX_DEVICE u64 exact_floor(const Row& row, int top_k, int room, Shared& shared) {
    const int thread = thread_index();
    u64 floor = 0;
    int above = 0;  // the ranks whose leading digits are greater than the floor's
    HRX_NO_UNROLL
    for (int shift = 64 - kDigitBits;; shift -= kDigitBits) {
      HRX_UNROLL
      for (int digit = 0; digit < kDigits; ++digit) shared.counters[digit][thread] = 0;
      row.for_each_batch([&](const float (&scores)[kBatch], int first) HRX_INLINE_LAMBDA {
        HRX_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (!(scores[i] > -kInfinity)) continue;  // neither -inf nor NaN can be chosen
          const u64 digit = (row.ranking.rank(scores[i], first + i * kThreads) ^ floor) >> shift;
          if (digit < kDigits) ++shared.counters[digit][thread];
        }
      });
      barrier();
      int sum = 0;
      HRX_UNROLL
      for (int wave = 0; wave < kWaves; ++wave)
        sum += shared.counters[wave_index()][wave * kWaveSize + lane_index()];
      sum = sum_over_lanes(sum).total;
      if (lane_index() == 0) shared.digit_totals[wave_index()] = sum;
      barrier();

      int digit = kDigits - 1;
      for (; digit > 0 && above + shared.digit_totals[digit] < top_k; --digit)
        above += shared.digit_totals[digit];
      floor |= static_cast<u64>(digit) << shift;
      // Ranks differ, so this holds at the last digit if not before.
      if (above + shared.digit_totals[digit] <= room) return floor;
    }
  }

  // Lists the pools whose ranks reach `floor`, as far as there is room, and returns how many there are.
  static HRX_DEVICE int gather(const Row& row, u64 floor, Tally& tally, Shared& shared) {
    int count = 0;
    HRX_NO_UNROLL
    for (int start = row.pools.first; start < row.pools.end; start += kBatchesTogether * kBatchPools) {
      u32 chosen[kBatchesTogether] = {};
      int own_count = 0;
      HRX_NO_UNROLL
      for (int batch = 0; batch < kBatchesTogether && start + batch * kBatchPools < row.pools.end; ++batch) {
        const u32 bits = choose(row, start + batch * kBatchPools, floor);
        own_count += count_bits(bits);
        HRX_UNROLL
        for (int i = 0; i < kBatchesTogether; ++i) chosen[i] = i == batch ? bits : chosen[i];
      }

      const LaneSums<int> listed = tally(own_count);
      int place = count + listed.before;
      count += listed.total;
      if (count > kCapacity) break;
      HRX_UNROLL
      for (int batch = 0; batch < kBatchesTogether; ++batch) {
        for_each_pool(chosen[batch], start + batch * kBatchPools,
                      [&](u32, int pool) HRX_INLINE_LAMBDA { shared.ranks[place++] = pool; });
      }
    }
    barrier();
    return count;
  }

  // A bit for each of this thread's pools in the batch from `start` whose rank reaches `floor`.
  static HRX_DEVICE u32 choose(const Row& row, int start, u64 floor) {
    const float least = Ranking::least_score(floor);
    float scores[kBatch];
    row.read(start, scores);
    u32 chosen = 0;
    HRX_UNROLL
    for (int i = 0; i < kBatch; ++i) chosen |= u32{scores[i] >= least} << i;
    if (HRX_RARELY(static_cast<u32>(floor))) {
      for_each_pool(chosen, start,
                    [&](u32 bit, int pool) HRX_INLINE_LAMBDA { chosen ^= row.rank(pool) < floor ? bit : 0; });
    }
    return chosen;
  }

  template <class Visit>
  static HRX_DEVICE void for_each_pool(u32 bits, int start, const Visit& visit) {
    HRX_NO_UNROLL
    for (; bits; bits &= bits - 1) {
      const u32 bit = bits & -bits;
      visit(bit, start + thread_index() + count_bits(bit - 1) * kThreads);
    }
  }

  // Turns the listed pools into their ranks. Their scores are read again, since registers cannot be indexed.
  static HRX_DEVICE void rank_pools(const Row& row, int count, Shared& shared) {
    constexpr int kOwn = kCapacity / kThreads;
    const int first = thread_index() * kOwn;
    if (first >= count) return;
    int pools[kOwn];
    float scores[kOwn];
    HRX_UNROLL
    for (int i = 0; i < kOwn; ++i) pools[i] = shared.ranks[lesser(first + i, count - 1)];
    row.read_any(scores, [&](int i) HRX_INLINE_LAMBDA { return pools[i]; });
    HRX_UNROLL
    for (int i = 0; i < kOwn; ++i) shared.ranks[first + i] = row.ranking.rank(scores[i], pools[i]);
  }
};

}  // namespace hrx::sparse
