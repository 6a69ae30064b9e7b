// The parameters of the helper kernels that deal and merge work.
#pragma once

#include <cstdint>

#include "common/work.h"

namespace b200_attn {

struct ResetParams {
  uint64_t tickets_address = 0;
};

// The int32 offsets of packed sequences into a tensor of `total` rows.
struct Offsets {
  uint64_t address = 0;
  int64_t stride = 0;
  int32_t total = 0;
};

struct ListParams {
  Offsets q, kv;
  uint64_t sequences_address = 0;
  uint64_t tickets_address = 0;
  int32_t count = 0;  // of Sequences, which is one more than there are offsets
  int32_t heads = 0;
  Divisor item_rows;
};

struct MergeParams {
  Schedule schedule;
  Partials partials;
  Divisor share, item_rows;  // the schedule's split_share and item_rows
  DataType dtype = DataType::kBf16;
  int32_t head_dim = 0;
  int32_t q_len = 0;
  LseView lse;
  uint64_t out_address = 0;
  int64_t out_batch_stride = 0;
  int64_t out_head_stride = 0;
  int64_t out_row_stride = 0;
};

// Each thread of merge_splits finishes this many adjacent features of one row.
inline constexpr int kMergeFeatures = 4;

}  // namespace b200_attn
