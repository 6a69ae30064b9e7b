// How a consumer warpgroup finds its tiles in the ring, and hands back their slots.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/sync.cuh"
#include "sm90/storage.cuh"

namespace b200_attn::sm90 {

template <class Config, int kSlotsAtOnce = 1>
using ReaderPosition = std::conditional_t<
    Config::kGathers,
    SkippingPosition<Config::kRingSlots / kSlotsAtOnce, 2 * Config::kTilesInTurn / kSlotsAtOnce>,
    RingPosition<Config::kRingSlots / kSlotsAtOnce>>;

template <class Config>
using ReaderWalk =
    std::conditional_t<Config::kGathers, NotedGathering,
                       std::conditional_t<Config::kNotesTiles, NotedWalk, DenseWalk>>;

// Once a tile of K is full. `barrier` is the one that said so.
template <class Config>
__device__ __forceinline__ void read_note(const Storage<Config>& storage, uint32_t barrier,
                                          int warp, ReaderWalk<Config>& walk) {
  if constexpr (Config::kGathers) {
    walk.arrive_at(storage.notes[barrier / 2], warp / 4);
  } else if constexpr (Config::kNotesTiles) {
    walk.arrive_at(storage.notes[barrier]);
  }
}

// Frees a slot of K or V in every CTA of the cluster, with a lane for each.
template <class Config>
class SlotReleaser {
 public:
  __device__ __forceinline__ SlotReleaser(const AttentionParams& params, Storage<Config>& storage)
      : params_(params),
        barriers_(ptx::mapa(storage.kv_ring.empty[0].address(),
                            ptx::lane_index() & (params.cluster_size - 1))) {}

  __device__ __forceinline__ void release(uint32_t slot) const {
    if (ptx::lane_index() < params_.cluster_size) {
      ptx::Mbarrier::arrive_at(barriers_ + slot * sizeof(ptx::Mbarrier));
    }
  }

 private:
  const AttentionParams& params_;
  uint32_t barriers_;
};

}  // namespace b200_attn::sm90
