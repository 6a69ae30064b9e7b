// The Blackwell kernel's tensor memory, shared memory and barriers.
#pragma once

#include "common/pipeline.cuh"
#include "common/tiles.cuh"
#include "common/work_queue.cuh"
#include "masks/buffered_entries.cuh"
#include "ptx/tcgen05.cuh"
#include "sm100/config.h"
#include "sm100/stage_walk.cuh"

namespace b200_attn::sm100 {

// Row r of a stage lies in lane r. P, two keys to a column, overwrites the first half of its S.
// In an 8-bit kernel it has four keys to a column, and takes a quarter.
//
//   column  0        64       128      192      256               384               512
//           | S0              | S1              | O0              | O1              |
//           | P0     |        | P1     |
class TensorMemory {
 public:
  static constexpr int kCols = 512;

  __device__ __forceinline__ explicit TensorMemory(uint32_t base) : base_(base) {}

  // A warp can load and store only its own quarter of the lanes.
  __device__ __forceinline__ TensorMemory lanes_of(int warp) const {
    return TensorMemory(base_ + (warp % Shape::kGroupWarps * kWarpSize << 16));
  }

  __device__ __forceinline__ uint32_t base() const { return base_; }
  __device__ __forceinline__ uint32_t s(int stage, int key) const {
    return base_ + stage * kKeyTile + key;
  }
  template <DataType kType>
  __device__ __forceinline__ uint32_t p(int stage, int key) const {
    return s(stage, key * Element<kType>::kBytes / 4);
  }
  __device__ __forceinline__ uint32_t o(int stage, int feature) const {
    return base_ + kCols / 2 + stage * (kCols / 4) + feature;
  }

 private:
  uint32_t base_;
};

// Waits for a barrier that guards tensor memory.
__device__ __forceinline__ void acquire_tmem(ptx::Mbarrier& barrier, uint32_t parity) {
  barrier.wait(parity);
  ptx::tcgen05_fence_after_thread_sync();
}

// A whole warp arrives, once it has waited for its loads or stores of tensor memory.
__device__ __forceinline__ void release_tmem(ptx::Mbarrier& barrier) {
  ptx::tcgen05_fence_before_thread_sync();
  barrier.arrive_for_warp();
}

// The same, for a barrier on which the MMA warp waits. In a pair that is the first CTA's.
template <class Config>
__device__ __forceinline__ void release_to_mma(ptx::Mbarrier& barrier) {
  if constexpr (Config::kPairsMmas) {
    ptx::tcgen05_fence_before_thread_sync();
    __syncwarp();
    if (ptx::elect_one()) ptx::Mbarrier::arrive_at(ptx::mapa(barrier.address(), 0));
  } else {
    release_tmem(barrier);
  }
}

// S needs no empty barrier: p_full shows that the softmax has left it, and the next QK overwrites P
// only after PV has read it, as MMAs run in the order of issue. Nor does `factors`: the next S
// cannot be full before p_early, on which the correction warps arrive after reading it.
//
// In a pair, the MMA warp's commits arrive in both CTAs, and the warps of both arrive on the first
// one's p_early and p_full.
struct StageBarriers {
  __device__ __forceinline__ void init(int ctas) {
    constexpr int kWarps = Shape::kGroupWarps;
    s_full.init(1);
    factors_full.init(kWarps);
    p_early.init(2 * kWarps * ctas);
    p_full.init(kWarps * ctas);
    o_full.init(1);
    totals_full.init(kWarps);
    totals_empty.init(kWarps);
  }

  // Once a tile.
  ptx::Mbarrier s_full;        // MMA -> softmax: QK is complete, and so is the PV before it
  ptx::Mbarrier factors_full;  // softmax -> correction; left out on an item's first tile
  ptx::Mbarrier p_early;       // softmax and correction -> MMA: P's early keys and O are ready
  ptx::Mbarrier p_full;        // softmax -> MMA: all of P is stored

  // Once an item.
  ptx::Mbarrier o_full;        // MMA -> correction: the last PV is complete
  ptx::Mbarrier totals_full;   // softmax -> correction
  ptx::Mbarrier totals_empty;  // correction -> softmax
};

template <class Config>
struct Storage : EntrySlots<Config> {
  using GroupWalk = StageWalk<Config>;
  using QueryTile = Tile<Config::kQueryType, kQueryTile, Config::kHeadDim>;
  using OutputTile = Tile<Config::kOutputType, kQueryTile, Config::kHeadDim>;
  using KeyTile = Tile<Config::kKeyType, kKeyTile / Config::kMaxCluster, Config::kHeadDim>;
  using ValueTile = Tile<Config::kValueType, kKeyTile, Config::kHeadDim / Config::kMaxCluster>;
  static_assert(sizeof(KeyTile) == sizeof(ValueTile));

  __device__ __forceinline__ void init(bool issues_mmas) {
    q_ring.init(1);
    kv_ring.init(1);
    for (StageBarriers& barriers : stages) barriers.init(Config::kMaxCluster);
    if constexpr (Config::kEntrySlots > 0) {
      for (auto& ring : entry_rings) ring.init(Config::kGroupWarps);
    }
    queue.init(issues_mmas ? Config::kReaderWarps : Config::kReaderWarps - 1);
  }

  // The ring's slots, when they hold V.
  __device__ __forceinline__ const ValueTile* values() const {
    return reinterpret_cast<const ValueTile*>(kv);
  }

  KeyTile kv[Config::kRingSlots];
  QueryTile q[Config::kQueryTiles];
  OutputTile out[Config::kQueryTiles];

  // From the softmax warps to the correction warps. Before a tile's PV: what to multiply each row
  // of O by. At the end of an item: 1 / RowTotal::divisor, or, where the stages' rows are still to
  // be joined, the divisor, the reference and log2 of the sum.
  float factors[Config::kStages][kQueryTile];
  float totals[Config::kStages][Config::kTotalFloats][kQueryTile];

  // The MMA warp frees a slot of either ring with a commit after the last MMA that reads it.
  RingBarriers<Config::kQuerySlots> q_ring;
  RingBarriers<Config::kRingSlots> kv_ring;
  StageBarriers stages[Config::kStages];
  EntryBarriers<Config> entry_rings[kEntryRings];
  WorkQueue queue;
  uint32_t tmem_base;
};

}  // namespace b200_attn::sm100
