// A stack and a saved context for one simulated lane.
#pragma once

#include <cstddef>

#if !defined(__x86_64__) || defined(HRX_PORTABLE_FIBERS)
#define HRX_UCONTEXT_FIBERS
#include <ucontext.h>
#endif

namespace hrx::sim {

class Context {
 public:
  // The next switch to this context calls `entry`, which must never return, on the given stack.
  void prepare(char* stack, std::size_t stack_bytes, void (*entry)());
  void switch_to(Context& next);

 private:
#ifdef HRX_UCONTEXT_FIBERS
  ucontext_t context_;
#else
  void* stack_pointer_;
#endif
};

// Address space for one lane's stack, above a guard page.
class Stack {
 public:
  static constexpr std::size_t kBytes = 256 << 10;

  Stack();
  ~Stack();
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;

  char* base() const { return base_; }

 private:
  char* base_;
};

}  // namespace hrx::sim
