// What a sparse kernel walks: for each tile of 128 query rows, a list of blocks of 64 keys.
//
// Two blocks of the list make a tile, wherever they lie. A query tile has two halves of 64 rows,
// which may keep different blocks. A shared tile is loaded once for both, and masked for a half
// that drops one of its blocks. A private step is two tiles, one for each half.
#pragma once

#include <cstdint>

#include "base.h"
#include "masks/views.h"

namespace b200_attn {

inline constexpr int kHalves = 2;  // of a tile's rows, and of its keys
static_assert(kHalves * kBlockUnit == kKeyTile && kKeyTile == kQueryTile);

// Each word is the first key of a block, with flags in its low bits.
struct alignas(8) ListedTile {
  static constexpr uint32_t kDropped =
      1;  // by the first half of the rows; the next bit, the second
  static constexpr uint32_t kAltered = 4;  // attn_mask or the edge changes some score
  static constexpr uint32_t kPooled = 8;   // its keys are those of the Tail
  // Fills up a list. It lies beyond every length, so TMA gives zeros for it.
  static constexpr uint32_t kPadding = uint32_t{kMaxLength} | kDropped | kDropped << 1;

  static B200_ATTN_HOST_DEVICE constexpr int key_of(uint32_t word) {
    return static_cast<int>(word) & -kBlockUnit;
  }

  uint32_t blocks[kHalves];  // NOLINT(*-avoid-c-arrays): device code cannot use std::array
};

// It is followed by the shared tiles, of which there is at least one, and then the private steps.
struct alignas(8) ListHeader {
  int32_t shared_tiles;
  int32_t private_steps;
};

// Of ListedTiles. Each row begins with its ListHeader.
struct BlockLists : TileTable {};

inline constexpr int kSolHeadDim = 128;

// Sol-Attn's tail. Each block of keys has a pooled key and value, their means, which stand in for
// it in the rows that drop it. They follow the shared tiles of each list.
struct Tail {
  TensorMap k_map, v_map;
  TileTable bits;  // of 64-bit words: the pooled keys that each half of the rows sees
  uint64_t log_counts_address =
      0;                          // a float for each word of KeyBits: ln of the keys that it marks
  uint64_t k_scales_address = 0;  // in 8 bits: as Scales has them for the keys themselves
  int32_t tiles = 0;              // of pooled keys; 0 without a tail
};

// What only the sparse kernels read.
struct Gathering {
  Tail tail;
  BlockLists lists;
  KeyBits key_bits;  // in place of a bool attn_mask of keys
  TensorView out;
};

}  // namespace b200_attn
