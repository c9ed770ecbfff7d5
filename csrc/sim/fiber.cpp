#include "sim/fiber.h"

#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace hrx::sim {

constexpr std::size_t kStackBytes = 256 << 10;

#ifdef _WIN32

// Windows checks a thread's stack pointer against bounds that only its own fibers keep up to date.
Fiber::Fiber() : origin_(IsThreadAFiber() ? Origin::callers_own : Origin::converted_thread) {
  fiber_ = origin_ == Origin::callers_own ? GetCurrentFiber() : ConvertThreadToFiber(nullptr);
  if (!fiber_) throw std::bad_alloc();
}

Fiber::Fiber(void (*entry)()) : origin_(Origin::created) {
  constexpr std::size_t kCommittedBytes = 64 << 10;
  const auto start = [](void* entry) { reinterpret_cast<void (*)()>(entry)(); };
  fiber_ = CreateFiberEx(kCommittedBytes, kStackBytes, 0, start, reinterpret_cast<void*>(entry));
  if (!fiber_) throw std::bad_alloc();
}

Fiber::~Fiber() {
  if (origin_ == Origin::created) DeleteFiber(fiber_);
  if (origin_ == Origin::converted_thread) ConvertFiberToThread();
}

void Fiber::switch_to(Fiber& next) { SwitchToFiber(next.fiber_); }

#else

namespace {

constexpr std::size_t kGuardBytes = 64 << 10;  // whole pages of any size

char* map_stack() {
  void* region =
      mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();
  mprotect(region, kGuardBytes, PROT_NONE);
  return static_cast<char*>(region) + kGuardBytes;
}

}  // namespace

Fiber::Fiber() = default;

Fiber::~Fiber() {
  if (stack_) munmap(stack_ - kGuardBytes, kGuardBytes + kStackBytes);
}

#ifdef HRX_UCONTEXT_FIBERS

Fiber::Fiber(void (*entry)()) : stack_(map_stack()) {
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context_, entry, 0);
}

void Fiber::switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

#else

// swapcontext makes a system call for the signal mask; a lane needs only the callee-saved registers.
extern "C" void hrx_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl hrx_switch_stack
  .hidden hrx_switch_stack
  .type hrx_switch_stack, @function
hrx_switch_stack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

Fiber::Fiber(void (*entry)()) : stack_(map_stack()) {
  constexpr int kSavedRegisters = 6;
  void** top = reinterpret_cast<void**>(stack_ + kStackBytes);
  top[-1] = nullptr;  // stands for entry's return address, and so aligns its frame
  top[-2] = reinterpret_cast<void*>(entry);
  stack_pointer_ = top - 2 - kSavedRegisters;
}

void Fiber::switch_to(Fiber& next) { hrx_switch_stack(&stack_pointer_, next.stack_pointer_); }

#endif
#endif

}  // namespace hrx::sim
