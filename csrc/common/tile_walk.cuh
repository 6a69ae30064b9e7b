// The key tiles of one piece of work, from last to first, so that the ragged or diagonal tile comes
// first and shares its slower path with finding the rows' references.
//
// Every walk has at least one tile, so that the pipelines need no special case. start() moves to
// it, and its `q_tile` says which of the CTA's query tiles kind() is to speak of.
#pragma once

#include <type_traits>

#include "common/jobs.cuh"
#include "params.h"
#include "ptx/sync.cuh"

namespace b200_attn {

enum class TileKind { kFull, kEmpty, kMixed };

class DenseWalk {
 public:
  __device__ __forceinline__ void start(const AttentionParams&, const Piece& piece, int) {
    key_ = piece.last_key;
    first_key_ = piece.first_key;
  }
  __device__ __forceinline__ bool next() { return (key_ -= kKeyTile) >= first_key_; }
  __device__ __forceinline__ int key() const { return key_; }
  __device__ __forceinline__ TileKind kind() const { return TileKind::kFull; }
  __device__ __forceinline__ int tiles_left() const { return (key_ - first_key_) / kKeyTile; }

 private:
  int key_, first_key_;
};

// Follows the TileIndex. With kForTwo it visits the tiles that either of the item's two query tiles
// keeps, and otherwise the index must be the same for all the item's rows.
template <bool kForTwo>
class MaskedWalk {
  static constexpr int kGroupTiles = TileGroup::kTiles;

 public:
  __device__ __forceinline__ void start(const AttentionParams& params, const Piece& piece,
                                        int q_tile) {
    const TileIndex& index = params.tile_index;
    const int first = piece.first_row / kQueryTile;
    const int second = kForTwo && piece.first_row + kQueryTile < params.q_len ? first + 1 : first;
    groups_ = ptx::global_pointer<const TileGroup>(index.address);
    own_row_ = index.row_offset(piece.batch, piece.head, q_tile == 0 ? first : second);
    other_row_ = index.row_offset(piece.batch, piece.head, q_tile == 0 ? second : first);
    first_tile_ = static_cast<uint32_t>(piece.first_key) / kKeyTile;

    const uint32_t last_tile = static_cast<uint32_t>(piece.last_key) / kKeyTile;
    read_group(last_tile / kGroupTiles);
    unvisited_ &= TileGroup::bits_up_to(last_tile);
    if (!next()) {
      tile_ = first_tile_;
      keeps_ = 0;
    }
  }

  __device__ __forceinline__ bool next() {
    while (unvisited_ == 0) {
      if (previous_ < first_tile_ / kGroupTiles) return false;
      read_group(previous_);
    }
    const int bit = 31 - __clz(static_cast<int>(unvisited_));
    if (group_ * kGroupTiles + bit < first_tile_) return false;
    tile_ = group_ * kGroupTiles + bit;
    unvisited_ ^= 1U << bit;
    return true;
  }

  __device__ __forceinline__ int key() const { return tile_ * kKeyTile; }

  __device__ __forceinline__ TileKind kind() const {
    const uint32_t bit = 1U << (tile_ & (kGroupTiles - 1));
    if ((keeps_ & bit) == 0) return TileKind::kEmpty;
    return (alters_ & bit) != 0 ? TileKind::kMixed : TileKind::kFull;
  }

  // An estimate: it also counts tiles before the piece's first, and not all of a second row's.
  __device__ __forceinline__ int tiles_left() const { return kept_before_ + __popc(unvisited_); }

 private:
  __device__ __forceinline__ void read_group(int group) {
    const TileGroup own = groups_[own_row_ + group];
    const TileGroup other = kForTwo ? groups_[other_row_ + group] : own;
    group_ = group;
    keeps_ = own.keeps;
    alters_ = own.alters;
    unvisited_ = own.keeps | other.keeps;
    previous_ = max(own.previous, other.previous);
    kept_before_ = max(own.kept_before, other.kept_before);
  }

  const TileGroup* groups_;
  int own_row_, other_row_;
  int first_tile_, tile_;
  int group_, previous_, kept_before_;
  uint32_t unvisited_, keeps_, alters_;
};

// An even number of tiles, for two stages that take them alternately. Where the count is odd, an
// empty tile follows. It lies beyond every length, so TMA fills it with zeros.
template <class Walk>
class EvenWalk {
 public:
  __device__ __forceinline__ void start(const AttentionParams& params, const Piece& piece, int) {
    walk_.start(params, piece, 0);
    count_is_odd_ = true;
    is_padding_ = false;
  }

  __device__ __forceinline__ bool next() {
    is_padding_ = !walk_.next();
    if (is_padding_ && !count_is_odd_) return false;
    count_is_odd_ = !count_is_odd_;
    return true;
  }

  __device__ __forceinline__ int key() const {
    return is_padding_ ? static_cast<int>(kMaxLength) : walk_.key();
  }
  __device__ __forceinline__ TileKind kind() const {
    return is_padding_ ? TileKind::kEmpty : walk_.kind();
  }
  __device__ __forceinline__ int tiles_left() const { return walk_.tiles_left(); }

 private:
  Walk walk_;
  bool count_is_odd_, is_padding_;
};

// One step of a walk, in a word. K's loader can leave it beside the tile for the warps that
// compute, which then need not follow the index themselves.
class TileNote {
 public:
  TileNote() = default;

  // Notes the walk's tile, and moves the walk on. The tile must begin at a multiple of kKeyTile.
  template <class Walk>
  static __device__ __forceinline__ TileNote take_from(Walk& walk) {
    const uint32_t tile = static_cast<uint32_t>(walk.key()) | static_cast<uint32_t>(walk.kind());
    return TileNote(walk.next() ? tile | kHasNextBit : tile);
  }

  // The whole warp reads a note in shared memory. The shuffle tells ptxas that the lanes agree.
  __device__ __forceinline__ TileNote read_by_warp() const {
    const TileNote copy(__shfl_sync(ptx::kAllLanes, word_, 0));
    __syncwarp();
    return copy;
  }

  __device__ __forceinline__ int key() const { return static_cast<int>(word_) & -kKeyTile; }
  __device__ __forceinline__ TileKind kind() const { return static_cast<TileKind>(word_ & 3); }
  __device__ __forceinline__ bool has_next() const { return (word_ & kHasNextBit) != 0; }

 private:
  static constexpr uint32_t kHasNextBit = 4;  // the two below it hold the kind

  __device__ __forceinline__ explicit TileNote(uint32_t word) : word_(word) {}

  uint32_t word_;
};

// A walk that learns of each tile from its note.
class NotedWalk {
 public:
  __device__ __forceinline__ void start(const AttentionParams&, const Piece&, int) {}
  __device__ __forceinline__ void arrive_at(const TileNote& note) { note_ = note.read_by_warp(); }
  __device__ __forceinline__ bool next() const { return note_.has_next(); }
  __device__ __forceinline__ int key() const { return note_.key(); }
  __device__ __forceinline__ TileKind kind() const { return note_.kind(); }

 private:
  TileNote note_;
};

// The tiles that a CTA's query tiles keep. A sparse kernel has walks of its own.
template <class Config>
using KeptWalk =
    std::conditional_t<Config::kMasked, MaskedWalk<Config::kQueryTiles == 2>, DenseWalk>;

// The tiles that it loads.
template <class Config>
using TileWalk =
    std::conditional_t<Config::kSharesQuery, EvenWalk<KeptWalk<Config>>, KeptWalk<Config>>;

}  // namespace b200_attn
