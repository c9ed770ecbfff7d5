// The instructions that nvidia.h is written in: sm_80 and later.
#pragma once

#include "common/tensor.h"

#define HRX_DEVICE __device__ __forceinline__
#define HRX_INLINE_LAMBDA __attribute__((always_inline))
#define HRX_PRAGMA(text) _Pragma(#text)
#define HRX_UNROLL HRX_PRAGMA(unroll)
#define HRX_UNROLL_BY(count) HRX_PRAGMA(unroll count)
#define HRX_NO_UNROLL HRX_PRAGMA(unroll 1)

// A kernel whose workgroups come in clusters says so with `kCluster`.
#ifdef HRX_CLUSTERS
#define HRX_CLUSTER_DIMS(Kernel) __cluster_dims__(Kernel::kCluster)
#else
#define HRX_CLUSTER_DIMS(Kernel)
#endif

// Shared memory past 48 KiB is sized at launch; the build reads hrx_shared_bytes from the PTX.
#define HRX_KERNEL(name, Kernel, resident_groups)                                                          \
  __device__ unsigned hrx_shared_bytes = sizeof(Kernel::Shared);                                           \
  extern "C" __global__ void HRX_CLUSTER_DIMS(Kernel) __launch_bounds__(Kernel::kThreads, resident_groups) \
      name(const __grid_constant__ Kernel::Params params) {                                                \
    extern __shared__ __align__(1024) char shared[];                                                       \
    Kernel::run(params, *reinterpret_cast<Kernel::Shared*>(shared));                                       \
  }

namespace hrx {

constexpr u32 kAllLanes = 0xffffffff;

template <class To, class From>
HRX_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

HRX_DEVICE int thread_index() {
  __builtin_assume(threadIdx.x < 1024);
  return threadIdx.x;
}
HRX_DEVICE int group_index() { return blockIdx.x; }
HRX_DEVICE u32 group_count() { return gridDim.x; }
HRX_DEVICE void barrier() { __syncthreads(); }

// From sm_90, a kernel marked `overlaps_previous` starts once the one before it allows, and may touch that
// one's results only after waiting. Its launch and its set-up then cost no time of their own.
HRX_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
HRX_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

HRX_DEVICE u32 ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }
HRX_DEVICE int count_bits(u32 bits) { return __popc(bits); }
HRX_DEVICE int wave_uniform(int value) { return value; }

// Keeps what is computed from `value` from being hoisted out of a rare branch into long-lived registers.
HRX_DEVICE int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class Params>
HRX_DEVICE const Params& reread(const Params& params) {
  return params;
}
HRX_DEVICE void settle(float (&)[8]) {}
HRX_DEVICE void schedule_boundary() {}

template <int Mask>
HRX_DEVICE u32 shuffle_xor(u32 value) {
  return __shfl_xor_sync(kAllLanes, value, Mask);
}

#define HRX_APPROXIMATION(name, instruction)                       \
  HRX_DEVICE float name(float x) {                                 \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x)); \
    return x;                                                      \
  }
HRX_APPROXIMATION(exp2_fast, "ex2")
HRX_APPROXIMATION(log2_fast, "lg2")
HRX_APPROXIMATION(reciprocal, "rcp")
HRX_APPROXIMATION(square_root, "sqrt")
#undef HRX_APPROXIMATION

HRX_DEVICE float max_number(float a, float b) { return fmaxf(a, b); }
HRX_DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }

HRX_DEVICE float float16_to_float(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
HRX_DEVICE u16 float_to_float16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
HRX_DEVICE u16 float_to_bfloat16(float x) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

template <class T>
HRX_DEVICE u32 pack_pair(float first, float second) {
  u32 pair;
  if constexpr (T::dtype == DType::float16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

HRX_DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Four 8x8 matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
template <bool Transposed>
HRX_DEVICE void load_matrices(u32 (&word)[4], u32 row_address) {
#define HRX_LDMATRIX(modifier)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])                \
               : "r"(row_address)                                                          \
               : "memory")
  if constexpr (Transposed) {
    HRX_LDMATRIX(".trans");
  } else {
    HRX_LDMATRIX("");
  }
#undef HRX_LDMATRIX
}

template <DType Type>
HRX_DEVICE void mma_16x8x16(float* c, const u32 (&a)[4], const u32* b) {
#define HRX_MMA(type)                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Type == DType::float16) {
    HRX_MMA("f16");
  } else {
    HRX_MMA("bf16");
  }
#undef HRX_MMA
}

// 16 bytes to shared memory. Unless `live`, nothing is read and zeros are written.
HRX_DEVICE void copy_async(u32 destination, const void* source, bool live) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(live ? 16 : 0)
               : "memory");
}
HRX_DEVICE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace hrx
