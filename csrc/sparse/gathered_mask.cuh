// A sparse kernel's TileMask: applies the masks and the edge to the scores of two gathered blocks.
#pragma once

#include "common/edge.cuh"
#include "masks/tile_mask.cuh"
#include "sparse/gathered_tile.cuh"

namespace b200_attn {

template <class Config>
class GatheredMask {
  using Layout = typename Config::Scores;
  using Values = float[Layout::kValues];
  static constexpr int kHalfValues = Layout::kValues / kHalves;

 public:
  template <class Walk>
  __device__ __forceinline__ GatheredMask(const AttentionParams& params, const Item& item,
                                          int warp_row, const Walk& walk)
      : params_(params),
        item_(item),
        tile_(walk.tile()),
        flags_(walk.flags()),
        warp_row_(warp_row) {}

  __device__ __forceinline__ const Item& item() const { return item_; }

  // Each answer is the same in every lane.
  __device__ __forceinline__ bool is_full() const { return !has(GatheredTile::kMixed); }
  __device__ __forceinline__ bool changes_nothing() const {
    return is_full() && params_.scales_first == 0;
  }
  __device__ __forceinline__ bool has_direct_entries() const {
    return has(GatheredTile::kAltered) && params_.mask.type != MaskType::kNone;
  }
  // The list marks every block that does.
  __device__ __forceinline__ bool next_may_cross_edge() const { return false; }

  // Of a tile that would have this half's block in its place.
  __device__ __forceinline__ TileEdge<Config> edge_of(int half) const {
    const int key = ListedTile::key_of(half == 0 ? tile_.keys[0] : tile_.keys[1]);
    return {params_, warp_row_, key - half * kBlockUnit};
  }

  // Returns the positive scale that still has to be applied to the scores.
  template <class EntryAdder>
  __device__ __forceinline__ LogScale apply(Values& s, EntryReader<Config>& /*buffered*/) const {
    const bool is_scaled = has_direct_entries() || params_.scales_first != 0;
    if (has_direct_entries()) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        EntryAdder(params_, item_, edge_of(half)).apply_to_half(s, half);
      }
    } else if (is_scaled) {
#pragma unroll
      for (float& score : s) score *= params_.log_scale.base_e;
    }
    if (Config::kHeadDim == kSolHeadDim && has(GatheredTile::kPooled)) {
      const float per_nat = is_scaled ? 1.0F : ptx::rcp(params_.log_scale.base_e);
      add_log_counts(s, [&](int /*r*/, int /*half*/) { return per_nat; });
    }
    drop_keys(s);
    if (has(GatheredTile::kAltered) && params_.schedule.edge.sloped_rows != 0) {
      edge_of(0).template apply_edge<0, kHalfValues>(s, false);
      edge_of(1).template apply_edge<kHalfValues, Layout::kValues>(s, false);
    }
    return is_scaled ? log_scale_of(1.0F) : params_.log_scale;
  }

  // apply(), in 8 bits. `unit_of(r, half)` is the base-2 logarithm that a step of 1 stands for.
  template <class UnitOf>
  __device__ __forceinline__ void apply_in_steps(Values& s, UnitOf unit_of) const {
    if (has(GatheredTile::kPooled)) {
      add_log_counts(s, [&](int r, int half) { return 2 * kLog4E * ptx::rcp(unit_of(r, half)); });
    }
    drop_keys(s);
  }

 private:
  __device__ __forceinline__ bool has(uint32_t flag) const { return (flags_ & flag) != 0; }

  __device__ __forceinline__ void drop_keys(Values& s) const {
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (has(GatheredTile::kHasBits << half)) tile_.seen.drop_others<Layout>(s, half, lane);
    }
  }

  // A pooled key weighs as much as the keys of its block. `per_nat(r, half)` is in scores.
  template <class PerNat>
  __device__ __forceinline__ void add_log_counts(Values& s, PerNat per_nat) const {
    const Gathering& gathering = params_.gathering;
    const float* first = ptx::global_pointer<const float>(gathering.tail.log_counts_address) +
                         gathering.key_bits.row_offset(item_.batch, item_.head, 0) +
                         edge_of(0).first_key();
    float factors[kHalves][Layout::kRows];
#pragma unroll
    for (int i = 0; i < kHalves * Layout::kRows; ++i) {
      factors[i % kHalves][i / kHalves] = per_nat(i / kHalves, i % kHalves);
    }
#pragma unroll
    for (int i = 0; i < Layout::kValues; i += 2) {
      const float2 logs = *reinterpret_cast<const float2*>(first + Layout::col(i));
      const float factor = factors[i / kHalfValues][Layout::row(i)];
      s[i] = fmaf(logs.x, factor, s[i]);
      s[i + 1] = fmaf(logs.y, factor, s[i + 1]);
    }
  }

  const AttentionParams& params_;
  const Item& item_;
  const GatheredTile& tile_;
  uint32_t flags_;
  int warp_row_;
};

// What applies the masks in a kernel.
template <class Config>
using MaskOf = std::conditional_t<Config::kGathers, GatheredMask<Config>, TileMask<Config>>;

}  // namespace b200_attn
