// The parameters of the helper kernels that index a call's masks.
#pragma once

#include <cstdint>

#include "common/work.h"
#include "helpers/row_tiles.h"
#include "masks/views.h"
#include "sparse/views.h"

namespace b200_attn {

struct ClassifyParams {
  MaskView mask;
  uint64_t states_address = 0;
  int32_t tiles = 0;
  int32_t tiles_per_cta = 0;  // at most one for each warp
  int32_t rows = 0;           // distinct ones: 1 along a broadcast dimension
  int32_t keys = 0;
  Divisor key_tiles, query_tiles, heads;
};

inline constexpr int kBoundCtasPerSm = 6;  // enough loads in flight to read at the memory's speed

// What one CTA of bound_scores has found: the largest squared norm of a row. A NaN counts as +inf.
struct alignas(8) SquaredNorms {
  float query, key;
};

struct BoundParams {
  RowTiles q, k;
  DataType dtype = DataType::kBf16;
  int32_t head_dim = 0;
  uint64_t states_address = 0;  // aligned to 16 bytes
  int32_t tiles = 0;
  uint64_t norms_address = 0;  // SquaredNorms for each CTA, left unwritten if no tile is padded
};

// What index_tiles needs to leave out padded tiles. `count` is 0 where it must keep them.
struct PaddingBound {
  MaskView mask;
  uint64_t norms_address = 0;
  int32_t count = 0;  // of SquaredNorms
  int32_t q_len = 0;
  int32_t kv_len = 0;
  float scale = 0.0F;
};

struct IndexParams {
  TileStates states;  // of attn_mask; the address is 0 without one
  PaddingBound padding;
  BlockMaskView block_mask;
  TileIndex index;
  uint64_t tickets_address = 0;
  uint64_t kept_address = 0;  // for a dual call: an int32 for each row, the tiles that it keeps
  int32_t rows = 0;           // of the index
  int32_t key_tiles = 0;
  Divisor query_tiles, heads;  // distinct ones
};

struct OrderParams {
  Schedule schedule;
  TileIndex index;
  BlockLists lists;  // in place of the index, for a sparse kernel
  uint64_t order_address = 0;
};

inline constexpr int kMarkedBlocks = 32;  // for each CTA of mark_keys

struct MarkParams {
  MaskView mask;
  BlockMaskView block_mask;
  int32_t block_rows = 0;  // distinct ones
  int32_t group = 0;       // heads of block_mask for each head of the table
  int32_t kv_len = 0;
  Divisor ctas, heads;  // for each row of the table, and its distinct heads
  uint64_t bits_address = 0;
  // Both or neither: see Tail. The second is KeyBits of the pooled keys, which mark the blocks that
  // have a key.
  uint64_t log_counts_address = 0, live_blocks_address = 0;
};

}  // namespace b200_attn
