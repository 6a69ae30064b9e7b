// Finds the keys of a tile that some query may see. The others may hold anything.
#pragma once

#include "eight_bit/params.h"
#include "helpers/row_blocks.cuh"

namespace b200_attn {

class UsedKeys {
 public:
  // Called by the whole CTA. It makes the threads meet, before and after they write `flags`.
  __device__ __forceinline__ UsedKeys(const KeyUse& use, const RowBlock& tile,
                                      bool (&flags)[kKeyTile])
      : flags_(flags) {
    const int key = static_cast<int>(threadIdx.x);
    bool is_used = key < kKeyTile && tile.has_row(key);
    if (const MaskView& mask = use.mask; is_used && mask.type != MaskType::kNone) {
      is_used = ptx::global_pointer<const uint8_t>(
                    mask.address)[tile.batch * mask.batch_stride + tile.head * mask.head_stride +
                                  (tile.first_row + key) * mask.key_stride] != 0;
    }
    if (use.block_mask.address != 0) {
      const bool first = any_block_keeps(use, tile, 0);
      const bool second =
          use.block_mask.cuts_tiles != 0 ? any_block_keeps(use, tile, kBlockUnit) : first;
      is_used = is_used && (key < kBlockUnit ? first : second);
    }
    __syncthreads();
    if (key < kKeyTile) flags[key] = is_used;
    count_ = __syncthreads_count(is_used);
  }

  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ bool has(int key) const { return flags_[key]; }

 private:
  // Looks down a column of block_mask, for each query head that shares this head of keys.
  // The threads take an entry each, so the first round nearly always settles it.
  static __device__ __forceinline__ bool any_block_keeps(const KeyUse& use, const RowBlock& tile,
                                                         int key) {
    const BlockMaskView& blocks = use.block_mask;
    const int group = use.q_heads / tile.heads();
    const auto* column =
        ptx::global_pointer<const uint8_t>(blocks.address) + tile.batch * blocks.batch_stride +
        tile.head * group * blocks.head_stride +
        blocks.keys.divide(min(tile.first_row + key, blocks.last_key)) * blocks.key_stride;
    const int entries = (blocks.head_stride == 0 ? 1 : group) * use.block_rows.value;
    bool keeps = false;
#pragma unroll 1
    for (int first = 0; first < entries && !keeps; first += kHelperThreads) {
      const int entry = min(first + static_cast<int>(threadIdx.x), entries - 1);
      const int head = use.block_rows.divide(entry);
      const int row = entry - head * use.block_rows.value;
      keeps = __syncthreads_or(column[head * blocks.head_stride + row * blocks.row_stride]) != 0;
    }
    return keeps;
  }

  const bool (&flags_)[kKeyTile];
  int count_;
};

}  // namespace b200_attn
