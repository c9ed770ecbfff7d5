// Where two squads share their rows and divide V's channels, only the first computes scores. Each of its
// lanes passes its results to the same lane of the second.
#pragma once

#include "arch/hopper.h"

namespace hrx::attention::hopper {

// It waits at gates, since racecheck does not follow numbered barriers in a cluster.
template <int Words>
class Relay {
 public:
  // By one thread, before a barrier.
  HRX_DEVICE void reset() { read_.reset(2 * kSquadThreads), written_.reset(2 * kSquadThreads); }

  // Both squads call this. Each thread keeps a `lap`, which starts at 0.
  template <class T>
  HRX_DEVICE void pass(T& message, bool sends, u32& lap) {
    u64 pairs[sizeof(T) / sizeof(u64)];
    static_assert(sizeof(pairs) == sizeof(T) && sizeof(T) <= Words * sizeof(u32));
    read_.arrive(), read_.wait(lap);
    if (sends) {
      memcpy(pairs, &message, sizeof(T));
      HRX_UNROLL
      for (u32 i = 0; i < sizeof(T) / sizeof(u64); ++i) pairs_[i][thread_index() % kSquadThreads] = pairs[i];
    }
    written_.arrive(), written_.wait(lap);
    lap ^= 1;
    if (!sends) {
      HRX_UNROLL
      for (u32 i = 0; i < sizeof(T) / sizeof(u64); ++i) pairs[i] = pairs_[i][thread_index() % kSquadThreads];
      memcpy(&message, pairs, sizeof(T));
    }
  }

 private:
  u64 pairs_[Words / 2][kSquadThreads];
  Gate read_, written_;
};

}  // namespace hrx::attention::hopper
