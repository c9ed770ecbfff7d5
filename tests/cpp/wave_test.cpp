// The simulator runs sound kernels and stops unsound ones.
#include <cstring>
#include <set>

#include "check.h"
#include "common/math.h"

using namespace hrx;

constexpr int kThreads = 128, kGroups = 16;
float results[kGroups][kThreads];

using Body = void (*)(float* shared);

const char* launch(Body body, bool strict = true) {
  const sim::Kernel kernel = {[](const void* params, void* shared) {
                                (*static_cast<const Body*>(params))(static_cast<float*>(shared));
                              },
                              kThreads, kThreads * sizeof(float), sizeof(Body)};
  return hrx_sim_launch(&kernel, kGroups, &body, strict);
}

bool stops_with(const char* reason, Body body) {
  const char* fault = launch(body);
  return fault && std::strstr(fault, reason);
}

float& result() { return results[group_index()][thread_index()]; }

int main() {
  CHECK(!launch([](float* shared) {
    shared[thread_index()] = lanes_sum<32>(thread_index());
    barrier();
    result() =
        shared[kThreads - 1 - thread_index()] + __builtin_popcount(ballot(lane_index() < group_index()));
  }));
  CHECK(results[0][127] == 496 && results[5][0] == 496 + 96 * 32 + 5);

  // Strict LDS starts as NaN.
  CHECK(!launch([](float* shared) { result() = shared[thread_index()]; }));
  CHECK(results[3][7] != results[3][7]);

  // Strict waves run in varying order, so a race has more than one outcome.
  CHECK(!launch([](float* shared) {
    shared[0] = wave_index();
    barrier();
    result() = shared[0];
  }));
  std::set<float> winners;
  for (const auto& group : results) winners.insert(group[0]);
  CHECK(winners.size() > 1);

  CHECK(stops_with("same barrier", [](float*) {
    if (wave_index() == 1) barrier();
  }));
  // Outside the macro, which would give both barriers its own line.
  const Body different_barriers = [](float*) {
    if (wave_index() == 1) {
      barrier();
    } else {
      barrier();
    }
  };
  CHECK(stops_with("same barrier", different_barriers));
  CHECK(stops_with("diverged", [](float*) {
    if (lane_index() < 5) ballot(true);
  }));

  CHECK(!launch([](float*) {
    Accumulator c = {};
    multiply_add(c, Operand<Float16>{{static_cast<u32>(lane_index() % 16)}}, {});
  }));
  CHECK(stops_with("half-waves", [](float*) {
    Accumulator c = {};
    multiply_add(c, Operand<Float16>{{static_cast<u32>(lane_index())}}, {});
  }));
}
