// Applies the masks, and then the edge, to one tile of scores in registers. In a kernel that takes
// no masks every tile is full or empty, and only the edge is left.
#pragma once

#include "common/edge.cuh"
#include "common/jobs.cuh"
#include "common/tile_walk.cuh"
#include "masks/buffered_entries.cuh"

namespace b200_attn {

template <class Config>
class TileMask : public TileEdge<Config> {
  using Edge = TileEdge<Config>;
  using Edge::params_, Edge::warp_row_, Edge::first_key_;
  using Layout = typename Config::Scores;
  using Values = float[Layout::kValues];

 public:
  template <class Walk>
  __device__ __forceinline__ TileMask(const AttentionParams& params, const Item& item, int warp_row,
                                      const Walk& walk)
      : Edge(params, warp_row, walk.key()), item_(item), kind_(walk.kind()) {}

  __device__ __forceinline__ const Item& item() const { return item_; }

  // Each answer is the same in every lane.
  __device__ __forceinline__ bool is_full() const { return kind_ == TileKind::kFull; }
  __device__ __forceinline__ bool has_entries() const {
    return Config::kMasked && kind_ == TileKind::kMixed;
  }

  // Whether the tile needs attn_mask's entries, and has to read them from global memory.
  __device__ __forceinline__ bool has_direct_entries() const {
    return has_entries() && !entries_are_buffered();
  }

  // Whether the masks and the edge leave every score as the tensor cores gave it.
  __device__ __forceinline__ bool changes_nothing() const {
    return is_full() && params_.scales_first == 0 && !Edge::crosses_edge();
  }

  // Returns the positive scale that still has to be applied to the scores. EntryAdder is the
  // family's way with direct entries.
  template <class EntryAdder>
  __device__ __forceinline__ LogScale apply(Values& s, EntryReader<Config>& buffered) const {
    const bool is_buffered = has_entries() && entries_are_buffered();
    const bool entries_scale = is_buffered ? params_.mask.type != MaskType::kBool : has_entries();
    if (!entries_scale && params_.scales_first != 0) {
#pragma unroll
      for (int i = 0; i < Layout::kValues; ++i) s[i] *= params_.log_scale.base_e;
    }
    if (is_buffered) {
      buffered.apply(params_, s, warp_row_);
    } else if (has_entries()) {
      EntryAdder(params_, item_, *this).apply(s);
    }
    apply_edge(s);
    return entries_scale || params_.scales_first != 0 ? log_scale_of(1.0F) : params_.log_scale;
  }

  // apply(), where attn_mask can only be a row of bools, and the scale is positive.
  __device__ __forceinline__ void drop_keys(Values& s, EntryReader<Config>& buffered) const {
    if (has_entries()) buffered.apply(params_, s, warp_row_);
    apply_edge(s);
  }

 private:
  __device__ __forceinline__ bool entries_are_buffered() const {
    return Config::kEntrySlots > 0 && params_.entry_route != EntryRoute::kDirect;
  }

  __device__ __forceinline__ void apply_edge(Values& s) const {
    const bool is_empty = kind_ == TileKind::kEmpty;
    if (is_empty || Edge::crosses_edge()) Edge::apply_edge(s, is_empty);
  }

  const Item& item_;
  TileKind kind_;
};

}  // namespace b200_attn
