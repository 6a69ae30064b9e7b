// The 8-bit kernel's O.
//
// The FP8 tensor cores keep only 13 bits of a sum, so each tile's PV starts from zero, and is then
// added to O in fp32. That addition takes a weight for nothing. Each tile's P can therefore use all
// of e4m3's range, whatever the other tiles of its row hold.
#pragma once

#include "eight_bit/bytes.cuh"
#include "sm90/config.h"

namespace b200_attn::sm90 {

// A thread's two rows of O, as sums of weighted tiles.
class WeightedRows {
  using Layout = ScoreLayout;

 public:
  static constexpr int kValues = kEightBitHeadDim / 2;
  using Product = float[kValues + 4];  // the last four come from the ones

  // `row` is the first of the two.
  __device__ __forceinline__ WeightedRows(const AttentionParams& params, const Item& item, int row)
      : scales_{query_scale(params, item, row), query_scale(params, item, row + Layout::kRowStep)} {
  }

  __device__ __forceinline__ float scale(int r) const { return scales_[r].base2; }

  // The weights have a float's range, so the reference hardly ever moves after the first tile.
  template <class Config>
  __device__ __forceinline__ void weigh(const ByteTile<Config>& tile) {
    const float lead = fmaxf(tile.top(0) - references_[0], tile.top(1) - references_[1]);
    if (ptx::any_lane(lead > kLazyBits)) {
#pragma unroll
      for (int r = 0; r < Layout::kRows; ++r) move_reference(r, tile.top(r));
    }
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) weights_[r] = ptx::ex2(tile.top(r) - references_[r]);
  }

  __device__ __forceinline__ void add(const Product& pv) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) o[i] = fmaf(pv[i], weights_[Layout::row(i)], o[i]);
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r)
      sums_[r] = fmaf(pv[kValues + 2 * r], weights_[r], sums_[r]);
  }

  __device__ __forceinline__ RowTotal total(int r) const {
    return eight_bit_total(references_[r], sums_[r], scales_[r]);
  }

  // Turns O into the output.
  __device__ __forceinline__ void dequantise(const AttentionParams& params, const Item& item) {
    const ChannelPair* channels =
        value_channels(params, item) + Layout::first_col(ptx::fresh_lane_index()) / 2;
    const float inverse[] = {inverse_of(sums_[0]), inverse_of(sums_[1])};
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      o[i] *= inverse[Layout::row(i)];
      o[i + 1] *= inverse[Layout::row(i)];
      const ChannelPair pair = channels[Layout::col(i) / 2];
      pair.restore(o[i], o[i + 1]);
    }
  }

  float o[kValues] = {};

 private:
  static constexpr float kLazyBits = 48.0F;

  // A row moves only for its own sake, so that no other row can change its bits.
  __device__ __forceinline__ void move_reference(int r, float top) {
    const float wanted = top - references_[r] > kLazyBits ? top : references_[r];
    const float factor = ptx::ex2(references_[r] - wanted);
    references_[r] = wanted;
    sums_[r] *= factor;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (Layout::row(i) == r) o[i] *= factor;
    }
  }

  QueryScale scales_[Layout::kRows];
  float references_[Layout::kRows] = {-FLT_MAX, -FLT_MAX};
  float sums_[Layout::kRows] = {};
  float weights_[Layout::kRows] = {};  // of the tile that was weighed last
};

}  // namespace b200_attn::sm90
