// Where two squads share their rows and divide V's channels, only the first computes scores. Each of its
// lanes passes its results to the same lane of the second.
#pragma once

#include "arch/hopper.h"
#include "hopper/barriers.h"

namespace hrx::attention::hopper {

template <int Words>
class Relay {
 public:
  template <class T>
  HRX_DEVICE void send(const T& message) {
    const Pairs<T> pairs = bit_cast<Pairs<T>>(message);
    meet();  // the last message has been read
    HRX_UNROLL
    for (int i = 0; i < Pairs<T>::kCount; ++i) pairs_[i][thread_index() % kSquadThreads] = pairs.value[i];
    meet();
  }

  template <class T>
  HRX_DEVICE void receive(T& message) const {
    Pairs<T> pairs;
    meet();
    meet();
    HRX_UNROLL
    for (int i = 0; i < Pairs<T>::kCount; ++i) pairs.value[i] = pairs_[i][thread_index() % kSquadThreads];
    memcpy(&message, &pairs, sizeof(T));
  }

 private:
  template <class T>
  struct Pairs {
    static constexpr int kCount = sizeof(T) / sizeof(u64);
    static_assert(2 * kCount <= Words);
    u64 value[kCount];
  };

  static HRX_DEVICE void meet() { meet_at(kRelayBarrier, 2 * kSquadThreads); }

  u64 pairs_[Words / 2][kSquadThreads];
};

}  // namespace hrx::attention::hopper
