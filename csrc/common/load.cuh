// The loader warps. Q has a warp of its own, so that waiting for Q's buffer never holds up K
// and V, and the ring stays full from one work item to the next. It buffers a mask's entries too.
//
// Storage has the tiles q[] and kv[], their RingBarriers q_ring and kv_ring, the WorkQueue and,
// with Config::kNotesTiles, notes[].
#pragma once

#include "common/cluster.cuh"
#include "common/pipeline.cuh"
#include "common/tile_walk.cuh"
#include "common/work_queue.cuh"
#include "masks/buffered_entries.cuh"
#include "masks/entries.cuh"
#include "ptx/tma.cuh"

namespace b200_attn {

// Loads a tile that only this CTA's shared memory gets. Where a pair shares each MMA, the first CTA
// issues them all, so its barrier counts the bytes of both. One lane calls it.
template <class Config, class TileType>
__device__ __forceinline__ void load_own_tile(const AttentionParams& params, const TileType& tile,
                                              const TensorMap& map, ptx::BoxOrigin origin,
                                              ptx::Mbarrier& full) {
  if constexpr (!Config::kPairsMmas) {
    full.arrive_expect_tx(TileType::kBytes);
  } else if (find_place<Config>(params).rank == 0) {
    full.arrive_expect_tx(2 * TileType::kBytes);
  }
#pragma unroll
  for (int panel = 0; panel < TileType::kPanels; ++panel) {
    if constexpr (Config::kPairsMmas) {
      ptx::tma_load_for_pair(tile.row_address(panel, 0), map, origin, full);
    } else {
      ptx::tma_load(tile.row_address(panel, 0), map, origin, full);
    }
    origin.feature += TileType::kPanelCols;
  }
}

template <class Config, class Storage>
class QueryLoader {
 public:
  __device__ __forceinline__ QueryLoader(const AttentionParams& params, Storage& storage)
      : params_(params), storage_(storage) {}

  __device__ __forceinline__ void run() {
    WorkReader works(storage_.queue);
    EntryLoader<Config, Storage> entries(params_, storage_);
    for (Work work; works.take(work);) {
#pragma unroll
      for (int q_tile = 0; q_tile < Config::kQueryTiles; ++q_tile) {
        const auto at = position_.take();
        storage_.q_ring.wait_empty(at);
        __syncwarp();
        if (ptx::elect_one()) {
          const int row = work.first_row + cta_row<Config>(params_) + q_tile * Config::kTileRows;
          load_own_tile<Config>(params_, storage_.q[at.slot()], params_.q_map,
                                {0, row, work.head, work.batch, params_.wrap},
                                storage_.q_ring.full[at.slot()]);
        }
        __syncwarp();
      }
      if constexpr (Config::kEntrySlots > 0) entries.load(work);
    }
  }

  __device__ __forceinline__ void await_readers() {
    storage_.q_ring.wait_until_all_empty(position_);
  }

 private:
  const AttentionParams& params_;
  Storage& storage_;
  RingPosition<Config::kQuerySlots> position_;
};

// Where K(j + 1) is needed before V(j), each has a warp of its own, so that neither waits for the
// other's slot.
enum class Loads { kKeys, kValues, kBoth };

// The time of this many tiles lets the scheduler draw a ticket, and the next Q and K arrive.
inline constexpr int kNoticeTiles = 4;

__device__ __forceinline__ void ask_for_work(WorkQueue& queue) {
  queue.wants_work.arrive_for_warp();
  __syncwarp();
}

// K and V tiles alternate in one ring. In a cluster each CTA fetches half of a tile's rows and
// multicasts them, so a slot is empty only once the readers of both CTAs have left it. Where the
// pair shares each MMA, a CTA needs only its own half: of K's keys, and of V's features.
template <class Config, class Storage, Loads kLoads>
class KeyValueLoader {
  static_assert(kLoads == Loads::kBoth || Config::kRingSlots % 2 == 0, "a slot has one loader");

 public:
  __device__ __forceinline__ KeyValueLoader(const AttentionParams& params, Storage& storage)
      : params_(params), storage_(storage) {}

  __device__ __forceinline__ void run() {
    WorkReader works(storage_.queue);
    for (Work work; works.take(work);) {
      TileWalk<Config> walk;
      walk.start(params_, work, 0);
      bool has_asked = kLoads == Loads::kValues;
      for (bool has_next = true; has_next;) {
        if (!has_asked && walk.tiles_left() <= kNoticeTiles) {
          ask_for_work(storage_.queue);
          has_asked = true;
        }
        if constexpr (Config::kNotesTiles && kLoads == Loads::kKeys) {
          const TileNote note = TileNote::take_from(walk);
          load_tile(work, note);
          has_next = note.has_next();
        } else {
          load_tile(work, walk);
          has_next = walk.next();
        }
      }
      if (!has_asked) ask_for_work(storage_.queue);
    }
  }

