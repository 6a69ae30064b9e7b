// Writes the BlockLists from a call's masks, with a warp for each list and a lane for each block.
#include "helpers/tickets.cuh"
#include "masks/block_mask.cuh"
#include "sparse/params.h"

namespace b200_attn {
namespace {

constexpr int kLoadsInFlight = 4;

// Which halves of the rows keep a block, a bit for each.
enum Keepers : uint32_t { kNeither, kFirst, kSecond, kBoth };

struct Block {
  uint32_t keepers;
  bool is_altered;
  bool has_keys;

  __device__ __forceinline__ uint32_t word(int index) const {
    return index * kBlockUnit | (kBoth ^ keepers) * ListedTile::kDropped |
           (is_altered ? ListedTile::kAltered : 0);
  }
};

// The masks of one query tile.
class TileRows {
 public:
  __device__ __forceinline__ TileRows(const BlockListParams& params, int flat_row)
      : params_(params) {
    const int flat_head = params.query_tiles.divide(flat_row);
    batch_ = params.heads.divide(flat_head);
    head_ = flat_head - batch_ * params.heads.value;
    q_tile_ = flat_row - flat_head * params.query_tiles.value;
  }

  template <class Element>
  __device__ __forceinline__ Element* row_of(const TileTable& table) const {
    return ptx::global_pointer<Element>(table.address) + table.row_offset(batch_, head_, q_tile_);
  }

  // Calls `see(index, block)` in each lane, for 32 blocks at a time. Those past the end have no
  // key.
  template <class See>
  __device__ __forceinline__ void for_each_block(See see) const {
#pragma unroll 1
    for (int first = ptx::lane_index(); first - ptx::lane_index() < params_.blocks;
         first += kLoadsInFlight * kWarpSize) {
      Block blocks[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int index = first + i * kWarpSize;
        blocks[i] = look_at(min(index, params_.blocks - 1));
        if (index >= params_.blocks) blocks[i] = {kNeither, false, false};
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) see(first + i * kWarpSize, blocks[i]);
    }
  }

 private:
  __device__ __forceinline__ Block look_at(int index) const {
    const int key = index * kBlockUnit;
    const int first_row = q_tile_ * kQueryTile;
    Block block{kNeither, key + kBlockUnit > params_.edge.visible_keys(first_row), true};
    if (params_.key_bits.address != 0) {
      const uint2 bits = row_of<const uint2>(params_.key_bits)[index];
      block.has_keys = (bits.x | bits.y) != 0;
      block.is_altered |= (bits.x & bits.y) != ~0U;
    } else if (params_.states.address != 0) {
      const int state = row_of<const uint8_t>(params_.states)[index / kHalves];
      block.has_keys = (state & TileStates::kKeeps) != 0;
      block.is_altered |= (state & TileStates::kAlters) != 0;
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = first_row + half * kBlockUnit;
      const bool keeps = block_is_kept(params_.block_mask, batch_, head_, row, key) &
                         block.has_keys & (key < params_.edge.visible_keys(row + kBlockUnit - 1));
      block.keepers |= uint32_t{keeps} << half;
    }
    return block;
  }

  const BlockListParams& params_;
  int batch_, head_, q_tile_;
};

// Of the blocks that only one half keeps, and of those that are shared.
struct Counts {
  int own[kHalves] = {};
  int common = 0;

  __device__ __forceinline__ int of(uint32_t kind) const {
    return kind == kBoth ? common : (kind == kFirst ? own[0] : own[1]);
  }

  // Counts the blocks of the whole warp. Returns how many of this lane's kind came before its own.
  __device__ __forceinline__ int add(uint32_t keepers) {
    int rank = 0;
    const auto count = [&](int& total, Keepers kind) {
      const uint32_t lanes = __ballot_sync(ptx::kAllLanes, keepers == kind);
      if (keepers == kind) rank = total + __popc(lanes & ((1U << ptx::lane_index()) - 1));
      total += __popc(lanes);
    };
    count(own[0], kFirst);
    count(own[1], kSecond);
    count(common, kBoth);
    return rank;
  }
};

// Where each block goes in a list, as an index of its words.
//
// The halves take their own blocks in private steps for as long as both have two. The rest are
// shared. Where that would leave each half one over, both also take a common block as their own.
class Places {
 public:
  __device__ __forceinline__ Places(const BlockListParams& params, const Counts& counts) {
    const int fewer = min(counts.own[0], counts.own[1]);
    lent_ = fewer % 2 != 0 && counts.common > 0 ? 1 : 0;
    private_steps_ = (fewer + lent_) / 2;
    surplus_[0] = counts.common - lent_;
    surplus_[1] = surplus_[0] + counts.own[0] + lent_ - 2 * private_steps_;
    shared_blocks_ = surplus_[1] + counts.own[1] + lent_ - 2 * private_steps_;
    shared_tiles_ = max((shared_blocks_ + 1) / 2 + params.tail_tiles, 1);
    if (params.shares_all != 0) shared_tiles_ += shared_tiles_ % 2;
  }

