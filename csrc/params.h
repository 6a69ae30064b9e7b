// The parameters of the attention kernels.
#pragma once

#include <cstdint>

#include "base.h"
#include "common/work.h"
#include "eight_bit/scales.h"
#include "masks/views.h"
#include "sparse/views.h"

namespace b200_attn {

struct AttentionParams {
  TensorMap q_map, k_map, v_map, out_map;
  TensorMap mask_map;  // only for EntryRoute::kTiles
  Schedule schedule;
  Dealing dealing;
  Divisor k_group, v_group;  // query heads per K head and per V head
  int32_t cluster_size = 1;
  int32_t q_len = 0;  // these three are kWindowRows for packed sequences
  int32_t kv_len = 0;
  int32_t wrap = 0;
  LogScale log_scale;
  int32_t scales_first = 0;     // the scale cannot wait until after the maximum and the masks
  float redo_headroom = 0.0F;   // see OnlineSoftmax
  int32_t mask_is_aligned = 0;  // keys are adjacent, and rows start where a vector load may
  EntryRoute entry_route = EntryRoute::kDirect;
  LseView lse;
  Partials partials;
  MaskView mask;
  TileIndex tile_index;
  Scales scales;
  Gathering gathering;
};

}  // namespace b200_attn
