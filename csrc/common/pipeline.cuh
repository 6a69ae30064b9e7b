// Buffers that a loader fills and others drain, each with a full and an empty barrier of its own.
#pragma once

#include <cstdint>

#include "ptx/mbarrier.cuh"

namespace b200_attn {

// Counts the tiles that have gone through a ring. It runs on across work items.
template <int kSlots>
class RingPosition {
 public:
  __device__ __forceinline__ uint32_t slot() const { return count_ % kSlots; }
  __device__ __forceinline__ uint32_t barrier() const { return slot(); }  // the full one
  __device__ __forceinline__ uint32_t parity() const { return count_ / kSlots; }
  __device__ __forceinline__ uint32_t previous_slot() const {
    return (count_ + kSlots - 1) % kSlots;
  }

  // Returns this tile and moves on to the next.
  __device__ __forceinline__ RingPosition take() {
    const RingPosition taken = *this;
    count_ = (count_ + 1) % (2 * kSlots);
    return taken;
  }

 private:
  uint32_t count_ = 0;
};

template <int kSlots, int kFullBarriers = kSlots>
struct RingBarriers {
  using Position = RingPosition<kSlots>;

  __device__ __forceinline__ void init(int readers) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(1);
      empty[slot].init(readers);
    }
#pragma unroll
    for (int spare = kSlots; spare < kFullBarriers; ++spare) full[spare].init(1);
  }

  // A fresh barrier passes a wait for parity 1, so the first lap does not block.
  __device__ __forceinline__ void wait_empty(Position at) {
    empty[at.slot()].wait(at.parity() ^ 1);
  }
  // `next` is the first tile that has not been filled.
  __device__ __forceinline__ void wait_until_all_empty(Position next) {
#pragma unroll 1
    for (int slot = 0; slot < kSlots; ++slot) wait_empty(next.take());
  }
  template <class At>
  __device__ __forceinline__ void wait_full(At at) {
    full[at.barrier()].wait(at.parity());
  }
  // The vote tells ptxas that the whole warp agrees.
  template <class At>
  __device__ __forceinline__ bool is_full(At at) {
    return !ptx::any_lane(!full[at.barrier()].test(at.parity()));
  }

  ptx::Mbarrier full[kFullBarriers];  // the loader arrives, and TMA credits the tile's bytes
  ptx::Mbarrier empty[kSlots];        // each reader arrives once it has finished with the tile
};

}  // namespace b200_attn
