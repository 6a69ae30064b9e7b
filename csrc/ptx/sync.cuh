// Thread identity, barriers other than mbarriers, fences and the register budget.
#pragma once

#include <cstdint>

namespace b200_attn::ptx {

inline constexpr uint32_t kAllLanes = 0xffffffffU;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// For code off the main loop. The compiler cannot hoist what is derived from this, so that takes up
// no registers the rest of the time.
__device__ __forceinline__ int fresh_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(static_cast<unsigned>(lane) < 32);
  return lane;
}

// The shuffle tells ptxas that the value is the same in every lane, which lets whatever is derived
// from it live in uniform registers.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

__device__ __forceinline__ bool any_lane(bool condition) {
  return __any_sync(kAllLanes, condition) != 0;
}

// Of numbers that are neither negative nor NaN, whose order is that of their bits.
__device__ __forceinline__ float largest_in_warp(float value) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value)));
}

// True in one lane of a converged warp, and always in the same one.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The assumption gets global rather than generic loads and stores. __cvta_global_to_generic would
// too, but nvcc 13.0 never finishes compiling the kernels with it.
template <class T>
__device__ __forceinline__ T* global_pointer(uint64_t address) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

__device__ __forceinline__ void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void bar_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The address of the same shared-memory location in the cluster's CTA `rank`.
__device__ __forceinline__ uint32_t mapa(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Stores a word in another CTA, and credits its bytes to a barrier there. Both come from mapa().
__device__ __forceinline__ void st_async(uint32_t mapped_address, uint32_t word,
                                         uint32_t mapped_barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   mapped_address),
               "r"(word), "r"(mapped_barrier)
               : "memory");
}

// Orders this thread's shared-memory accesses before later TMA and tensor-core accesses.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits until the stream's previous kernel is complete, then lets the next start its set-up. In the
// other order, that one could start beside both. No global memory may be touched before this.
__device__ __forceinline__ void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// The compiler must have this value ready here.
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }

// ptxas moves arithmetic across any instruction of a basic block, even a volatile one. This ends
// the block with a loop that is never entered, so nothing that uses `gate` can rise above it. The
// compiler must not know that `nonzero` is not 0. A trap in the loop's place makes ptxas spill.
__device__ __forceinline__ void hold_back(float& gate, int nonzero) {
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      ".reg .b32 now;\n"
      "setp.ne.s32 p, %1, 0;\n"
      "@p bra.uni DONE;\n"
      "NEVER:\n"
      "mov.u32 now, %%globaltimer_lo;\n"
      "mov.b32 %0, now;\n"
      "setp.eq.u32 p, now, 0;\n"
      "@p bra.uni NEVER;\n"
      "DONE:\n"
      "}"
      : "+f"(gate)
      : "r"(nonzero)
      : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  static_assert(kRegisters % 8 == 0 && kRegisters >= 24 && kRegisters <= 256);
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  static_assert(kRegisters % 8 == 0 && kRegisters >= 24 && kRegisters <= 256);
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace b200_attn::ptx
