// How a helper kernel sees a whole tensor.
#pragma once

#include <cstdint>

#include "base.h"

namespace b200_attn {

// Q, K or V, as blocks of kBlockRows rows of one head. Strides count elements.
struct RowBlocks {
  static constexpr int kBlockRows = 128;

  uint64_t address = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int32_t rows = 0;
  int32_t count = 0;
  Divisor blocks, heads;  // per head, and per batch entry
};

}  // namespace b200_attn
