// Online softmax over the scores that one thread holds; edge.cuh explains Config::Scores.
//
// Each row has a reference m, and P = 4^(t - m), where t is the scaled and masked score in base-4
// logarithms. Any m gives the same output as long as nothing overflows, since O and the row sum
// share it. The base is 4 because a mask's lowest finite value times log2(e) would overflow.
//
// A careful tile takes the row maximum, and moves m only if P would pass 2^8, or 2^48 in bf16
// (FlashAttention-4's lazy rescale). Once every row of a warp has a reference, its tiles are plain:
// they take no maximum, and the check comes after the exponentials. If their sum shows that one has
// left P's range, the tile is tried again as a careful one, from the scores that are still in
// registers.
//
// In bf16, huge values can still overflow O. Such work is redone, with careful tiles alone and
// P scaled down to keep the row sum below 1 (scheduler.cuh).
#pragma once

#include <cfloat>

#include "common/exp2.cuh"
#include "common/traits.h"
#include "params.h"
#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace b200_attn {

// What is left of a row when its last tile is done.
struct RowTotal {
  float reference;
  float sum;
  float divisor;          // of O: the sum, as PV has seen it
  float headroom = 0.0F;  // the bits by which a redo has scaled P down

  __device__ __forceinline__ float log2_sum() const { return ptx::lg2(sum) + headroom; }
};

constexpr float power_of_two(int exponent) {
  return exponent == 0 ? 1.0F : 2 * power_of_two(exponent - 1);
}

// A row with no keys gives zeros.
__device__ __forceinline__ float inverse_of(float sum) {
  return sum == 0.0F ? 0.0F : ptx::rcp(sum);
}

__device__ __forceinline__ float log_sum_exp(float reference, float log2_sum) {
  constexpr float kLn2 = 0.6931471805599453F;
  // A finite reference stays finite, however it was rounded on the way to base 4 and back.
  const float nats =
      isinf(reference) ? reference : ptx::clamp_magnitude(reference * (2 * kLn2), FLT_MAX);
  return fmaf(log2_sum, kLn2, nats);
}

template <class Config>
class OnlineSoftmax {
  using Layout = typename Config::Scores;
  using Values = float[Layout::kValues];
  static constexpr int kRows = Layout::kRows;
  // It starts a plain tile sooner. A thread with one row has time while its scores load, and one
  // that buffers a mask's entries has no registers for it.
  static constexpr bool kKeepsOffsets = kRows > 1 && Config::kEntrySlots == 0;

 public:
  // P stays below 2^kRangeBits. In bf16 that leaves O 32 bits of a float's range for the values.
  static constexpr int kRangeBits = Element<Config::kProbabilityType>::kHasRangeOfFloat ? 96 : 15;
  static constexpr float kLargestSum = power_of_two(kRangeBits);

  // One try at a tile, in which P = 2^(multiplier * score + offset).
  struct Step {
    float multiplier;
    float offset[kRows];
    float factor[kRows];  // what O, as it stands before this tile, must be multiplied by
    bool rescales;        // whether some factor in the warp is not 1; if not, they may be unset
    float2 sum[kRows];    // of this lane's P so far, even and odd columns apart
  };

  __device__ __forceinline__ explicit OnlineSoftmax(const AttentionParams& params)
      : params_(params) {}

