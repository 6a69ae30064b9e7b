// The warps that load K and V in a sparse Hopper kernel.
#pragma once

#include "common/load.cuh"
#include "sm90/storage.cuh"
#include "sparse/list.cuh"

namespace b200_attn::sm90 {

// The tiles of a list, with the private steps spread evenly between the shared ones. A private step
// loads twice as much, which is about all that an SM can take from L2, so a run of them would
// stall.
class MixedWalk {
 public:
  __device__ __forceinline__ explicit MixedWalk(ListHeader header)
      : header_(header), credit_(header.private_steps) {}

  __device__ __forceinline__ bool is_private() const { return is_private_; }
  __device__ __forceinline__ int index() const {
    return is_private_ ? header_.shared_tiles + privates_done_ : shared_done_;
  }
  __device__ __forceinline__ int steps_left() const {
    return header_.shared_tiles - shared_done_ + header_.private_steps - privates_done_ / 2;
  }

  // These two speak of the step after this tile's.
  __device__ __forceinline__ bool has_next_step() const { return steps_left() > 1; }
  __device__ __forceinline__ bool next_step_is_private() const {
    return credit_ >= header_.shared_tiles;
  }

  __device__ __forceinline__ bool next() {
    ++(is_private_ ? privates_done_ : shared_done_);
    if (privates_done_ % 2 != 0) return true;
    is_private_ = next_step_is_private();
    credit_ += is_private_ ? -header_.shared_tiles : header_.private_steps;
    return steps_left() > 0;
  }

 private:
  ListHeader header_;
  int credit_;  // each shared tile earns its share of the private steps
  int shared_done_ = 0;
  int privates_done_ = 0;  // tiles
  bool is_private_ = false;
};

template <class Config, Loads kLoads>
class GatheringLoader {
  static constexpr int kOfValues = kLoads == Loads::kValues ? 1 : 0;
  static constexpr int kGroupWarps = kWarpgroupSize / kWarpSize;

 public:
  __device__ __forceinline__ GatheringLoader(const AttentionParams& params,
                                             Storage<Config>& storage)
      : params_(params), storage_(storage) {}

  __device__ __forceinline__ void run() {
    const BlockLists& lists = params_.gathering.lists;
    WorkReader works(storage_.queue);
    for (Work work; works.take(work);) {
      const BlockList list(lists, work);
      MixedWalk walk(list.header(lists));
      bool has_asked = kOfValues;
      int tiles = 0;
      do {
        if (!has_asked && walk.steps_left() <= kNoticeTiles) {
          ask_for_work(storage_.queue);
          has_asked = true;
        }
        if (!kOfValues && tiles++ % kNotesAtOnce == 0) leave_notes(work, list, walk);
        load(work, list.tile(lists, walk.index()), walk.is_private());
      } while (walk.next());
    }
  }

 private:
  // A note with scales or bits takes two trips to L2, which can be longer than a private tile
  // lasts. So the notes of several tiles are made together, by a lane for each half of the rows:
  // as many as the ring has tiles to cover that pause. A warpgroup is done with a note once it has
  // freed its next tile, which is at most two further on.
  static constexpr int kNotesAtOnce = Config::kIsEightBit ? 8 : 4;
  static_assert(kNotesAtOnce + Config::kRingSlots / 2 + 2 <= Config::kTilesInTurn);

  __device__ __forceinline__ void leave_notes(const Item& item, BlockList list,
                                              MixedWalk walk) const {
    const int own_tile = ptx::fresh_lane_index() / kHalves;
    const int rows = ptx::fresh_lane_index() % kHalves;
    int index = -1;
    uint32_t flags = 0;
    int tile = 0;
#pragma unroll 1
    do {
      // In a private step the first half's tile comes first.
      const bool skips = rows == 0 ? walk.is_private() : walk.next_step_is_private();
      if (tile == own_tile) {
        index = walk.index();
        flags = (walk.has_next_step() ? GatheredNote::kHasNext : 0) |
                (skips ? GatheredNote::kSkips : 0);
      }
    } while (++tile < kNotesAtOnce && walk.next());
    if (index >= 0) {
      GatheredTile& note = storage_.notes[(count_ + own_tile) % Config::kTilesInTurn].of_rows[rows];
      note.look_up<Config>(params_, item, rows, list.tile(params_.gathering.lists, index), flags);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load(const Item& item, ListedTile tile, bool is_private) {
    const auto at = position_.take();
    const uint32_t slot = 2 * at.slot() + kOfValues;
    ptx::Mbarrier& empty = storage_.kv_ring.empty[slot];
    empty.wait(at.parity() ^ 1);
    __syncwarp();
    if (ptx::elect_one()) {
      gather<Config, kOfValues>(
          params_, item, tile, storage_.kv[slot],
          storage_.kv_ring.full[2 * (count_ % Config::kTilesInTurn) + kOfValues]);
    }
    // For the warps that skip the tile.
    if (is_private && ptx::fresh_lane_index() < kGroupWarps) empty.arrive();
    __syncwarp();
    ++count_;
  }

  const AttentionParams& params_;
  Storage<Config>& storage_;
  RingPosition<Config::kRingSlots / 2> position_;
  uint32_t count_ = 0;  // of tiles
};

}  // namespace b200_attn::sm90
