#include "host/sparse.h"

#include <stdexcept>

namespace b200_attn::host {
namespace {

// The lists leave out the blocks beyond a diagonal, and so differ from row to row.
MaskTiles listed_tiles(const Problem& problem) {
  MaskTiles tiles = indexed_tiles(problem);
  if (problem.diagonal) {
    tiles.rows = ceil_div(problem.q_len, kQueryTile);
  }
  return tiles;
}

// Beside the tiles of the keys and the tail: the header, and one for a lent block or for padding.
constexpr int64_t kSpareTiles = 2;
constexpr int64_t kTailWordsPerTile = int64_t{kHalves} * kHalves;

}  // namespace

Sparse::Sparse(const Setting& setting, Workspace& workspace)
    : tiles_(listed_tiles(setting.problem)),
      tail_tiles_(setting.problem.sol ? pooled_tiles(setting.problem) : 0),
      list_length_(tiles_.keys + tail_tiles_ + kSpareTiles) {
  const Problem& p = setting.problem;
  if (tiles_.all_rows() * list_length_ > kMaxMaskTiles) {
    throw std::overflow_error("the masks cover 2^31 or more distinct tiles of 128 x 128");
  }
  lists_ = workspace.add(tiles_.all_rows() * list_length_, sizeof(ListedTile));
  if (p.has_mask_of_keys() || p.sol) {
    keys_.emplace(p, p.q_heads, BlockMaskView{}, workspace);
  }
  if (keys_ && p.sol) {
    keys_->add_counts(workspace);
    tail_bits_ =
        workspace.add(tiles_.all_rows() * tail_tiles_ * kTailWordsPerTile, sizeof(uint64_t));
    router_.emplace(p, workspace);
  }
}

BlockLists Sparse::lists(const Setting& setting) const {
  return {tiles_.table(setting.address_of(lists_), list_length_)};
}

KeyBits Sparse::key_bits(const Setting& setting) const {
  return keys_ ? keys_->bits(setting) : KeyBits{};
}

TileTable Sparse::tail_bits(const Setting& setting) const {
  return tiles_.table(setting.address_of(tail_bits_), tail_tiles_ * kTailWordsPerTile);
}

std::optional<Pooled> Sparse::pooled(const Setting& setting) const {
  if (!router_ || !keys_) {
    return std::nullopt;
  }
  return Pooled{router_->keys(setting), router_->values(setting), keys_->live_blocks(setting)};
}

void Sparse::describe(const Setting& setting, Gathering& gathering) const {
  gathering.lists = lists(setting);
  gathering.key_bits = key_bits(setting);
  gathering.out = setting.problem.out;
  gathering.tail.bits = tail_bits(setting);
  gathering.tail.log_counts_address = keys_ ? setting.address_of(keys_->log_counts()) : 0;
  gathering.tail.tiles = to_int32(tail_tiles_);
}

void Sparse::add_launches(const Setting& setting, const TileStates& states,
                          const Buffer& kept_tiles, Launches& launches) const {
  if (keys_) {
    launches.push_back(keys_->mark_keys(setting));
  }
  if (router_) {
    router_->add_launches(setting, key_bits(setting), launches);
  }
  BlockListParams params;
  params.block_mask = setting.problem.block_mask;
  params.key_bits = key_bits(setting);
  params.states = states;
  params.edge = setting.schedule.edge;
  params.lists = lists(setting);
  params.tail_bits = tail_bits(setting);
  params.tail_tiles = to_int32(tail_tiles_);
  params.tickets_address = setting.address_of(setting.tickets);
  params.kept_address = setting.address_of(kept_tiles);
  params.rows = to_int32(tiles_.all_rows());
  params.blocks = to_int32(ceil_div(setting.problem.kv_len, kBlockUnit));
  params.shares_all = setting.attention->geometry.group_rows == kQueryTile ? 1 : 0;
  params.query_tiles = Divisor(to_int32(tiles_.rows));
  params.heads = Divisor(to_int32(tiles_.heads));
  const int64_t ctas = ceil_div(tiles_.all_rows(), kHelperThreads / kWarpSize);
  launches.push_back(make_launch(setting.helper("list_blocks"), ctas, kHelperThreads, params));
}

}  // namespace b200_attn::host
