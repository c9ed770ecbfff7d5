// The instructions that hopper.h is written in: sm_90a alone.
#pragma once

#include "arch/arch.h"

#define HRX_NVCC_VERSION (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

namespace hrx {

#ifdef HRX_CLUSTERS
constexpr bool kInClusters = true;
#else
constexpr bool kInClusters = false;
#endif

constexpr int kSquadWaves = 4;  // NVIDIA's "warpgroup": the adjacent waves that issue one wgmma
constexpr int kSquadThreads = kSquadWaves * kWaveSize;

// The compiler keeps what derives from this in uniform registers, which wgmma needs for its descriptors.
HRX_DEVICE u32 from_first_lane(u32 value) { return __shfl_sync(kAllLanes, value, 0); }

// True in one lane. Unlike a test of the lane's index, it tells the compiler so.
HRX_DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

HRX_DEVICE const char* from_lane(const char* pointer, int lane) {
  return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(pointer), lane));
}

// Keeps the compiler from computing an address anew for each use.
HRX_DEVICE const char* pinned(const char* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

template <int Count>
HRX_DEVICE void shed_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
HRX_DEVICE void take_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Numbered barriers, for some of a workgroup's threads. Number 0 is barrier()'s.
HRX_DEVICE void meet_at(u32 number, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
HRX_DEVICE void pass_by(u32 number, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
HRX_DEVICE bool any_at(u32 number, u32 threads, bool condition) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(number), "r"(threads), "r"(u32{condition})
               : "memory");
  return any;
}

// An mbarrier. Its phase ends once the set number of arrivals, and all copies tied to it, are in.
struct Gate {
  u64 state;

  HRX_DEVICE void reset(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  HRX_DEVICE void arrive(u32 count = 1) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                 : "memory");
  }
  HRX_DEVICE void expect_bytes(u32 bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's copy_async calls so far are done.
  HRX_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  HRX_DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// wgmma and the copy engine see shared memory through another path than ordinary accesses and copy_async.
HRX_DEVICE void order_for_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ptxas moves no instruction across a branch, and keeps one that skips a loop. This loop ends at once.
HRX_DEVICE void split_schedule(bool rare_condition) {
  if (HRX_RARELY(rare_condition)) {
    asm volatile(
        "{.reg .pred p; .reg .u32 t; again: mov.u32 t, %clock; setp.eq.u32 p, t, 0; @p bra.uni again;}" ::
            : "memory");
  }
}

// All 32 for any larger count.
HRX_DEVICE u32 low_bits(u32 count) { return __funnelshift_lc(~0u, 0, count); }

// The compiler issues these in the order in which they are written.
HRX_DEVICE Chunk load_in_order(const char* address) {
  Chunk chunk;
  asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(chunk.word[0]), "=r"(chunk.word[1]), "=r"(chunk.word[2]), "=r"(chunk.word[3])
               : "l"(address));
  return chunk;
}

HRX_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Copies that a thread commits together can be waited for apart from later ones.
HRX_DEVICE void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int StillRunning>
HRX_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(StillRunning) : "memory");
}

// What L2 does with a line that a copy brings in.
struct CachePolicy {
  u64 bits;

  // Lines that are `passing` make way for each other, in place of pushing out what was there.
  static HRX_DEVICE CachePolicy of(bool passing) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return {from_first_lane(passing) ? first : normal};
  }
};

HRX_DEVICE void copy_async(u32 destination, const void* source, bool live, CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(destination),
               "l"(source), "r"(live ? 16 : 0), "l"(policy.bits)
               : "memory");
}

// copy_async for 4 or 8 bytes. Like it, this has L2 fetch the whole line.
template <int Bytes>
HRX_DEVICE void copy_piece_async(u32 destination, const void* source, bool live) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(destination), "l"(source),
               "n"(Bytes), "r"(live ? Bytes : 0)
               : "memory");
}

// The two halves of a barrier for a cluster's workgroups. With `Publishes`, earlier writes to shared
// memory are seen after it.
template <bool Publishes = true>
HRX_DEVICE void leave_for_cluster() {
  __syncwarp();
  if constexpr (Publishes && HRX_NVCC_VERSION >= 1208) {
    // The full fence would wait for global memory too, for a third of a microsecond.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  } else if constexpr (Publishes) {
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
  }
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
HRX_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

template <u32 Size>
HRX_DEVICE u32 rank_in_cluster() {
  return static_cast<u32>(group_index()) % Size;
}

HRX_DEVICE u32 address_in_cluster(const void* own, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// Reads the same object in the shared memory of the cluster's `rank`th workgroup.
template <class T>
HRX_DEVICE T load_in_cluster(const T& own, u32 rank) {
  const u32 address = address_in_cluster(&own, rank);
  u32 words[sizeof(T) / 4];
  if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared::cluster.v2.u32 {%0,%1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address)
                 : "memory");
  } else {
    static_assert(sizeof(T) == kChunkBytes);
    asm volatile("ld.shared::cluster.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
  return bit_cast<T>(words);
}

// Stores `value` at `own`'s place in the cluster's `rank`th workgroup. Its bytes count towards the gate
// there.
template <class T>
HRX_DEVICE void send_in_cluster(const T& value, T& own, Gate& own_gate, u32 rank) {
  const u32 address = address_in_cluster(&own, rank), gate = address_in_cluster(&own_gate, rank);
  if constexpr (sizeof(T) == sizeof(u64)) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(address),
                 "l"(bit_cast<u64>(value)), "r"(gate)
                 : "memory");
  } else {
    const Chunk chunk = bit_cast<Chunk>(value);
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
            address),
        "r"(chunk.word[0]), "r"(chunk.word[1]), "r"(chunk.word[2]), "r"(chunk.word[3]), "r"(gate)
        : "memory");
  }
}

// A block of float16 values can round past the largest one; an Inf would reach rows that do not see it.
template <class T>
HRX_DEVICE u32 pack_pair_saturating(float first, float second) {
  if constexpr (T::dtype == DType::float16) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  } else {
    return pack_pair<T>(first, second);
  }
}

// NaN if either half of `pair`, or `so_far`, is not finite; otherwise `so_far`.
template <class T>
HRX_DEVICE u32 note_unless_finite(u32 so_far, u32 pair) {
  if constexpr (T::dtype == DType::float16) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(so_far) : "r"(pair), "r"(0));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(so_far) : "r"(pair), "r"(0));
  }
  return so_far;
}

}  // namespace hrx
