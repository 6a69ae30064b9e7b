// Applies the ragged end of the keys and the causal diagonal to one tile of scores in registers.
//
// Config::Scores says how a thread's scores lie in the tile: value i belongs to its row row(i), of
// kRows rows kRowStep apart, and to the column col(i) past its first. kRun adjacent values are
// adjacent keys.
#pragma once

#include "params.h"
#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace b200_attn {

template <class Config>
class TileEdge {
  using Layout = typename Config::Scores;

 public:
  // `warp_row` is the first query row of the calling warp.
  __device__ __forceinline__ TileEdge(const AttentionParams& params, int warp_row, int first_key)
      : params_(params), warp_row_(warp_row), first_key_(first_key) {}

  // These two are the same in every lane. The walk runs backwards, so once it is clear of the
  // ragged end and the diagonal it stays clear.
  __device__ __forceinline__ bool crosses_edge() const {
    return first_key_ + kKeyTile > visible_keys(warp_row_);
  }
  __device__ __forceinline__ bool next_may_cross_edge() const {
    return first_key_ > visible_keys(warp_row_);
  }

  __device__ __forceinline__ int tile_key() const { return first_key_; }

  // Of this thread's scores.
  __device__ __forceinline__ int first_key() const {
    return first_key_ + Layout::first_col(ptx::fresh_lane_index());
  }

  __device__ __forceinline__ int query_row(int r) const {
    return warp_row_ + Layout::first_row(ptx::fresh_lane_index()) + r * Layout::kRowStep;
  }

  template <int kBegin = 0, int kEnd = Layout::kValues>
  __device__ __forceinline__ void apply_edge(float (&s)[Layout::kValues], bool is_empty) const {
    int cols[Layout::kRows];
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) {
      cols[r] = is_empty ? 0 : visible_keys(query_row(r)) - first_key();
    }
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      if (Layout::col(i) >= cols[Layout::row(i)]) s[i] = -ptx::kInfinity;
    }
  }

 protected:
  const AttentionParams& params_;
  int warp_row_;
  int first_key_;

 private:
  __device__ __forceinline__ int visible_keys(int row) const {
    return params_.schedule.edge.visible_keys(row);
  }
};

}  // namespace b200_attn