  __device__ __forceinline__ ListHeader header() const { return {shared_tiles_, private_steps_}; }
  __device__ __forceinline__ int shared_blocks() const { return shared_blocks_; }

  // `rank` is among the blocks of its kind, from the last, as in every other walk.
  __device__ __forceinline__ void put(uint32_t* words, uint32_t word, uint32_t kind,
                                      int rank) const {
    if (kind == kFirst) words[own(0, rank + lent_)] = word;
    if (kind == kSecond) words[own(1, rank + lent_)] = word;
    if (kind == kBoth && rank >= lent_) words[rank - lent_] = word;
    if (kind == kBoth && rank < lent_) words[own(0, 0)] = words[own(1, 0)] = word;
  }

 private:
  __device__ __forceinline__ int own(int half, int rank) const {
    const int over = rank - 2 * private_steps_;
    return over >= 0 ? surplus_[half] + over : 2 * (shared_tiles_ + rank / 2 * 2 + half) + rank % 2;
  }

  int lent_;
  int private_steps_, shared_tiles_, shared_blocks_;
  int surplus_[kHalves];  // where the shared blocks begin that only this half keeps
};

// The pooled keys stand in for the blocks that a half drops.
__device__ __forceinline__ void write_tail_bits(const BlockListParams& params, const TileRows& rows,
                                                int index, const Block& block) {
  auto* words = reinterpret_cast<uint32_t*>(rows.row_of<uint2>(params.tail_bits));
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const uint32_t bits =
        __ballot_sync(ptx::kAllLanes, block.has_keys && (block.keepers >> half & 1) == 0);
    if (ptx::lane_index() == 0) {
      words[(half * params.tail_tiles * kKeyTile + index) / kWarpSize] = bits;
    }
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads)
    list_blocks(const __grid_constant__ BlockListParams params) {
  static_assert(kLoadsInFlight * kWarpSize == kKeyTile, "the tail's bits fill whole tiles");
  const int flat_row =
      static_cast<int>(blockIdx.x) * (kHelperThreads / kWarpSize) + ptx::warp_index();
  const TileRows rows(params, flat_row);
  const auto kind_of = [&](const Block& block) {
    return params.shares_all != 0 && block.keepers != kNeither ? kBoth : block.keepers;
  };

  ptx::follow_previous_kernel();
  zero_tickets(params.tickets_address);
  if (flat_row >= params.rows) return;

  Counts all;
  rows.for_each_block([&](int /*index*/, const Block& block) { all.add(kind_of(block)); });
  const Places places(params, all);
  const ListHeader header = places.header();
  auto* words = reinterpret_cast<uint32_t*>(rows.row_of<ListedTile>(params.lists) + 1);

  Counts before;
  rows.for_each_block([&](int index, const Block& block) {
    const uint32_t kind = kind_of(block);
    places.put(words, block.word(index), kind, all.of(kind) - 1 - before.add(kind));
    if (params.tail_tiles != 0) write_tail_bits(params, rows, index, block);
  });
  const int tail = 2 * (header.shared_tiles - params.tail_tiles);
#pragma unroll 1
  for (int i = places.shared_blocks() + ptx::lane_index(); i < 2 * header.shared_tiles;
       i += kWarpSize) {
    words[i] = i < tail ? ListedTile::kPadding : (i - tail) * kBlockUnit | ListedTile::kPooled;
  }
  if (ptx::lane_index() != 0) return;
  *rows.row_of<ListHeader>(params.lists) = header;
  if (params.kept_address != 0) {
    ptx::global_pointer<int>(params.kept_address)[flat_row] =
        (all.common + max(all.own[0], all.own[1]) + 1) / 2 + params.tail_tiles;
  }
}

}  // namespace b200_attn
