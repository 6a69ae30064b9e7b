// How the warps of a sparse Blackwell kernel go through a list. Its tiles are all shared, since an
// MMA of 64 rows would take as long as one of 128, and the two stages take them alternately.
#pragma once

#include "common/tile_walk.cuh"
#include "sparse/gathered_tile.cuh"
#include "sparse/list.cuh"

namespace b200_attn::sm100 {

template <class Config, int kStride>
class ListWalk {
 public:
  __device__ __forceinline__ void start(const AttentionParams& params, const Piece& piece,
                                        int stage) {
    list_ = BlockList(params.gathering.lists, piece);
    count_ = list_.header(params.gathering.lists).shared_tiles;
    index_ = stage;
  }
  __device__ __forceinline__ bool next() { return (index_ += kStride) < count_; }
  __device__ __forceinline__ int tiles_left() const { return count_ - index_ - 1; }

  __device__ __forceinline__ ListedTile listed(const AttentionParams& params) const {
    return list_.tile(params.gathering.lists, index_);
  }

  // A softmax warp calls it at each tile, before it waits for the scores.
  __device__ __forceinline__ void look_up(const AttentionParams& params, const Item& item,
                                          int warp_row) {
    tile_ = {};
    tile_.look_up<Config>(params, item, warp_row / kBlockUnit % kHalves, listed(params));
    flags_ = __shfl_sync(ptx::kAllLanes, tile_.keys[0], 0);
  }
  __device__ __forceinline__ uint32_t flags() const { return flags_; }
  __device__ __forceinline__ const GatheredTile& tile() const { return tile_; }

 private:
  BlockList list_;
  int index_, count_;
  GatheredTile tile_;
  uint32_t flags_;
};

}  // namespace b200_attn::sm100
