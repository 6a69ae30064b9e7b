// Decides whether a row of tiles may leave out its padded ones (TileStates::kPadding).
//
// It may if each of its queries has an anchor, a key whose entry is not far below 0, and if no two
// scores are far enough apart to make up for the rest of the gap. Every padded key's weight then
// underflows to zero in fp32, as it does in SDPA. A query with nothing but padding has no anchor,
// and so still gets the mean of those keys' values.
#pragma once

#include "masks/entries.cuh"
#include "masks/params.h"
#include "params.h"
#include "ptx/sync.cuh"

namespace b200_attn {

// A whole warp works on one row.
class PaddedRow {
 public:
  __device__ __forceinline__ PaddedRow(const IndexParams& params, int batch, int head, int q_tile)
      : bound_(params.padding),
        key_tiles_(params.key_tiles),
        states_(ptx::global_pointer<const uint8_t>(params.states.address) +
                params.states.row_offset(batch, head, q_tile)),
        first_row_(q_tile * kQueryTile),
        head_offset_(batch * bound_.mask.batch_stride + head * bound_.mask.head_stride) {}

  __device__ __forceinline__ bool may_leave_out_padding() const {
    if (bound_.count == 0) return false;
    bool has_padded = false;
    bool has_full = false;
    uint32_t first_counting = kNone;
#pragma unroll 4
    for (int tile = ptx::lane_index(); tile < key_tiles_; tile += kWarpSize) {
      const int state = states_[tile];
      has_padded |= state == TileStates::kPadded;
      has_full |= (state & TileStates::kAlters) == 0;
      if ((state & TileStates::kCounts) != 0) first_counting = min(first_counting, uint32_t(tile));
    }
    first_counting = __reduce_min_sync(ptx::kAllLanes, first_counting);
    return ptx::any_lane(has_padded) && first_counting != kNone && scores_are_bounded() &&
           (ptx::any_lane(has_full) || has_anchors(static_cast<int>(first_counting) * kKeyTile));
  }

 private:
  static constexpr uint32_t kNone = ~0U;
  static constexpr float kLowestAnchor = -128.0F;
  static constexpr float kUnderflowNats = 128.0F;  // 104, and room for the rounding of the norms
  static constexpr float kLargestScore =
      (kLowestAnchor - TileStates::kPadding - kUnderflowNats) / 2;

  __device__ __forceinline__ bool scores_are_bounded() const {
    // A norm whose square has underflowed is at most this.
    SquaredNorms norms{1e-30F, 1e-30F};
#pragma unroll 8
    for (int i = ptx::lane_index(); i < bound_.count; i += kWarpSize) {
      const SquaredNorms each = ptx::global_pointer<const SquaredNorms>(bound_.norms_address)[i];
      norms = {fmaxf(norms.query, each.query), fmaxf(norms.key, each.key)};
    }
    const float query = ptx::largest_in_warp(norms.query) * bound_.scale;
    const float key = ptx::largest_in_warp(norms.key) * bound_.scale;
    return query * key < kLargestScore * kLargestScore;
  }

  // Those past the end count as the last.
  __device__ __forceinline__ bool is_anchor(int row, int key) const {
    const MaskView& mask = bound_.mask;
    const int64_t offset = head_offset_ + min(row, bound_.q_len - 1) * mask.row_stride +
                           min(key, bound_.kv_len - 1) * mask.key_stride;
    return additive_entry(mask, offset) >= kLowestAnchor;
  }

  // Tries the first query's first anchor in this tile for all the others. That is enough for
  // padding on either side, and for a causal mask.
  __device__ __forceinline__ bool has_anchors(int first_key) const {
    uint32_t anchor = kNone;
#pragma unroll
    for (int i = 0; i < kKeyTile; i += kWarpSize) {
      const int key = first_key + i + ptx::lane_index();
      if (is_anchor(first_row_, key)) anchor = min(anchor, uint32_t(key));
    }
    anchor = __reduce_min_sync(ptx::kAllLanes, anchor);
    if (anchor == kNone) return false;
    if (bound_.mask.row_stride == 0) return true;
    bool lacks_it = false;
#pragma unroll
    for (int i = 0; i < kQueryTile; i += kWarpSize) {
      lacks_it |= !is_anchor(first_row_ + i + ptx::lane_index(), static_cast<int>(anchor));
    }
    return !ptx::any_lane(lacks_it);
  }

  const PaddingBound& bound_;
  int key_tiles_;
  const uint8_t* states_;
  int first_row_;
  int64_t head_offset_;
};

}  // namespace b200_attn
