// The Hopper kernel's shared memory and barriers.
#pragma once

#include "common/pipeline.cuh"
#include "common/tile_walk.cuh"
#include "common/tiles.cuh"
#include "common/work_queue.cuh"
#include "masks/staged_entries.cuh"
#include "sm90/config.h"

namespace b200_attn::sm90 {

template <class Config, bool kHasConstants = (Config::kSlotRows > kKeyTile)>
struct KeySlot : Tile<Config::kKeyType, kKeyTile, Config::kHeadDim> {};

template <class Config>
struct KeySlot<Config, true> : Tile<Config::kKeyType, kKeyTile, Config::kHeadDim> {
  Tile<Config::kKeyType, Config::kSlotRows - kKeyTile, Config::kHeadDim> constants;
};

template <class Config>
struct Storage : EntrySlots<Config> {
  using GroupWalk = TileWalk<Config>;
  using QueryTile = Tile<Config::kQueryType, Config::kTileRows, Config::kHeadDim>;
  using OutputTile = Tile<Config::kOutputType, Config::kTileRows, Config::kHeadDim>;
  using KeyTile = KeySlot<Config>;  // also a tile of V

  __device__ __forceinline__ void init(int cluster_size) {
    q_ring.init(Config::kConsumerWarps);
    kv_ring.init(Config::kConsumerWarps * cluster_size);
    if constexpr (Config::kEntrySlots > 0) {
      for (auto& ring : entry_rings) ring.init(kWarpgroupSize / kWarpSize);
    }
    queue.init(Config::kReaderWarps);
  }

  KeyTile kv[Config::kRingSlots];
  QueryTile q[Config::kQuerySlots];
  OutputTile out;

  // Each consumer warp frees Q once it has its rows in registers, or else after its last QK.
  RingBarriers<Config::kQuerySlots> q_ring;
  // Each consumer warp frees a slot, in every CTA of the cluster, once its wgmmas have read it.
  RingBarriers<Config::kRingSlots> kv_ring;
  // Of the slots that hold K. The same barriers guard them.
  TileNote notes[Config::kRingSlots];
  EntryBarriers<Config> entry_rings[kEntryRings];
  WorkQueue queue;
};

}  // namespace b200_attn::sm90
