// Reads attn_mask where it lies.
#pragma once

#include <cstdint>

#include "common/jobs.cuh"
#include "params.h"
#include "ptx/math.cuh"
#include "ptx/tma.cuh"

namespace b200_attn {

// The offset in elements of a mask row. Rows past the end repeat the last one.
__device__ __forceinline__ int64_t mask_row_offset(const AttentionParams& params, const Item& item,
                                                   int row) {
  const MaskView& mask = params.mask;
  return item.batch * mask.batch_stride + item.head * mask.head_stride +
         min(row, params.q_len - 1) * mask.row_stride;
}

// An entry of an additive mask, whose type is known only at run time.
__device__ __forceinline__ float additive_entry(const MaskView& mask, int64_t offset) {
  if (mask.type == MaskType::kFp32) return ptx::global_pointer<const float>(mask.address)[offset];
  const uint16_t bits = ptx::global_pointer<const uint16_t>(mask.address)[offset];
  return mask.type == MaskType::kBf16 ? ptx::widen<DataType::kBf16>(bits)
                                      : ptx::widen<DataType::kFp16>(bits);
}

// Called by a whole warp well before the tile's scores exist.
__device__ __forceinline__ void prefetch_mask_tile(const AttentionParams& params, const Item& item,
                                                   int first_row, int first_key) {
  constexpr int kFetchBytes = 64;
  const MaskView& mask = params.mask;
  if (params.entry_route != EntryRoute::kDirect || mask.key_stride != 1 || mask.row_stride == 0) {
    return;
  }
  const int size = entry_bytes(mask.type);
  const int bytes = min(kKeyTile, params.kv_len - first_key) * size;
#pragma unroll 1
  for (int row = ptx::fresh_lane_index(); row < kQueryTile; row += kWarpSize) {
    const int64_t offset = mask_row_offset(params, item, first_row + row) + first_key;
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += kFetchBytes) {
      ptx::prefetch_l2(mask.address + offset * size + byte);
    }
  }
}

}  // namespace b200_attn
