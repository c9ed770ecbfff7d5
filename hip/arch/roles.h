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

// Keeps ptxas from putting later work before the stores above.
HRX_DEVICE void issue_stores() {
#if defined(__CUDACC__)
  __syncwarp();
#endif
}

}  // namespace hrx
