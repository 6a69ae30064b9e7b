// What the 8-bit kernels of both families share. docs/eight-bit.md explains the method.
//
// A score is held as the float kSeed + n, where n is the integer product of a row of Q and a key.
// Floats of that size are one apart, so their bits are kSeed's plus n: no conversion is needed, and
// their maximum can be taken on the bits, three at a time. A masked score is -inf.
//
// An e4m3 byte is nearly 8 log2(p) + 56. So a multiply-add and a rounding make P, with no
// exponential, and the row sum is taken over those same rounded values.
#pragma once

#include "common/jobs.cuh"
#include "common/softmax.cuh"
#include "common/tile_walk.cuh"
#include "common/traits.h"
#include "params.h"
#include "ptx/math.cuh"
#include "sparse/gathered_mask.cuh"

namespace b200_attn {

inline constexpr float kSeed = 0x1.8p23F;
static_assert(kEightBitHeadDim * 127 * 127 < 1 << 22, "a product must not change the exponent");

// The scales of K in one tile. It has one part, or in a sparse kernel one for each block.
template <int kParts>
struct TileScales {
  // The base-2 logarithm that a step of 1 in a row's scores stands for. It is above 0, so that a
  // masked score stays -inf in a row of zeros. A NaN is kept.
  __device__ __forceinline__ float unit(float query_scale, int part) const {
    return query_scale * of_parts[part] + 0x1p-60F;
  }

  // It is NaN if that of some part is.
  __device__ __forceinline__ float any_unit(float query_scale) const {
    return ptx::max_or_nan(unit(query_scale, 0), unit(query_scale, kParts - 1));
  }

  float of_parts[kParts];
};

template <class Config>
using ScalesOf = TileScales<Config::kGathers ? kHalves : 1>;

// One thread's view of a tile of scores.
template <class Config>
class ByteTile {
  using Layout = typename Config::Scores;
  static constexpr int kParts = Config::kGathers ? kHalves : 1;
  static constexpr int kPartValues = Layout::kValues / kParts;

 public:
  using Values = float[Layout::kValues];

  __device__ __forceinline__ void measure(const Values& s, int r, float query_scale,
                                          ScalesOf<Config> scales) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      maximum_[r][part] = lane_maximum(s, r, part);
      unit_[r][part] = scales.unit(query_scale, part);
    }
    if constexpr (kParts == 1) {
      maximum_[r][0] = over_row(maximum_[r][0], [](int a, int b) { return max(a, b); });
    } else {
      top_[r] = over_row(ptx::max_or_nan(top_of(r, 0), top_of(r, 1)), ptx::max_or_nan);
    }
  }

  // The row's largest score, as a base-2 logarithm. It is -inf if the tile has no key for it, and
  // NaN if the row of Q or a key of the tile is not finite.
  __device__ __forceinline__ float top(int r) const { return kParts == 1 ? top_of(r, 0) : top_[r]; }

  // Turns each score of the row into its byte of P, which is still to be rounded. The largest is
  // `bits_down` below e4m3's largest number.
  __device__ __forceinline__ void to_bytes(Values& s, int r, float bits_down = 0.0F) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float down = kParts == 1 ? bits_down : top(r) - top_of(r, part) + bits_down;
      const float slope = fminf(kStepsPerBit * unit_[r][part], kSteepest);
      const float offset =
          fmaf(-__int_as_float(maximum_[r][part]), slope, fmaf(down, -kStepsPerBit, kLargestByte));
