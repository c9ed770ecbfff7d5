// Where two squads share their rows and divide V's channels, only the first computes scores. Each of its
// lanes passes its results to the same lane of the second.
#pragma once

#include "arch/hopper.h"
#include "hopper/barriers.h"

namespace hrx::attention::hopper {

template <int Words>
class Relay {
 public:
  // Both squads call this from one place, as an aligned barrier asks.
  template <class T>
  HRX_DEVICE void pass(T& message, bool sends) {
    u64 pairs[sizeof(T) / sizeof(u64)];
    static_assert(sizeof(pairs) == sizeof(T) && sizeof(T) <= Words * sizeof(u32));
    meet_at(kRelayBarrier, 2 * kSquadThreads);  // the last message has been read
    if (sends) {
      memcpy(pairs, &message, sizeof(T));
      HRX_UNROLL
      for (u32 i = 0; i < sizeof(T) / sizeof(u64); ++i) pairs_[i][thread_index() % kSquadThreads] = pairs[i];
    }
    meet_at(kRelayBarrier, 2 * kSquadThreads);
    if (!sends) {
      HRX_UNROLL
      for (u32 i = 0; i < sizeof(T) / sizeof(u64); ++i) pairs[i] = pairs_[i][thread_index() % kSquadThreads];
      memcpy(&message, pairs, sizeof(T));
    }
  }

 private:
  u64 pairs_[Words / 2][kSquadThreads];
};

}  // namespace hrx::attention::hopper
