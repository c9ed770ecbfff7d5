#include "sim/fiber.h"

#include <sys/mman.h>

#include <new>

namespace hrx::sim {

constexpr std::size_t kGuardBytes = 64 << 10;  // whole pages of any size

Stack::Stack() {
  void* region =
      mmap(nullptr, kGuardBytes + kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();
  mprotect(region, kGuardBytes, PROT_NONE);
  base_ = static_cast<char*>(region) + kGuardBytes;
}

Stack::~Stack() { munmap(base_ - kGuardBytes, kGuardBytes + kBytes); }

#ifdef HRX_UCONTEXT_FIBERS

void Context::prepare(char* stack, std::size_t stack_bytes, void (*entry)()) {
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = stack_bytes};
  makecontext(&context_, entry, 0);
}

void Context::switch_to(Context& next) { swapcontext(&context_, &next.context_); }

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

void Context::prepare(char* stack, std::size_t stack_bytes, void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  void** top = reinterpret_cast<void**>(stack + stack_bytes);
  top[-1] = nullptr;  // stands for entry's return address, and so aligns its frame
  top[-2] = reinterpret_cast<void*>(entry);
  stack_pointer_ = top - 2 - kSavedRegisters;
}

void Context::switch_to(Context& next) { hrx_switch_stack(&stack_pointer_, next.stack_pointer_); }

#endif

}  // namespace hrx::sim