#pragma unroll
      for (int i = part * kPartValues; i < (part + 1) * kPartValues; i += 2) {
        if (Layout::row(i) != r) continue;
        const float2 pair = ptx::fma({s[i], s[i + 1]}, ptx::both(slope), ptx::both(offset));
        s[i] = pair.x;
        s[i + 1] = pair.y;
      }
    }
  }

 private:
  static constexpr float kStepsPerBit = 8.0F;
  static constexpr float kLargestByte = 126.0F;  // the next is a NaN
  // This keeps the offset's rounding within an eighth of a step. Scores that would be steeper have
  // a spread of hundreds of nats, and keys that it blends are closer than INT8 can tell apart.
  static constexpr float kSteepest = 0.25F;

  __device__ __forceinline__ float top_of(int r, int part) const {
    return (__int_as_float(maximum_[r][part]) - kSeed) * unit_[r][part];
  }

  static __device__ __forceinline__ int lane_maximum(const Values& s, int r, int part) {
    constexpr int kChains = 4 / Layout::kRows / kParts;
    int chain[kChains];
    int seen = 0;
#pragma unroll
    for (int i = part * kPartValues; i < (part + 1) * kPartValues; i += 2) {
      if (Layout::row(i) != r) continue;
      const int a = __float_as_int(s[i]);
      const int b = __float_as_int(s[i + 1]);
      int& m = chain[seen % kChains];
      m = seen < kChains ? max(a, b) : __vimax3_s32(m, a, b);
      ++seen;
    }
#pragma unroll
    for (int c = 1; c < kChains; ++c) chain[0] = max(chain[0], chain[c]);
    return chain[0];
  }

  // Over the lanes that share a row.
  template <class Number, class Larger>
  static __device__ __forceinline__ Number over_row(Number value, Larger larger) {
#pragma unroll
    for (int step = 1; step < Layout::kLanesPerRow; step *= 2) {
      value = larger(value, __shfl_xor_sync(ptx::kAllLanes, value, step));
    }
    return value;
  }

  int maximum_[Layout::kRows][kParts];  // the bits: of the row, or with two parts of this lane
  float unit_[Layout::kRows][kParts];
  float top_[Layout::kRows];  // only with two parts
};

// `query_scale(r)` is QueryScale::base2 of this thread's row r.
template <class Config, class QueryScaleOf>
__device__ __forceinline__ void apply_mask(typename ByteTile<Config>::Values& s,
                                           const MaskOf<Config>& mask,
                                           EntryReader<Config>& buffered, QueryScaleOf query_scale,
                                           ScalesOf<Config> scales) {
  if constexpr (Config::kGathers) {
    mask.apply_in_steps(s, [&](int r, int half) { return scales.unit(query_scale(r), half); });
  } else {
    mask.drop_keys(s, buffered);
  }
}

// `reference` is the base-2 logarithm of the score whose P was e4m3's largest number.
__device__ __forceinline__ RowTotal eight_bit_total(float reference, float sum, QueryScale scale) {
  constexpr float kLog4OfLargest = 4.4036775F;
  return {fmaf(reference, 0.5F, scale.shift - kLog4OfLargest), sum, sum};
}

// Rows past the end repeat the last one.
__device__ __forceinline__ QueryScale query_scale(const AttentionParams& params, const Item& item,
                                                  int row) {
  const int64_t flat_head = item.batch * params.schedule.heads.value + item.head;
  return ptx::global_pointer<const QueryScale>(
      params.scales.q_address)[flat_head * params.q_len + min(row, params.q_len - 1)];
}

// The scales of one head's tiles of K.
template <class Config>
class KeyScales {
 public:
  __device__ __forceinline__ KeyScales(const AttentionParams& params, const Item& item)
      : first_((item.batch * params.scales.k_heads + params.k_group.divide(item.head)) *
               params.schedule.key_tiles.value) {}

  // An empty tile may lie past the end, or have a NaN for its scale.
  template <class Walk>
  __device__ __forceinline__ ScalesOf<Config> at(const AttentionParams& params,
                                                 const Walk& walk) const {
    if constexpr (Config::kGathers) {
      return {walk.tile().scales[0], walk.tile().scales[1]};
    } else {
      const uint32_t tile = first_ + static_cast<uint32_t>(walk.key()) / kKeyTile;
      const auto* scales = ptx::global_pointer<const float>(params.scales.k_address);
      return {walk.kind() == TileKind::kEmpty ? 0.0F : scales[tile]};
    }
  }

 private:
  uint32_t first_;
};

// Two adjacent channels of V, which one load fetches.
struct alignas(16) ChannelPair {
  Channel even, odd;

  // Of a mean of quantised values.
  __device__ __forceinline__ void restore(float& a, float& b) const {
    a = fmaf(a, even.scale, even.mean);
    b = fmaf(b, odd.scale, odd.mean);
  }
};

__device__ __forceinline__ const ChannelPair* value_channels(const AttentionParams& params,
                                                             const Item& item) {
  const int64_t flat_head = item.batch * params.scales.v_heads + params.v_group.divide(item.head);
  return ptx::global_pointer<const ChannelPair>(params.scales.v_address) +
         flat_head * (kEightBitHeadDim / 2);
}

// Turns a row's means of quantised values, from `feature` on, into outputs.
template <int kCount>
__device__ __forceinline__ void restore_channels(const AttentionParams& params, const Item& item,
                                                 int feature, float (&out)[kCount]) {
  const ChannelPair* channels = value_channels(params, item) + feature / 2;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const ChannelPair pair = channels[i / 2];
    pair.restore(out[i], out[i + 1]);
  }
}

}  // namespace b200_attn
