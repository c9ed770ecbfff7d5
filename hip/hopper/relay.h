// Where two squads share their rows and divide V's channels, only the first computes scores. Each of its
// lanes passes its results to the same lane of the second.
#pragma once

#include "arch/hopper.h"

namespace hrx::attention::hopper {

enum BarrierNumber {
  kStartBarrier,
  kLoadersBarrier,
  kRelayFreeBarrier,
  kRelayFullBarrier,
  kFirstTurnBarrier
};

template <int Words>
class Relay {
 public:
  // The second squad calls `open` first, and the first squad `close` last.
  static HRX_DEVICE void open() { pass_by(kRelayFreeBarrier, kThreads); }
  static HRX_DEVICE void close() { meet_at(kRelayFreeBarrier, kThreads); }

  template <class T>
  HRX_DEVICE void send(const T& message) {
    const Pairs<T> pairs = bit_cast<Pairs<T>>(message);
    meet_at(kRelayFreeBarrier, kThreads);
    HRX_UNROLL
    for (int i = 0; i < Pairs<T>::kCount; ++i) pairs_[i][thread_index() % kSquadThreads] = pairs.value[i];
    pass_by(kRelayFullBarrier, kThreads);
  }

  template <class T>
  HRX_DEVICE void receive(T& message) const {
    Pairs<T> pairs;
    meet_at(kRelayFullBarrier, kThreads);
    HRX_UNROLL
    for (int i = 0; i < Pairs<T>::kCount; ++i) pairs.value[i] = pairs_[i][thread_index() % kSquadThreads];
    pass_by(kRelayFreeBarrier, kThreads);
    memcpy(&message, &pairs, sizeof(T));
  }

 private:
  static constexpr int kThreads = 2 * kSquadThreads;

  template <class T>
  struct Pairs {
    static constexpr int kCount = sizeof(T) / sizeof(u64);
    static_assert(2 * kCount <= Words);
    u64 value[kCount];
  };

  u64 pairs_[Words / 2][kSquadThreads];
};

}  // namespace hrx::attention::hopper
