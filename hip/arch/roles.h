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

// Keeps ptxas from putting later work before the stores above.
HRX_DEVICE void issue_stores() {
#if defined(__CUDACC__)
  __syncwarp();
#endif
}

}  // namespace hrx
