// The warp that loads K and V in a sparse Blackwell kernel.
#pragma once

#include "common/load.cuh"
#include "sm100/storage.cuh"
#include "sparse/sm100_walk.cuh"

namespace b200_attn::sm100 {

template <class Config>
class GatheringLoader {
 public:
  __device__ __forceinline__ GatheringLoader(const AttentionParams& params,
                                             Storage<Config>& storage)
      : params_(params), storage_(storage) {}

  __device__ __forceinline__ void run() {
    WorkReader works(storage_.queue);
    for (Work work; works.take(work);) {
      ListWalk<Config, 1> walk;
      walk.start(params_, work, 0);
      bool has_asked = false;
#pragma unroll 1
      do {
        if (!has_asked && walk.tiles_left() <= kNoticeTiles) {
          ask_for_work(storage_.queue);
          has_asked = true;
        }
        const ListedTile tile = walk.listed(params_);
        load</*kOfValues=*/false>(work, tile);
        load</*kOfValues=*/true>(work, tile);
      } while (walk.next());
    }
  }

  __device__ __forceinline__ void await_readers() {
    storage_.kv_ring.wait_until_all_empty(position_);
  }

 private:
  template <bool kOfValues>
  __device__ __forceinline__ void load(const Item& item, ListedTile tile) {
    const auto at = position_.take();
    storage_.kv_ring.wait_empty(at);
    __syncwarp();
    if (ptx::elect_one()) {
      gather<Config, kOfValues>(params_, item, tile, storage_.kv[at.slot()],
                                storage_.kv_ring.full[at.slot()]);
    }
    __syncwarp();
  }

  const AttentionParams& params_;
  Storage<Config>& storage_;
  RingPosition<Config::kRingSlots> position_;
};

}  // namespace b200_attn::sm100
