// wgmma: a product that a squad starts together, and that runs while its waves do other work.
#pragma once

#include "arch/hopper_intrinsics.h"

namespace hrx {

HRX_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HRX_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int StillRunning>
HRX_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

// Keeps the compiler from moving a use of these registers across a wait or a fence.
template <int Tiles>
HRX_DEVICE void hold(Accumulator (&tiles)[Tiles]) {
  HRX_UNROLL
  for (Accumulator& tile : tiles) {
    HRX_UNROLL
    for (float& x : tile.value) asm volatile("" : "+f"(x)::"memory");
  }
}

// The high word is the same for every tile: the 128-byte swizzle, and 1024 bytes from eight rows to the next.
HRX_DEVICE u64 descriptor(u32 low_word) {
  u64 whole;
  asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(whole) : "r"(low_word));
  return whole;
}

#define HRX_TILE(i)                                                                                        \
  "+f"(c[i].value[0]), "+f"(c[i].value[1]), "+f"(c[i].value[2]), "+f"(c[i].value[3]), "+f"(c[i].value[4]), \
      "+f"(c[i].value[5]), "+f"(c[i].value[6]), "+f"(c[i].value[7])
#define HRX_TILES_64 HRX_TILE(0), HRX_TILE(1), HRX_TILE(2), HRX_TILE(3)
#define HRX_TILES_80 HRX_TILES_64, HRX_TILE(4)
#define HRX_TILES_128 HRX_TILES_80, HRX_TILE(5), HRX_TILE(6), HRX_TILE(7)
#define HRX_NAMES_64                                                                                        \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%" \
  "28,%29,%30,%31"
#define HRX_NAMES_80 HRX_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define HRX_NAMES_128 \
  HRX_NAMES_80        \
  ",%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define HRX_WGMMA_OF(type, columns, rest, ...)                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" HRX_NAMES_##columns "}, " rest ";"                               \
               : HRX_TILES_##columns                                                 \
               : __VA_ARGS__)
#define HRX_WGMMA(...)                              \
  if constexpr (Element::dtype == DType::float16) { \
    HRX_WGMMA_OF("f16", __VA_ARGS__);               \
  } else {                                          \
    HRX_WGMMA_OF("bf16", __VA_ARGS__);              \
  }

// c = a * b^T, or c += with `Adds`, for 64 rows and a depth of 16. `a` and `b` describe shared memory.
template <class Element, int Columns, bool Adds>
HRX_DEVICE void wgmma(Accumulator* c, u32 a, u32 b) {
  if constexpr (Columns == 64) {
    HRX_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(descriptor(a)), "l"(descriptor(b)), "n"(int{Adds}))
  } else if constexpr (Columns == 80) {
    HRX_WGMMA(80, "%40, %41, %42, 1, 1, 0, 0", "l"(descriptor(a)), "l"(descriptor(b)), "n"(int{Adds}))
  } else {
    static_assert(Columns == 128);
    HRX_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(descriptor(a)), "l"(descriptor(b)), "n"(int{Adds}))
  }
}

// The same with `a` in registers. With `Transposed`, c += a * b.
template <class Element, int Columns, bool Adds, bool Transposed = false>
HRX_DEVICE void wgmma(Accumulator* c, const Operand<Element>& a, u32 b) {
#define HRX_INPUTS                                                                                    \
  "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(descriptor(b)), "n"(int{Adds}), \
      "n"(int{Transposed})
  if constexpr (Columns == 64) {
    HRX_WGMMA(64, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38", HRX_INPUTS)
  } else {
    static_assert(Columns == 128);
    HRX_WGMMA(128, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70", HRX_INPUTS)
  }
#undef HRX_INPUTS
}

#undef HRX_WGMMA
#undef HRX_WGMMA_OF
#undef HRX_NAMES_128
#undef HRX_NAMES_80
#undef HRX_NAMES_64
#undef HRX_TILES_128
#undef HRX_TILES_80
#undef HRX_TILES_64
#undef HRX_TILE

}  // namespace hrx
