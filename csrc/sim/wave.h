// The CPU wave simulator: what a kernel sees of it, and what the launcher calls.
//
// Each lane is a fiber. Lanes switch only where they meet, and a wave runs alone from one barrier to the
// next, so a missing barrier reads stale LDS rather than getting lucky.
#pragma once

#include <cstddef>

#ifdef _WIN32
#define HRX_EXPORT extern "C" __declspec(dllexport)
#else
#define HRX_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace hrx::sim {

constexpr int kLanes = 32;

struct Kernel {
  void (*run)(const void* params, void* shared);
  int threads;
  std::size_t shared_bytes;
  std::size_t params_bytes;
};

struct Position {
  int thread, group;
};
extern constinit thread_local Position position;

// Computes a collective's results from what each lane brought. Returns a fault's description, or null.
using Collective = const char* (*)(void* const (&lanes)[kLanes]);

// Returns once all lanes of the wave have arrived and `collective` has run.
void meet(Collective collective, void* lane_data);
// `site` tells barriers apart: all threads must wait at the same one.
void wait_at_barrier(int site);

}  // namespace hrx::sim

// Runs `groups` workgroups. When `strict`, LDS starts as NaN and the order of waves varies.
// Returns the first fault, or null.
HRX_EXPORT const char* hrx_sim_launch(const hrx::sim::Kernel* kernel, int groups, const void* params,
                                      bool strict);
