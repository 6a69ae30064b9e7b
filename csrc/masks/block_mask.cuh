// Reads block_mask where it lies.
#pragma once

#include "masks/views.h"
#include "ptx/sync.cuh"

namespace b200_attn {

// Whether the block of this query row and key is kept. Those past the end count as the last.
__device__ __forceinline__ bool block_is_kept(const BlockMaskView& blocks, int batch, int head,
                                              int row, int key) {
  const int64_t offset = batch * blocks.batch_stride + head * blocks.head_stride +
                         blocks.rows.divide(min(row, blocks.last_row)) * blocks.row_stride +
                         blocks.keys.divide(min(key, blocks.last_key)) * blocks.key_stride;
  return ptx::global_pointer<const uint8_t>(blocks.address)[offset] != 0;
}

}  // namespace b200_attn
