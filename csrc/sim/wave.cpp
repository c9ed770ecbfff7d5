#include "sim/wave.h"

#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "sim/counters.h"
#include "sim/fiber.h"

namespace hrx::sim {

constinit thread_local Position position{};

namespace {

constexpr int kMostThreads = 32;  // each maps a stack for every lane

// Why a lane stopped: at a collective, at a barrier, or, with neither, at the end of the kernel.
struct Stop {
  Collective collective = nullptr;
  int barrier_site = 0;

  bool operator==(const Stop&) const = default;
};

struct Lane {
  explicit Lane(void (*entry)()) : fiber(entry) {}

  Fiber fiber;
  Stop stop;
  void* data = nullptr;
};

struct alignas(16) SharedChunk {
  char bytes[16];
};

// Runs one workgroup at a time on the calling thread. After a fault it is spent: its lanes stand mid-kernel.
class Workgroup {
 public:
  const char* run(Fiber& scheduler, const Kernel& kernel, int group, const void* params, bool strict) {
    kernel_ = &kernel;
    params_ = params;
    // Allocated to size, so that AddressSanitizer sees an access past the end of LDS.
    shared_ = std::make_unique<SharedChunk[]>((kernel.shared_bytes + 15) / 16);
    if (strict) std::memset(shared_.get(), 0xff, kernel.shared_bytes);
    while (std::ssize(lanes_) < kernel.threads) lanes_.push_back(std::make_unique<Lane>(enter));
    scheduler_ = &scheduler;
    current = this;
    position.group = group;

    std::vector<int> order(kernel.threads / kLanes);
    std::iota(order.begin(), order.end(), 0);
    std::minstd_rand random(group + 1);
    do {
      if (strict) std::shuffle(order.begin(), order.end(), random);
      for (int wave : order) {
        if (const char* fault = run_to_barrier(wave)) return fault;
      }
      for (int wave : order) {
        if (lanes_[wave * kLanes]->stop != lanes_[0]->stop) return "waves did not reach the same barrier";
      }
    } while (lanes_[0]->stop != Stop{});
    return nullptr;
  }

  // Passes control to the next lane of the wave, or from the last back to the scheduler.
  void yield(Stop stop, void* data) {
    Lane& lane = *lanes_[position.thread];
    lane.stop = stop;
    lane.data = data;
    ++position.thread;
    lane.fiber.switch_to(position.thread % kLanes ? lanes_[position.thread]->fiber : *scheduler_);
  }

  static inline constinit thread_local Workgroup* current = nullptr;

 private:
  static void enter() {
    // Staggered, or every lane's frames would compete for the same cache sets.
    [[maybe_unused]] void* volatile gap = __builtin_alloca(position.thread % kLanes * 1152);
    while (true) run_lane();
  }

  // Not inlined: the next launch may be on another thread, whose thread_local variables lie elsewhere.
  [[gnu::noinline]] static void run_lane() {
    current->kernel_->run(current->params_, current->shared_.get());
    current->yield({}, nullptr);
  }

  const char* run_to_barrier(int wave) {
    const std::unique_ptr<Lane>* lanes = &lanes_[wave * kLanes];
    while (true) {
      position.thread = wave * kLanes;
      scheduler_->switch_to(lanes[0]->fiber);
      if (counting) tally_wave(shared_.get(), kernel_->shared_bytes);
      void* data[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lanes[lane]->stop != lanes[0]->stop)
          return "the lanes of a wave diverged at a barrier or collective";
        data[lane] = lanes[lane]->data;
      }
      if (!lanes[0]->stop.collective) return nullptr;
      if (const char* fault = lanes[0]->stop.collective(data)) return fault;
    }
  }

  const Kernel* kernel_;
  const void* params_;
  std::unique_ptr<SharedChunk[]> shared_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  Fiber* scheduler_;
};

// Mapping a workgroup's stacks costs more than a small launch, so they are kept between launches. There is no
// lock for a forked child to inherit, and no destructor to run at exit under a daemon thread's launch.
class WorkgroupPool {
 public:
  std::unique_ptr<Workgroup> take() {
    for (auto& place : idle_) {
      if (Workgroup* workgroup = place.exchange(nullptr)) return std::unique_ptr<Workgroup>(workgroup);
    }
    return std::make_unique<Workgroup>();
  }
  void give(std::unique_ptr<Workgroup> workgroup) {
    for (auto& place : idle_) {
      workgroup.reset(place.exchange(workgroup.release()));
      if (!workgroup) return;
    }
  }

 private:
  std::atomic<Workgroup*> idle_[2 * kMostThreads] = {};
};

int usable_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::thread::hardware_concurrency();
}

}  // namespace

void meet(Collective collective, void* lane_data) { Workgroup::current->yield({collective, 0}, lane_data); }
void wait_at_barrier(int site) { Workgroup::current->yield({nullptr, site}, nullptr); }

}  // namespace hrx::sim

const char* hrx_sim_launch(const hrx::sim::Kernel* kernel, int groups, const void* params, bool strict) {
  using namespace hrx::sim;
  static constinit WorkgroupPool pool;
  std::atomic<int> next_group = 0;
  std::atomic<const char*> first_fault = nullptr;
  const auto work = [&] {
    try {
      Fiber scheduler;
      auto workgroup = pool.take();
      for (int group; !first_fault && (group = next_group++) < groups;) {
        if (const char* fault = workgroup->run(scheduler, *kernel, group, params, strict))
          first_fault = fault;
      }
      if (!first_fault) pool.give(std::move(workgroup));
    } catch (const std::bad_alloc&) {
      first_fault = "out of memory for the lanes' stacks";
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (int i = std::min({groups, usable_cores(), kMostThreads}); i > 1; --i) helpers.emplace_back(work);
    work();
  }
  return first_fault;
}
