// A stack and a saved context for one simulated lane.
#pragma once

#include <cstddef>

#if !defined(_WIN32) && (!defined(__x86_64__) || defined(HRX_PORTABLE_FIBERS))
#define HRX_UCONTEXT_FIBERS
#include <ucontext.h>
#endif

namespace hrx::sim {

class Fiber {
 public:
  // Stands for the calling thread, which needs one to switch to the others.
  Fiber();
  // The first switch to it calls `entry`, which must never return, on a stack above a guard page. Any thread
  // may make that switch or a later one.
  explicit Fiber(void (*entry)());
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  void switch_to(Fiber& next);

 private:
#ifdef _WIN32
  enum class Origin { created, converted_thread, callers_own } origin_;
  void* fiber_;
#else
  char* stack_ = nullptr;
#ifdef HRX_UCONTEXT_FIBERS
  ucontext_t context_;
#else
  void* stack_pointer_;
#endif
#endif
};

}  // namespace hrx::sim
