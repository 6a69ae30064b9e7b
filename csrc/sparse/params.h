// The parameters of the helper kernels that come before a sparse kernel.
#pragma once

#include <cstdint>

#include "common/work.h"
#include "helpers/row_tiles.h"
#include "sparse/views.h"

namespace b200_attn {

struct BlockListParams {
  BlockMaskView block_mask;
  KeyBits key_bits;   // of a bool attn_mask of keys, or else
  TileStates states;  // of any other; each address is 0 without such a mask
  Edge edge;
  BlockLists lists;
  TileTable tail_bits;
  int32_t tail_tiles = 0;
  uint64_t tickets_address = 0;
  uint64_t kept_address = 0;  // see IndexParams
  int32_t rows = 0;           // of the lists
  int32_t blocks = 0;         // of keys
  // For a kernel that multiplies all 128 rows at once, in two stages: no step is private, and the
  // number of tiles is even.
  int32_t shares_all = 0;
  Divisor query_tiles, heads;  // distinct ones
};

// The means of each block of 64 rows, [batch, head, block, feature]. Those of Q are fp32, and the
// others have the type of the inputs.
struct BlockMeans {
  uint64_t q_address = 0, k_address = 0, v_address = 0;
  DataType dtype = DataType::kBf16;
  int32_t blocks = 0;
};

struct PoolParams {
  RowTiles q, k, v;
  KeyBits key_bits;
  BlockMeans means;
};

// Of one channel of K's means, over the blocks that have a key.
struct alignas(8) Spread {
  float mean, variance;
};

inline constexpr int kSpreadThreads = 1024;
inline constexpr int kRouteThreads = 128;
inline constexpr int kRoutedRows = 16;  // blocks of queries for each CTA of route_blocks

// For measure_blocks and route_blocks.
struct RouteParams {
  BlockMeans means;
  KeyBits key_bits;
  uint64_t spreads_address = 0;  // Spread [batch, k head, feature]
  uint64_t mask_address = 0;     // bool [batch, q head, block of queries, block of keys]
  Divisor q_heads, k_heads, k_group;
  Divisor ctas;  // of route_blocks, for each head
  float scale = 0.0F;
  float tau = 0.0F;
  int32_t first_sink = 0, end_sink = 0;  // blocks
  int32_t sinks_run_dense = 0;
};

}  // namespace b200_attn
