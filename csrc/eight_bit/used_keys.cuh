// The keys of a tile that some query may see. The others must not set a scale or a mean.
#pragma once

#include "helpers/row_tiles.cuh"
#include "masks/key_bits.cuh"

namespace b200_attn {

// A bit for each key of the tile from `key` to the next multiple of 32, the first in the lowest.
__device__ __forceinline__ uint32_t used_keys(const KeyBits& used, const RowTile& tile, int key) {
  const int first = tile.first_row + (key & -32);
  return marked_keys(used, tile.batch, tile.head, first, tile.length()) >> (key & 31);
}

}  // namespace b200_attn
