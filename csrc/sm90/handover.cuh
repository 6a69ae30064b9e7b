// How a consumer warpgroup hands back the slots of the ring.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/sync.cuh"
#include "sm90/storage.cuh"

namespace b200_attn::sm90 {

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
