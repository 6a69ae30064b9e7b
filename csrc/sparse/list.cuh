// Reads one list of BlockLists, and loads its tiles.
#pragma once

#include "common/jobs.cuh"
#include "params.h"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

namespace b200_attn {

// The list of an item, which is one query tile and is never split.
class BlockList {
 public:
  BlockList() = default;
  __device__ __forceinline__ BlockList(const BlockLists& lists, const Item& item)
      : row_(lists.row_offset(item.batch, item.head, item.first_row / kQueryTile)) {}

  __device__ __forceinline__ ListHeader header(const BlockLists& lists) const {
    return ptx::global_pointer<const ListHeader>(lists.address)[row_];
  }
  __device__ __forceinline__ ListedTile tile(const BlockLists& lists, int index) const {
    return ptx::global_pointer<const ListedTile>(lists.address)[row_ + 1 + index];
  }

 private:
  uint32_t row_;
};

// Gathers a tile of K, or with kOfValues one of V, into a slot. One lane calls it.
template <class Config, bool kOfValues, class Slot>
__device__ __forceinline__ void gather(const AttentionParams& params, const Item& item,
                                       ListedTile tile, const Slot& slot, ptx::Mbarrier& full) {
  constexpr int kHalfBytes = kOfValues ? Config::kValueHalfBytes : kBlockUnit * kPanelRowBytes;
  const Tail& tail = params.gathering.tail;
  const bool is_pooled = (tile.blocks[0] & ListedTile::kPooled) != 0;
  const TensorMap& map =
      kOfValues ? (is_pooled ? tail.v_map : params.v_map) : (is_pooled ? tail.k_map : params.k_map);
  const int head = (kOfValues ? params.v_group : params.k_group).divide(item.head);
  full.arrive_expect_tx(Slot::kBytes);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const int key = ListedTile::key_of(tile.blocks[half]);
#pragma unroll
    for (int panel = 0; panel < Slot::kPanels; ++panel) {
      ptx::tma_load(slot.row_address(panel, 0) + half * kHalfBytes, map,
                    {panel * Slot::kPanelCols, key, head, item.batch, 0}, full);
    }
  }
}

}  // namespace b200_attn