  // A redo's references follow the maximum, and its P lie params.redo_headroom bits lower still.
  // That keeps the row sum below 1, so O cannot overflow whatever V holds. A huge reference would
  // round the headroom away, so the two stay apart.
  __device__ __forceinline__ void start_item(bool is_redo) {
    is_redo_ = Config::kHasRedo && is_redo;
    is_always_careful_ = is_redo_ || params_.scales_first != 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      reference_[r] = -ptx::kInfinity;
      sum_[r] = peak_[r] = 0.0F;
    }
    careful_ = true;
  }

  // Whether the next tile is. It is the same in every lane. If not, and the tile is full, its
  // scores need no TileMask::apply.
  __device__ __forceinline__ bool is_careful() const { return careful_; }

  // Begins a plain tile, for which the scores are not needed.
  __device__ __forceinline__ Step plain_step(LogScale scale) const {
    Step step;
    step.multiplier = scale.base2;
    step.rescales = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      step.offset[r] = kKeepsOffsets ? offset_[r] : -2 * reference_[r];
    return step;
  }

  // Begins a careful tile of masked scores, or begins again a plain one that is out of range.
  __device__ __forceinline__ Step careful_step(Values& s, LogScale scale,
                                               bool next_may_cross_edge) {
    return careful_step(s, scale, next_may_cross_edge, [&](int r) { return row_maximum(s, r); });
  }

  // `maximum_of(r)` is this lane's largest score in row r.
  template <class MaximumOf>
  __device__ __forceinline__ Step careful_step(Values& s, LogScale scale, bool next_may_cross_edge,
                                               MaximumOf maximum_of) {
    Step step;
    step.multiplier = scale.base2;
    bool moved = false;
    bool jumped = false;  // moved from a reference that had keys
    float largest_reference = 0.0F;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const bool had_keys = sum_[r] > 0.0F;
      const bool moves = move_reference(r, in_base4(maximum_of(r), scale), step.factor[r]);
      moved |= moves;
      jumped |= moves & had_keys;
      step.offset[r] = offset_[r] = -2 * reference_[r];
      largest_reference = fmaxf(largest_reference, fabsf(reference_[r]));
    }
    step.rescales = ptx::any_lane(moved);

    // A second try costs several times what the maximum does, so stay careful where one is likely.
    careful_ = is_always_careful_ || next_may_cross_edge;
    if (ptx::any_lane(is_redo_ | jumped | are_wide(s, scale) |
                      (largest_reference > kFillReference))) {
      careful_ = true;
      if (is_redo_ || ptx::any_lane(largest_reference > kExtremeReference))
        subtract_reference(s, scale, step);
    }
    return step;
  }

  // Turns values i and i + 1 into probabilities, and adds them to the step's sum. The calls go in
  // order.
  static __device__ __forceinline__ float2 exponentiate(const Values& s, int i, Step& step) {
    const int r = Layout::row(i);
    const float2 x =
        ptx::fma({s[i], s[i + 1]}, ptx::both(step.multiplier), ptx::both(step.offset[r]));
    const float2 p =
        Config::uses_polynomial(i) ? exp2_polynomial(x) : float2{ptx::ex2(x.x), ptx::ex2(x.y)};
    step.sum[r] = i < 2 * kRows ? p : ptx::add(step.sum[r], p);
    return p;
  }

  // Of this lane's rows, so far. Beyond kLargestSum, a probability may be out of range. A NaN is
  // not beyond it, and so reaches the output.
  static __device__ __forceinline__ float largest_sum(const Step& step) {
    float largest = lane_sum(step, 0);
#pragma unroll
    for (int r = 1; r < kRows; ++r) largest = fmaxf(largest, lane_sum(step, r));
    return largest;
  }

  // For a score of row r that has yet to be exponentiated.
  static __device__ __forceinline__ bool would_be_out_of_range(const Step& step, int r,
                                                               float score) {
    return fmaf(score, step.multiplier, step.offset[r]) > kRangeBits;
  }

  // A tile's sum is added as a whole, so a large row sum does not absorb a long, faint tail.
  __device__ __forceinline__ void end_tile(const Step& step) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      sum_[r] += lane_sum(step, r);
      // A lane with the whole row keeps its two halves apart, or one tile would pass for one key.
      const bool has_row = Layout::kLanesPerRow == 1;
      peak_[r] = fmaxf(peak_[r], has_row ? fmaxf(step.sum[r].x, step.sum[r].y) : lane_sum(step, r));
    }
  }

  __device__ __forceinline__ RowTotal total(int r) const {
    float sum = sum_[r];
#pragma unroll
    for (int step = 1; step < Layout::kLanesPerRow; step *= 2) {
      sum += __shfl_xor_sync(ptx::kAllLanes, sum, step);
    }
    return {reference_[r], sum, divisor_of(sum, peak_[r]), headroom()};
  }

  // Of this lane's values from kBegin on. Four chains keep the dependent instructions short.
  template <int kBegin = 0>
  static __device__ __forceinline__ float row_maximum(const Values& s, int r) {
    constexpr int kChains = 4 / kRows;
    float chain[kChains];
    int seen = 0;
#pragma unroll
    for (int i = kBegin; i < Layout::kValues; i += 2) {
      if (Layout::row(i) != r) continue;
      float& m = chain[seen % kChains];
      m = fmaxf(seen < kChains ? s[i] : fmaxf(m, s[i]), s[i + 1]);
      ++seen;
    }
#pragma unroll
    for (int c = 1; c < kChains; ++c) chain[0] = fmaxf(chain[0], chain[c]);
    return chain[0];
  }

 private:
  // How far P may pass 1 in a careful tile, as a base-4 logarithm.
  static constexpr float kLazyMargin = kRangeBits > 32 ? kRangeBits / 4.0F : 4.0F;
  // A reference of this size may come from nothing but a mask's finite fill.
  static constexpr float kFillReference = 0x1p10F;
  // Beyond this the rounding of m matters to a fused multiply-add, and 2m may overflow. It covers
  // m = -inf too, which means that the row has met no key yet.
  static constexpr float kExtremeReference = 0x1p14F;

  __device__ __forceinline__ float headroom() const {
    return is_redo_ ? params_.redo_headroom : 0.0F;
  }

  // PV takes P rounded, which averages out unless one key has nearly all of a row's weight. `peak`
  // is then that key's P, and the divisor takes it rounded too, so that the error cancels. With a
  // smaller share, the key's neighbours in `peak` would decide the rounding. A key that set the
  // reference needs none of this, since its P is 1, and in fp16's short range such a key does.
  static __device__ __forceinline__ float divisor_of(float sum, float lane_peak) {
    constexpr DataType kType = Config::kProbabilityType;
    if (!Element<kType>::kHasRangeOfFloat) return sum;
    const float peak = largest_in_row(lane_peak);
    const float rounded = ptx::widen_half<kType>(ptx::pack<kType>(peak, peak), 0);
    return peak > fmaxf(sum * (255.0F / 256), 2.0F) ? sum + (rounded - peak) : sum;
  }

  static __device__ __forceinline__ float lane_sum(const Step& step, int r) {
    return step.sum[r].x + step.sum[r].y;
  }

  // Judges by the distance between two scores of a row. A warp's largest is over 3 times the
  // scores' standard deviation, and a row's maximum may later climb by half of that. An infinite
  // distance is to a masked score, and says nothing.
  static __device__ __forceinline__ bool are_wide(const Values& s, LogScale scale) {
    const float bits = fabsf(s[0] - s[Layout::kValues - 2 * kRows]) * scale.base2;
    return (bits > 2 * kRangeBits) & (bits < ptx::kInfinity);
  }

  // It rounds twice, as a mixed tile does, so that equal scores stay equal in every kind of tile.
  static __device__ __forceinline__ float in_base4(float score, LogScale scale) {
    return __fmul_rn(__fmul_rn(score, scale.base_e), kLog4E);
  }

  // `maximum` is this lane's largest t in the tile. Returns whether the reference has moved, and
  // sets `factor` to what the row's O must be multiplied by.
  __device__ __forceinline__ bool move_reference(int r, float maximum, float& factor) {
    const float old = reference_[r];
    const float wanted = largest_in_row(maximum);
    const bool moves = wanted - old > (is_redo_ ? 0.0F : kLazyMargin);
    reference_[r] = moves ? wanted : old;
    factor = moves ? ptx::ex2(2 * (old - wanted)) : 1.0F;
    sum_[r] *= factor;
    if (moves) peak_[r] = 0.0F;
    return moves;
  }

  // Over the lanes that share a row.
  static __device__ __forceinline__ float largest_in_row(float value) {
#pragma unroll
    for (int step = 1; step < Layout::kLanesPerRow; step *= 2) {
      value = fmaxf(value, __shfl_xor_sync(ptx::kAllLanes, value, step));
    }
    return value;
  }

  // Rounds t first, as the maximum was rounded, so that the largest score gives exactly 1.
  __device__ __forceinline__ void subtract_reference(Values& s, LogScale scale, Step& step) const {
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) {
      const float m = reference_[Layout::row(i)];
      s[i] = in_base4(s[i], scale) - (m == -ptx::kInfinity ? 0.0F : m);
    }
    step.multiplier = 2.0F;
#pragma unroll
    for (int r = 0; r < kRows; ++r) step.offset[r] = is_redo_ ? -params_.redo_headroom : 0.0F;
  }

  const AttentionParams& params_;
  bool is_redo_;
  bool is_always_careful_;
  bool careful_;
  float reference_[kRows];
  float offset_[kRows];  // a plain step's
  float sum_[kRows];     // of this lane's values
  float peak_[kRows];    // the most that a tile has added to it, since the reference last moved
};

}  // namespace b200_attn
