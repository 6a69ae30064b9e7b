// Hopper's warpgroup matrix multiply.
#pragma once

#include <cstdint>

#include "base.h"

namespace b200_attn::ptx {

// Precedes a batch of wgmmas whose registers were written by other instructions.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes a wgmma to be finished once it is issued. Pinning its registers after the wait
// and before the fence keeps their uses and definitions on the right side of each.
template <int kCount>
__device__ __forceinline__ void pin(float (&r)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(r[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&r)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("" : "+r"(r[i][0]), "+r"(r[i][1]), "+r"(r[i][2]), "+r"(r[i][3])::"memory");
  }
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&r)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(r[i])::"memory");
}

// For accumulators that the next wgmma overwrites. Its operands read them, so the compiler would
// otherwise carry their old values there, and ptxas may then serialise the wgmmas.
template <int kCount>
__device__ __forceinline__ void discard(float (&r)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(r[i]));
}

template <int kCount>
__device__ __forceinline__ void discard(uint32_t (&r)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "=r"(r[i]));
}

// clang-format off
#define B200_ATTN_D8(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), \
                           c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define B200_ATTN_D32(c, i) B200_ATTN_D8(c, i), B200_ATTN_D8(c, i + 8), B200_ATTN_D8(c, i + 16), \
                            B200_ATTN_D8(c, i + 24)
#define B200_ATTN_R32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define B200_ATTN_R64 B200_ATTN_R32 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define B200_ATTN_A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate})
#define B200_ATTN_INPUTS B200_ATTN_A_AND_B, "n"(int{kTransposeB})
#define B200_ATTN_WGMMA_N64(type) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" B200_ATTN_R32 "}, " \
      "{%32, %33, %34, %35}, %36, p, 1, 1, %38; }" \
      : B200_ATTN_D32("+f", 0) : B200_ATTN_INPUTS : "memory")
#define B200_ATTN_WGMMA_N128(type) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" B200_ATTN_R64 "}, " \
      "{%64, %65, %66, %67}, %68, p, 1, 1, %70; }" \
      : B200_ATTN_D32("+f", 0), B200_ATTN_D32("+f", 32) : B200_ATTN_INPUTS : "memory")
#define B200_ATTN_WGMMA_N128_SHARED(type) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" B200_ATTN_R64 "}, " \
      "%64, %65, p, 1, 1, 0, 0; }" \
      : B200_ATTN_D32("+f", 0), B200_ATTN_D32("+f", 32) : "l"(a), "l"(b), "r"(int{accumulate}) : "memory")
// clang-format on

// d[64, N] = (accumulate ? d : 0) + a[64, 16] b[16, N], with a in registers and b described in
// shared memory. N is twice the length of d. kTransposeB is for a b whose N index is contiguous.
template <DataType kTypeA, DataType kTypeB, bool kTransposeB>
__device__ __forceinline__ void wgmma(float (&d)[32], const uint32_t (&a)[4], uint64_t b,
                                      bool accumulate) {
  static_assert(kTypeA == kTypeB, "16-bit operands share one type");
  if constexpr (kTypeA == DataType::kBf16) {
    B200_ATTN_WGMMA_N64("bf16");
  } else {
    static_assert(kTypeA == DataType::kFp16);
    B200_ATTN_WGMMA_N64("f16");
  }
}

template <DataType kTypeA, DataType kTypeB, bool kTransposeB>
__device__ __forceinline__ void wgmma(float (&d)[64], const uint32_t (&a)[4], uint64_t b,
                                      bool accumulate) {
  static_assert(kTypeA == kTypeB, "16-bit operands share one type");
  if constexpr (kTypeA == DataType::kBf16) {
    B200_ATTN_WGMMA_N128("bf16");
  } else {
    static_assert(kTypeA == DataType::kFp16);
    B200_ATTN_WGMMA_N128("f16");
  }
}

// The same with a described in shared memory, and neither transposed.
template <DataType kTypeA, DataType kTypeB>
__device__ __forceinline__ void wgmma(float (&d)[64], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kTypeA == kTypeB, "16-bit operands share one type");
  if constexpr (kTypeA == DataType::kBf16) {
    B200_ATTN_WGMMA_N128_SHARED("bf16");
  } else {
    static_assert(kTypeA == DataType::kFp16);
    B200_ATTN_WGMMA_N128_SHARED("f16");
  }
}

// clang-format off
// The 8-bit forms reduce 32 at a time, and cannot transpose b. This one has a in shared memory.
__device__ __forceinline__ void wgmma_int8(uint32_t (&d)[64], uint64_t a, uint64_t b,
                                           bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" B200_ATTN_R64 "}, %64, %65, p; }"
      : B200_ATTN_D32("+r", 0), B200_ATTN_D32("+r", 32)
      : "l"(a), "l"(b), "r"(int{accumulate}) : "memory");
}

// `d` holds the bits of floats.
__device__ __forceinline__ void wgmma_e5m2(uint32_t (&d)[64], const uint32_t (&a)[4], uint64_t b,
                                           bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e5m2.e5m2 {" B200_ATTN_R64 "}, "
      "{%64, %65, %66, %67}, %68, p, 1, 1; }"
      : B200_ATTN_D32("+r", 0), B200_ATTN_D32("+r", 32) : B200_ATTN_A_AND_B : "memory");
}

__device__ __forceinline__ void wgmma_e4m3(float (&d)[68], const uint32_t (&a)[4], uint64_t b,
                                           bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %73, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" B200_ATTN_R64 ", %64, %65, %66, %67}, "
      "{%68, %69, %70, %71}, %72, p, 1, 1; }"
      : B200_ATTN_D32("+f", 0), B200_ATTN_D32("+f", 32), "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67])
      : B200_ATTN_A_AND_B : "memory");
}
// clang-format on

#undef B200_ATTN_A_AND_B
#undef B200_ATTN_WGMMA_N128_SHARED
#undef B200_ATTN_WGMMA_N128
#undef B200_ATTN_WGMMA_N64
#undef B200_ATTN_INPUTS
#undef B200_ATTN_R64
#undef B200_ATTN_R32
#undef B200_ATTN_D32
#undef B200_ATTN_D8

}  // namespace b200_attn::ptx
