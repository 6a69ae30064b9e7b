// The Hopper kernel's shared memory and barriers.
#pragma once

#include "common/pipeline.cuh"
#include "common/tile_walk.cuh"
#include "common/tiles.cuh"
#include "common/work_queue.cuh"
#include "masks/buffered_entries.cuh"
#include "sm90/config.h"
#include "sparse/sm90_ring.cuh"

namespace b200_attn::sm90 {

template <class Config, bool kHasConstants = (Config::kSlotRows > kKeyTile)>
struct KeySlot : Tile<Config::kKeyType, kKeyTile, Config::kHeadDim> {};

template <class Config>
struct KeySlot<Config, true> : Tile<Config::kKeyType, kKeyTile, Config::kHeadDim> {
  Tile<Config::kKeyType, Config::kSlotRows - kKeyTile, Config::kHeadDim> constants;
};

template <class Config, bool kHasOutput = (Config::kOutputRows > 0)>
struct Tiles {
  using QueryTile = Tile<Config::kQueryType, Config::kTileRows, Config::kHeadDim>;
  using KeyTile = KeySlot<Config>;  // also a tile of V

  KeyTile kv[Config::kRingSlots];
  QueryTile q[Config::kQuerySlots];
};

template <class Config>
struct Tiles<Config, true> : Tiles<Config, false> {
  Tile<Config::kOutputType, Config::kOutputRows, Config::kHeadDim> out;
};

template <class Config>
struct Storage : EntrySlots<Config>, Tiles<Config> {
  using GroupWalk = TileWalk<Config>;

  __device__ __forceinline__ void init(int cluster_size) {
    q_ring.init(Config::kConsumerWarps);
    kv_ring.init(Config::kConsumerWarps * cluster_size);
    if constexpr (Config::kEntrySlots > 0) {
      for (auto& ring : entry_rings) ring.init(kWarpgroupSize / kWarpSize);
    }
    queue.init(Config::kReaderWarps);
  }

  // Each consumer warp frees Q once it has its rows in registers, or else after its last QK.
  RingBarriers<Config::kQuerySlots> q_ring;
  // Each consumer warp frees a slot, in every CTA of the cluster, once its wgmmas have read it. For
  // the warps that skip a private tile, its loader does.
  RingBarriers<Config::kRingSlots, 2 * Config::kTilesInTurn> kv_ring;
  // Of the tiles of K, whose full barriers guard them.
  std::conditional_t<Config::kGathers, GatheredNote[Config::kTilesInTurn],
                     TileNote[Config::kRingSlots]>
      notes;
  EntryBarriers<Config> entry_rings[kEntryRings];
  WorkQueue queue;
};

}  // namespace b200_attn::sm90
