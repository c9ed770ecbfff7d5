// For workgroups whose waves have different jobs.
#pragma once

#include "arch/arch.h"

namespace hrx {

// As barrier(), but each wave may come to it from another place in the code. __syncthreads() forbids that.
HRX_DEVICE void barrier_across_roles() {
#if defined(__CUDACC__)
  asm volatile("barrier.sync 0;" ::: "memory");
#else
  barrier();
#endif
}

// As barrier(), among the lanes of one wave.
HRX_DEVICE void wave_barrier() {
#if defined(__CUDACC__)
  __syncwarp();
#elif defined(HRX_SIMULATOR)
  ballot(true);
#else
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront", "local");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront", "local");
#endif
}

// As publish_copies(), for those that only the wave itself reads.
HRX_DEVICE void publish_copies_in_wave() {
#if defined(__CUDACC__)
  wait_for_async_copies();
#endif
  wave_barrier();
}

// Keeps ptxas from putting later work before the stores above.
HRX_DEVICE void issue_stores() {
#if defined(__CUDACC__)
  __syncwarp();
#endif
}

// Makes ptxas find `bits`, which are not all ones, before the next barrier or wait. It keeps a store in
// front, even one that never happens.
HRX_DEVICE void find_now([[maybe_unused]] u32 bits) {
#if defined(__CUDACC__)
  asm volatile("{.reg .pred never; setp.eq.u32 never, %0, -1; @never st.shared.u32 [%0], %0;}" ::"r"(bits)
               : "memory");
#endif
}

}  // namespace hrx
