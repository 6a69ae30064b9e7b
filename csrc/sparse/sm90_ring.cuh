// How a consumer warpgroup of a sparse Hopper kernel goes through the ring. Each of the two has
// half of the query tile's rows, and steps over the other's private tiles.
#pragma once

#include "common/tile_walk.cuh"
#include "sm90/config.h"
#include "sparse/gathered_tile.cuh"

namespace b200_attn::sm90 {

// A warpgroup that skips a slot would miss a phase of its full barrier, and could take the one
// before for the one after. So the tiles take more full barriers in turn than there are slots. The
// tile that last had a barrier has then been freed before the warpgroup's previous one was loaded.
template <int kSlots, int kBarriers>
class SkippingPosition {
  static_assert(kBarriers >= 2 * kSlots && (kBarriers & (kBarriers - 1)) == 0);

 public:
  __device__ __forceinline__ uint32_t slot() const { return slot_; }
  __device__ __forceinline__ uint32_t barrier() const { return count_ % kBarriers; }
  __device__ __forceinline__ uint32_t parity() const { return count_ / kBarriers % 2; }

  __device__ __forceinline__ SkippingPosition take() {
    const SkippingPosition taken = *this;
    skip(1);
    return taken;
  }

  __device__ __forceinline__ void skip(uint32_t tiles) {
    count_ += tiles;
    slot_ = min(slot_ + tiles, slot_ + tiles - kSlots);  // the second wraps if it is negative
  }

 private:
  uint32_t count_ = 0;
  uint32_t slot_ = 0;
};

// K's loader leaves one for each tile. It is guarded by the tile's full barrier, and like that
// outlives the slot.
struct GatheredNote {
  static constexpr uint32_t kHasNext = GatheredTile::kFirstFreeFlag;
  static constexpr uint32_t kSkips = 2 * kHasNext;  // the next tile in the ring is the other half's

  GatheredTile of_rows[kHalves];
};

// A walk that learns of each tile from its note.
class NotedGathering {
 public:
  __device__ __forceinline__ void start(const AttentionParams&, const Piece&, int) {}

  // The shuffle tells ptxas that the lanes agree.
  __device__ __forceinline__ void arrive_at(const GatheredNote& note, int rows) {
    tile_ = &note.of_rows[rows];
    seen_ = tile_->seen;
    flags_ = __shfl_sync(ptx::kAllLanes, tile_->keys[0], 0);
    __syncwarp();
  }

  __device__ __forceinline__ bool next() const { return (flags_ & GatheredNote::kHasNext) != 0; }
  __device__ __forceinline__ uint32_t tiles_to_skip() const {
    return flags_ / GatheredNote::kSkips % 2;
  }
  __device__ __forceinline__ TileKind kind() const {
    return (flags_ & GatheredTile::kMixed) != 0 ? TileKind::kMixed : TileKind::kFull;
  }

  // Whether the tile is mixed, and drop_keys() is all the masking that it needs.
  __device__ __forceinline__ bool only_drops_keys() const {
    const uint32_t needs = flags_ % GatheredTile::kFirstFreeFlag;
    return needs != 0 && needs <= GatheredTile::kMixed;
  }
  // It has no branch and no load, so that ptxas can spread it between exponentials.
  __device__ __forceinline__ void drop_keys(float (&s)[ScoreLayout::kValues]) const {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) seen_.drop_others<ScoreLayout>(s, half, lane);
  }

  __device__ __forceinline__ uint32_t flags() const { return flags_; }
  __device__ __forceinline__ const GatheredTile& tile() const { return *tile_; }

 private:
  const GatheredTile* tile_;
  SeenKeys seen_;
  uint32_t flags_;
};

}  // namespace b200_attn::sm90
