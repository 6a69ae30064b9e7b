// The shared-memory barrier that threads, TMA copies and tensor-core commits arrive on.
#pragma once

#include <cstdint>

#include "ptx/sync.cuh"

namespace b200_attn::ptx {

// Whose stores a wait must make visible.
enum class Scope { kCta, kCluster };

// clang-format off
#define B200_ATTN_WAIT(scope) asm volatile( \
    "{\n" \
    ".reg .pred p;\n" \
    ".reg .b32 ticks, now;\n" \
    "mbarrier.try_wait.parity" scope ".shared::cta.b64 p, [%0], %1;\n" \
    "@p bra DONE;\n" \
    "mov.b32 ticks, 0;\n" \
    "RETRY:\n" \
    "mbarrier.try_wait.parity" scope ".shared::cta.b64 p, [%0], %1;\n" \
    "@p bra DONE;\n" \
    "mov.u32 now, %%globaltimer_lo;\n" \
    "shr.u32 now, now, 24;\n" \
    "xor.b32 now, now, ticks;\n" \
    "and.b32 now, now, 1;\n" \
    "add.u32 ticks, ticks, now;\n" \
    "setp.lt.u32 p, ticks, 4096;\n" \
    "@p bra RETRY;\n" \
    "trap;\n" \
    "DONE:\n" \
    "}" :: "r"(address()), "r"(parity) : "memory")
// clang-format on

class alignas(8) Mbarrier {
 public:
  __device__ __forceinline__ uint32_t address() const { return shared_address(this); }

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One arrival on behalf of the whole warp.
  __device__ __forceinline__ void arrive_for_warp() {
    __syncwarp();
    if (elect_one()) arrive();
  }

  // Arrives on a barrier of any CTA in the cluster, whose address comes from mapa().
  static __device__ __forceinline__ void arrive_at(uint32_t mapped_address) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapped_address) : "memory");
  }

  __device__ __forceinline__ void arrive_expect_tx(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  static __device__ __forceinline__ void arrive_expect_tx_at(uint32_t mapped_address,
                                                             uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(mapped_address),
                 "r"(bytes)
                 : "memory");
  }

  // Whether the phase of this parity is complete. If so, this stands for a wait.
  __device__ __forceinline__ bool test(uint32_t parity) {
    uint32_t is_complete;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.u32 %0, 1, 0, p; }"
        : "=r"(is_complete)
        : "r"(address()), "r"(parity)
        : "memory");
    return is_complete != 0;
  }

  // Waits for the phase of this parity to complete, and traps after about a minute, so that a fault
  // becomes an error rather than a hung GPU. It counts the changes that it sees in bit 24 of the
  // nanosecond clock, so time spent preempted or in a debugger does not use the minute up.
  // The trap stays outside the loop and inside this block, or ptxas serialises every wgmma.
  template <Scope kScope = Scope::kCta>
  __device__ __forceinline__ void wait(uint32_t parity) {
    if constexpr (kScope == Scope::kCluster) {
      B200_ATTN_WAIT(".acquire.cluster");
    } else {
      B200_ATTN_WAIT("");
    }
  }

 private:
  uint64_t state_;
};

#undef B200_ATTN_WAIT

// Follows the last init, before the barrier that publishes it to the CTA or cluster.
__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace b200_attn::ptx
