// A score and its pool's number make one 64-bit rank. No two ranks are equal, so ties need no further care.
#pragma once

#include "common/math.h"

namespace hrx::sparse {

// Greater for a higher score, then for a lower pool. The pool's bits follow the score's without a gap, so a
// search spends no pass on digits that all pools share.
struct Ranking {
  int spare_bits;

  static HRX_DEVICE Ranking of(int pools) {
    int spare_bits = 31;
    while (pools > 1 << (32 - spare_bits)) --spare_bits;
    return {spare_bits};
  }

  HRX_DEVICE u64 rank(float score, int pool) const {
    const u32 bits = score == 0 ? 0 : bit_cast<u32>(score);  // -0 ties with +0
    return u64{bits >> 31 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<u32>(pool) << spare_bits;
  }
  HRX_DEVICE int pool(u64 rank) const { return ~static_cast<u32>(rank) >> spare_bits; }

  // No rank from `floor` up has a lower score. It is above -inf.
  static HRX_DEVICE float least_score(u64 floor) {
    const u32 key = floor >> 32;
    return bit_cast<float>(key >> 31 ? key & 0x7fffffff : ~greater(key, ~bit_cast<u32>(-kFloatMax)));
  }
};

// In LDS. Each thread sorts a stretch of them, and the spare place after each keeps those in different banks.
template <int Capacity, int Threads>
class RankList {
 public:
  HRX_DEVICE u64& operator[](u32 place) { return ranks_[place + place / kOwn]; }

  // A merge sort. Every thread of the workgroup calls this together.
  HRX_DEVICE void sort_descending(int count) {
    const int first = thread_index() * kOwn;
    u64 own[kOwn];
    HRX_UNROLL
    for (int i = 0; i < kOwn; ++i) own[i] = before(count, first + i);
    HRX_UNROLL
    for (int round = 0; round < kOwn; ++round) {
      HRX_UNROLL
      for (int i = round % 2; i + 1 < kOwn; i += 2) {
        const u64 earlier = own[i], later = own[i + 1];
        own[i] = greater(earlier, later);
        own[i + 1] = lesser(earlier, later);
      }
    }
    HRX_NO_UNROLL
    for (int sorted = kOwn;; sorted *= 2) {
      HRX_UNROLL
      for (int i = 0; i < kOwn; ++i) (*this)[first + i] = own[i];
      barrier();
      if (sorted >= count) return;
      if (first < count) merge(first, sorted, count, own);
      barrier();
    }
  }

 private:
  static constexpr int kOwn = Capacity / Threads;

  // No real rank is 0.
  HRX_DEVICE u64 before(int end, int place) { return place < end ? (*this)[place] : 0; }

  // What belongs at the places from `first`, once pairs of `sorted` places are merged.
  HRX_DEVICE void merge(int first, int sorted, int count, u64 (&own)[kOwn]) {
    const int start = first & -(2 * sorted);
    const int middle = lesser(start + sorted, count), end = lesser(start + 2 * sorted, count);
    const int both = middle + first;  // the sum of the two halves' next places
    int left = greater(start, both - end);
    for (int high = lesser(first, middle); left < high;) {
      const int probe = (left + high) / 2;
      const bool taken = (*this)[probe] > (*this)[both - 1 - probe];
      left = taken ? probe + 1 : left;
      high = taken ? high : probe;
    }
    int right = both - left;
    u64 of_left = before(middle, left), of_right = before(end, right);
    HRX_UNROLL
    for (u64& rank : own) {
      const bool from_left = of_left > of_right;
      rank = from_left ? of_left : of_right;
      left += from_left;
      right += !from_left;
      const u64 next = before(from_left ? middle : end, from_left ? left : right);
      of_left = from_left ? next : of_left;
      of_right = from_left ? of_right : next;
    }
  }

  u64 ranks_[Capacity + Threads];
};

}  // namespace hrx::sparse