  __device__ __forceinline__ void await_readers() {
    storage_.kv_ring.wait_until_all_empty(position_);
  }

 private:
  using KeyTile = typename Storage::KeyTile;
  using Position = RingPosition<Config::kRingSlots>;

  // `tile` is a walk or a TileNote.
  template <class KeyTileAt>
  __device__ __forceinline__ void load_tile(const Work& work, const KeyTileAt& tile) {
    const Position k = position_.take();
    const Position v = position_.take();
    if constexpr (kLoads != Loads::kValues) {
      load<Loads::kKeys>(k, params_.k_map, tile, params_.k_group.divide(work.head), work.kv_batch);
      if (tile.kind() == TileKind::kMixed) prefetch_mask(work, tile.key());
    }
    if constexpr (kLoads != Loads::kKeys) {
      load<Loads::kValues>(v, params_.v_map, tile, params_.v_group.divide(work.head),
                           work.kv_batch);
    }
  }

  // Only masks that vary by row are fetched ahead, and with those a CTA has no partner.
  __device__ __forceinline__ void prefetch_mask(const Work& work, int key) const {
#pragma unroll 1
    for (int q_tile = 0; q_tile < Config::kQueryTiles; ++q_tile) {
      prefetch_mask_tile(params_, work, work.first_row + q_tile * kQueryTile, key);
    }
  }

  template <Loads kWhich, class KeyTileAt>
  __device__ __forceinline__ void load(Position at, const TensorMap& map, const KeyTileAt& tile,
                                       int head, int batch) {
    storage_.kv_ring.wait_empty(at);
    __syncwarp();
    if (ptx::elect_one()) {
      if constexpr (std::is_same_v<KeyTileAt, TileNote>) storage_.notes[at.slot()] = tile;
      const ptx::BoxOrigin origin{0, tile.key(), head, batch, params_.wrap};
      if constexpr (Config::kPairsMmas) {
        load_half<kWhich>(at, map, origin);
      } else if (find_place<Config>(params_).cluster_size == 2) {
        multicast_half(at, map, origin);
      } else {
        load_own_tile<Config>(params_, storage_.kv[at.slot()], map, origin,
                              storage_.kv_ring.full[at.slot()]);
      }
    }
    __syncwarp();
  }

  template <Loads kWhich>
  __device__ __forceinline__ void load_half(Position at, const TensorMap& map,
                                            ptx::BoxOrigin origin) const {
    const int rank = find_place<Config>(params_).rank;
    ptx::Mbarrier& full = storage_.kv_ring.full[at.slot()];
    if constexpr (kWhich == Loads::kKeys) {
      origin.row += rank * (kKeyTile / 2);
      load_own_tile<Config>(params_, storage_.kv[at.slot()], map, origin, full);
    } else {
      origin.feature += rank * (Config::kHeadDim / 2);
      load_own_tile<Config>(params_, storage_.values()[at.slot()], map, origin, full);
    }
  }

  __device__ __forceinline__ void multicast_half(Position at, const TensorMap& map,
                                                 ptx::BoxOrigin origin) const {
    constexpr uint16_t kBothRanks = 0b11;
    const int row = find_place<Config>(params_).rank * (kKeyTile / 2);
    origin.row += row;
    ptx::Mbarrier& full = storage_.kv_ring.full[at.slot()];
    full.arrive_expect_tx(KeyTile::kBytes);
#pragma unroll
    for (int panel = 0; panel < KeyTile::kPanels; ++panel) {
      const uint32_t target = storage_.kv[at.slot()].row_address(panel, row);
      ptx::tma_load_multicast(target, map, origin, full, kBothRanks);
      origin.feature += KeyTile::kPanelCols;
    }
  }

  const AttentionParams& params_;
  Storage& storage_;
  Position position_;
};

__device__ __forceinline__ void prefetch_tensor_maps(const AttentionParams& params) {
  ptx::prefetch_tensormap(params.q_map);
  ptx::prefetch_tensormap(params.k_map);
  ptx::prefetch_tensormap(params.v_map);
  ptx::prefetch_tensormap(params.out_map);
  if (params.entry_route == EntryRoute::kTiles) ptx::prefetch_tensormap(params.mask_map);
}

}  // namespace b200_attn
