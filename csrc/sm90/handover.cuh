// How a consumer warpgroup hands on the tensor cores, and hands back the slots of the ring.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/sync.cuh"
#include "sm90/storage.cuh"

namespace b200_attn::sm90 {

// The warpgroups alternate in issuing wgmmas, so that one's softmax runs under the other's
// products (FlashAttention-3's ping-pong). Named barrier 1 + w admits warpgroup w.
template <int kGroups>
class Baton {
 public:
  __device__ __forceinline__ explicit Baton(int warpgroup) : warpgroup_(warpgroup) {}

  __device__ __forceinline__ void open() const {
    if (warpgroup_ == kGroups - 1) pass();
  }
  __device__ __forceinline__ void take() const { ptx::bar_sync(1 + warpgroup_, kThreads); }
  __device__ __forceinline__ void pass() const {
    ptx::bar_arrive(warpgroup_ == kGroups - 1 ? 1 : 2 + warpgroup_, kThreads);
  }
  __device__ __forceinline__ void close() const {
    if (warpgroup_ == 0) take();
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupSize;
  int warpgroup_;
};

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
