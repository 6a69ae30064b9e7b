// Reads the caller's Q, K or V, a tile of rows at a time.
#pragma once

#include "helpers/row_tiles.h"
#include "ptx/sync.cuh"

namespace b200_attn {

// One tile of RowTiles.
class RowTile {
 public:
  // `flat_head` counts over the batch too.
  __device__ __forceinline__ RowTile(const RowTiles& tensor, int flat_head, int tile)
      : flat_head(flat_head),
        batch(tensor.heads.divide(flat_head)),
        head(flat_head - batch * tensor.heads.value),
        first_row(tile * RowTiles::kRows),
        tensor_(tensor) {}

  // `index` counts the tiles of every head.
  static __device__ __forceinline__ RowTile at(const RowTiles& tensor, int index) {
    const int flat_head = tensor.tiles.divide(index);
    return {tensor, flat_head, index - flat_head * tensor.tiles.value};
  }

  __device__ __forceinline__ bool has_row(int row) const { return first_row + row < tensor_.rows; }

  // A row of the tile, as vectors. Rows past the end repeat the last one.
  template <class Vector>
  __device__ __forceinline__ const Vector* row(int row) const {
    const int64_t offset = batch * tensor_.batch_stride + head * tensor_.head_stride +
                           min(first_row + row, tensor_.rows - 1) * tensor_.row_stride;
    return ptx::global_pointer<const Vector>(tensor_.address + offset * kElementBytes);
  }

  __device__ __forceinline__ int length() const { return tensor_.rows; }

  const int flat_head, batch, head, first_row;

 private:
  const RowTiles& tensor_;
};

}  // namespace b200_attn
