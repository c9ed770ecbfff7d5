// The best pools of each query, in order, expanded to their cells. A workgroup takes one query.
//
// A score and its pool's number make one 64-bit rank. No two ranks are equal, so ties need no further care.
// A radix search finds a floor that leaves few enough ranks to sort in LDS. Every thread has its own counters
// and its own stretch of the sort buffer, so nothing is atomic.
#pragma once

#include "sparse/pools.h"

namespace hrx::sparse {

// Greater for a higher score, then for a lower pool. The pool's bits follow the score's without a gap, so the
// search spends no pass on digits that all pools share.
struct Ranking {
  int spare_bits;

  HRX_DEVICE u64 rank(float score, int pool) const {
    const u32 bits = score == 0 ? 0 : bit_cast<u32>(score);  // -0 ties with +0
    return u64{bits >> 31 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<u32>(pool) << spare_bits;
  }
  HRX_DEVICE int pool(u64 rank) const { return ~static_cast<u32>(rank) >> spare_bits; }
};

HRX_DEVICE Ranking ranking_of(int pools) {
  int spare_bits = 31;
  while (pools > 1 << (32 - spare_bits)) --spare_bits;
  return {spare_bits};
}

struct WaveCount {
  int before;  // in the lower lanes
  int total;
};

template <int Mask = 1>
HRX_DEVICE WaveCount count_over_wave(WaveCount count) {
  const int other = shuffle_xor<Mask>(count.total);
  count = {count.before + (lane_index() & Mask ? other : 0), count.total + other};
  if constexpr (2 * Mask < kWaveSize) count = count_over_wave<2 * Mask>(count);
  return count;
}

template <class Config>
struct Select {
  using Params = SelectParams;
  static constexpr int kThreads = Config::threads;
  static constexpr int kWaves = kThreads / kWaveSize;
  static constexpr int kDigitBits = 4, kDigits = 1 << kDigitBits;
  static_assert(kWaves == kDigits, "each wave adds up the counters of one digit");

  struct Shared {
    union {
      int counters[kDigits][kThreads];
      u64 ranks[Config::max_top_k];
    };
    int digit_totals[kDigits];
    int wave_totals[kWaves];
  };

  struct Row {
    const char* scores;
    Span pools;  // the visible ones
    Ranking ranking;
  };

  // The ranks from `floor` up, which include the top_k best.
  struct Shortlist {
    u64 floor;
    int count;
    int own_count;
  };

  static HRX_DEVICE void run(const Params& p, Shared& shared) {
    const Horizon& horizon = p.horizon;
    const QueryTile query = find_queries(horizon, group_index(), 1);
    if (query.tokens <= 0) return;
    const int batch = query.batch, token = query.first_token, pool_size = horizon.pool_size;
    const Span cells = query.cells(horizon, token), pools = whole_pools(cells, pool_size);
    const Row row = {score_row(p.scores, horizon, batch, token), pools, ranking_of(pools.end)};
    const Shortlist shortlist = find_shortlist(p, shared, row);
    gather(p, shared, row, shortlist);
    sort_descending(shared.ranks, shortlist.count);

    for (int slot = thread_index(); slot < p.out.extent[2]; slot += kThreads) {
      const int place = slot / pool_size, member = slot % pool_size;
      int cell = horizon.kv_len;
      if (place == p.top_k) {
        if (cells.has(pools.end * pool_size + member)) cell = pools.end * pool_size + member;
      } else if (place < shortlist.count) {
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

  // This thread's share of the pools that can be chosen: not those whose score is -inf or NaN.
  template <class Visit>
  static HRX_DEVICE void for_each_rank(const Params& p, const Row& row, const Visit& visit) {
    for (int first = (row.pools.first / kChunkSize + thread_index()) * kChunkSize; first < row.pools.end;
         first += kThreads * kChunkSize) {
      const Run run = load_run(p.scores, row.scores, first);
      HRX_UNROLL
      for (int i = 0; i < kChunkSize; ++i) {
        if (row.pools.has(first + i) && run.value[i] > -kInfinity)
          visit(row.ranking.rank(run.value[i], first + i));
      }
    }
  }

  static HRX_DEVICE Shortlist find_shortlist(const Params& p, Shared& shared, const Row& row) {
    const int thread = thread_index();
    // Sorting some ranks too many is cheaper than another pass over the scores.
    const int room = clamp(2 * p.top_k, kThreads / 2, Config::max_top_k);
    Shortlist above = {};  // counts the ranks whose leading digits are greater than the floor's
    for (int shift = 64 - kDigitBits;; shift -= kDigitBits) {
      HRX_UNROLL
      for (int digit = 0; digit < kDigits; ++digit) shared.counters[digit][thread] = 0;
      for_each_rank(p, row, [&](u64 rank) HRX_INLINE_LAMBDA {
        const u64 digit = (rank ^ above.floor) >> shift;
        if (digit < kDigits) ++shared.counters[digit][thread];
      });
      barrier();
      int sum = 0;
      HRX_UNROLL
      for (int wave = 0; wave < kWaves; ++wave)
        sum += shared.counters[wave_index()][wave * kWaveSize + lane_index()];
      sum = count_over_wave({0, sum}).total;
      if (lane_index() == 0) shared.digit_totals[wave_index()] = sum;
      barrier();

      int digit = kDigits - 1;
      for (; digit > 0 && above.count + shared.digit_totals[digit] < p.top_k; --digit) {
        above.count += shared.digit_totals[digit];
        above.own_count += shared.counters[digit][thread];
      }
      above.floor |= static_cast<u64>(digit) << shift;
      // Ranks differ, so this holds at the last digit if not before.
      const int count = above.count + shared.digit_totals[digit];
      if (count <= room) return {above.floor, count, above.own_count + shared.counters[digit][thread]};
    }
  }

  static HRX_DEVICE void gather(const Params& p, Shared& shared, const Row& row, const Shortlist& shortlist) {
    const WaveCount in_wave = count_over_wave({0, shortlist.own_count});
    if (lane_index() == 0) shared.wave_totals[wave_index()] = in_wave.total;
    barrier();
    int place = in_wave.before;
    for (int wave = 0; wave < wave_index(); ++wave) place += shared.wave_totals[wave];
    for_each_rank(p, row, [&](u64 rank) HRX_INLINE_LAMBDA {
      if (rank >= shortlist.floor && place < shortlist.count) shared.ranks[place++] = rank;
    });
    barrier();
  }

  // A bitonic network whose comparisons all point one way, so that places past `count` need no padding.
  static HRX_DEVICE void sort_descending(u64* ranks, int count) {
    for (int half = 1; half < count; half *= 2) {
      for (int distance = half; distance > 0; distance /= 2) {
        for (int pair = thread_index();; pair += kThreads) {
          const int first = 2 * pair - (pair & (distance - 1));
          if (first >= count) break;
          const int second = first ^ (distance == half ? 2 * half - 1 : distance);
          if (second >= count) continue;
          const u64 earlier = ranks[first], later = ranks[second];
          ranks[first] = greater(earlier, later);
          ranks[second] = lesser(earlier, later);
        }
        barrier();
      }
    }
  }
};

}  // namespace hrx::sparse
