// How a helper kernel sees a whole tensor.
#pragma once

#include <cstdint>

#include "base.h"

namespace b200_attn {

// Q, K or V, as tiles of kRows rows of one head. Strides count elements.
struct RowTiles {
  static constexpr int kRows = 128;

  uint64_t address = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int32_t rows = 0;
  int32_t count = 0;
  Divisor tiles, heads;  // per head, and per sample
};

}  // namespace b200_attn
