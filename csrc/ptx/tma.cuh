// Bulk tensor copies between global and shared memory, and prefetches.
#pragma once

#include <cstdint>

#include "base.h"
#include "ptx/mbarrier.cuh"

namespace b200_attn::ptx {

// The first element of a box, innermost dimension first.
struct BoxOrigin {
  int feature, row, head, batch;
  int wrap;  // 0 but for packed sequences: see Sequence
};

__device__ __forceinline__ void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void prefetch_l2(uint64_t global_address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global_address) : "memory");
}

__device__ __forceinline__ void tma_load(uint32_t target, const TensorMap& map, BoxOrigin at,
                                         Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(target),
      "l"(&map), "r"(at.feature), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(at.wrap),
      "r"(full.address())
      : "memory");
}

// Writes the box to the same place, and credits the same barrier, in each CTA named in `ranks`.
__device__ __forceinline__ void tma_load_multicast(uint32_t target, const TensorMap& map,
                                                   BoxOrigin at, Mbarrier& full, uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(target),
      "l"(&map), "r"(at.feature), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(at.wrap),
      "r"(full.address()), "h"(ranks)
      : "memory");
}

// Writes the box in this CTA, and credits the barrier in the first CTA of its pair. Only Blackwell
// has it.
__device__ __forceinline__ void tma_load_for_pair(uint32_t target, const TensorMap& map,
                                                  BoxOrigin at, Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".cta_group::2 [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(target),
      "l"(&map), "r"(at.feature), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(at.wrap),
      "r"(mapa(full.address(), 0))
      : "memory");
}

__device__ __forceinline__ void tma_store(const TensorMap& map, BoxOrigin at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::
          "l"(&map),
      "r"(at.feature), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(at.wrap), "r"(source)
      : "memory");
}

__device__ __forceinline__ void bulk_commit_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's stores have read their sources.
__device__ __forceinline__ void bulk_wait_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Waits until this thread's stores are complete.
__device__ __forceinline__ void bulk_wait_all() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace b200_attn::ptx
