// Blackwell's tensor cores and tensor memory (TMEM). An address is lane << 16 | column.
//
// kCtas is 1, or 2 where a pair of CTAs shares each MMA. It is the same throughout a kernel.
#pragma once

#include <cstdint>

#include "base.h"
#include "ptx/mbarrier.cuh"

namespace b200_attn::ptx {

// Called by one whole warp of each CTA, which makes no other allocation. `base` is in shared
// memory.
template <int kCols, int kCtas>
__device__ __forceinline__ void tcgen05_alloc(uint32_t& base) {
  static_assert(kCols >= 32 && kCols <= 512 && (kCols & (kCols - 1)) == 0);
  asm volatile(
      "tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;\n"
      "tcgen05.relinquish_alloc_permit.cta_group::%2.sync.aligned;" ::"r"(shared_address(&base)),
      "n"(kCols), "n"(kCtas)
      : "memory");
}

template <int kCols, int kCtas>
__device__ __forceinline__ void tcgen05_dealloc(uint32_t base) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(base), "n"(kCols),
               "n"(kCtas)
               : "memory");
}

__device__ __forceinline__ void tcgen05_fence_before_thread_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ __forceinline__ void tcgen05_fence_after_thread_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// Loaded registers may be used without this, but the cells may not be overwritten.
__device__ __forceinline__ void tcgen05_wait_ld() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void tcgen05_wait_st() {
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}

// Arrives, in each of the CTAs, once all the MMAs that this thread has issued are complete.
template <int kCtas>
__device__ __forceinline__ void tcgen05_commit(Mbarrier& barrier) {
  if constexpr (kCtas == 1) {
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
            barrier.address())
        : "memory");
  } else {
    constexpr uint16_t kBothRanks = 0b11;
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
        " [%0], %1;" ::"r"(barrier.address()),
        "h"(kBothRanks)
        : "memory");
  }
}

// An operand's format in the instruction descriptor of its kind of MMA.
template <DataType kType>
constexpr uint32_t operand_format() {
  return kType == DataType::kBf16 || kType == DataType::kInt8 ? 1 : 0;
}

// For D[kM, kN], which is of int32 for INT8 operands, and otherwise of fp32 (PTX ISA, "Instruction
// descriptor"). kTransposeB is for a b whose N index is contiguous.
template <DataType kTypeA, DataType kTypeB, int kM, int kN, bool kTransposeB>
inline constexpr uint32_t kInstructionDescriptor =
    (kTypeA == DataType::kInt8 ? 2U : 1U) << 4 | operand_format<kTypeA>() << 7 |
    operand_format<kTypeB>() << 10 | uint32_t{kTransposeB} << 16 | uint32_t{kN / 8} << 17 |
    uint32_t{kM / 16} << 24;

// clang-format off
#define B200_ATTN_MMA(kind, a_operand, a_constraint) asm volatile( \
    "{ .reg .pred p; setp.ne.b32 p, %4, 0;\n" \
    "tcgen05.mma.cta_group::%5.kind::" kind " [%0], " a_operand ", %2, %3, p; }" \
    :: "r"(d), a_constraint(a), "l"(b), "r"(instruction), "r"(int{accumulate}), "n"(kCtas) \
    : "memory")
// clang-format on

// d = (accumulate ? d : 0) + a[128, K] b[K, N], with a and b described in shared memory. K is 32
// bytes of kType. One thread issues it. In a pair, each CTA has 128 rows of a and of d, and half of
// b's N columns, all at the same addresses.
template <int kCtas, DataType kType>
__device__ __forceinline__ void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b,
                                            uint32_t instruction, bool accumulate) {
  if constexpr (kType == DataType::kInt8) {
    B200_ATTN_MMA("i8", "%1", "l");
  } else {
    static_assert(kType == DataType::kBf16 || kType == DataType::kFp16);
    B200_ATTN_MMA("f16", "%1", "l");
  }
}

// The same with a in TMEM, four bytes to a column.
template <int kCtas, DataType kType>
__device__ __forceinline__ void tcgen05_mma_from_tmem(uint32_t d, uint32_t a, uint64_t b,
                                                      uint32_t instruction, bool accumulate) {
  if constexpr (kType == DataType::kE4m3) {
    B200_ATTN_MMA("f8f6f4", "[%1]", "r");
  } else {
    static_assert(kType == DataType::kBf16 || kType == DataType::kFp16);
    B200_ATTN_MMA("f16", "[%1]", "r");
  }
}

#undef B200_ATTN_MMA

// clang-format off
#define B200_ATTN_R8(c, i) c(r[i]), c(r[i + 1]), c(r[i + 2]), c(r[i + 3]), \
                           c(r[i + 4]), c(r[i + 5]), c(r[i + 6]), c(r[i + 7])

// Each thread loads 32 adjacent columns of its own lane into r[0..31].
__device__ __forceinline__ void tcgen05_ld_x32(float* r, uint32_t address) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];"
      : B200_ATTN_R8("=f", 0), B200_ATTN_R8("=f", 8), B200_ATTN_R8("=f", 16),
        B200_ATTN_R8("=f", 24)
      : "r"(address) : "memory");
}

// The same, and returns the largest that is not NaN. Only sm_103 has it.
__device__ __forceinline__ float tcgen05_ld_max_x32(float* r, uint32_t address) {
  float maximum;
  asm volatile("tcgen05.ld.red.sync.aligned.32x32b.x32.max.f32 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, [%33];"
      : B200_ATTN_R8("=f", 0), B200_ATTN_R8("=f", 8), B200_ATTN_R8("=f", 16),
        B200_ATTN_R8("=f", 24), "=f"(maximum)
      : "r"(address) : "memory");
  return maximum;
}

__device__ __forceinline__ void tcgen05_ld_x16(float (&r)[16], uint32_t address) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x16.b32 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
      : B200_ATTN_R8("=f", 0), B200_ATTN_R8("=f", 8) : "r"(address) : "memory");
}

__device__ __forceinline__ void tcgen05_st_x16(uint32_t address, const uint32_t (&r)[16]) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 [%16], {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15};"
      :: B200_ATTN_R8("r", 0), B200_ATTN_R8("r", 8), "r"(address) : "memory");
}

#undef B200_ATTN_R8
// clang-format on

}  // namespace b200_attn::ptx
