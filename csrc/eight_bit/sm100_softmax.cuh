// A softmax warp of the 8-bit kernel: turns 32 rows of one stage's S into P, a row to a thread.
#pragma once

#include "eight_bit/bytes.cuh"
#include "sm100/stage_rows.cuh"

namespace b200_attn::sm100 {

// O stays in tensor memory, so a row's tiles share a reference: the score whose P is e4m3's largest
// number. P spans only 16 bits below that. So the reference follows each tile's largest score, down
// as well as up, or a long tail behind a peak would be lost.
class FollowingReference {
 public:
  // Returns what the row's O and sum must be multiplied by.
  __device__ __forceinline__ float follow(float top) {
    peak_ = fmaxf(peak_, top);
    const float wanted = fmaxf(top + kHeadroomBits, peak_ - kDeepestBits);
    const bool moves = top > reference_ || wanted < reference_ - kSlackBits;
    const float factor = moves ? ptx::ex2(reference_ - wanted) : 1.0F;
    reference_ = moves ? wanted : reference_;
    return factor;
  }

  __device__ __forceinline__ float value() const { return reference_; }

 private:
  // A tile's largest score lies within the sum of these below the reference. PV waits for a rescale
  // if any of 128 rows moves, so they are as wide as the limits on the error allow.
  static constexpr float kHeadroomBits = 4.0F;
  static constexpr float kSlackBits = 5.0F;
  // Keys more than 16 bits below this have no weight, however many there are.
  static constexpr float kDeepestBits = 16.0F;

  float peak_ = -FLT_MAX;
  float reference_ = -FLT_MAX;
};

template <class Config>
class EightBitSoftmaxWarp : StageRows<Config> {
  using Rows = StageRows<Config>;
  using Rows::barriers, Rows::send_factor, Rows::store_p, Rows::finish_item, Rows::warp_row,
      Rows::mask_of;
  using Rows::params_, Rows::storage_, Rows::stage_, Rows::scores_, Rows::entries_;
  using Scores = float[kKeyTile];
  static constexpr int kChunk = 64;  // keys in one store of P
  static_assert(kChunk == Config::kEarlyKeys);

 public:
  using Rows::Rows;

  __device__ __forceinline__ void run() {
    WorkReader works(storage_.queue);
    for (Work work; works.take(work);) compute(work);
  }

 private:
  __device__ __forceinline__ void compute(const Work& work) {
    const QueryScale scale = query_scale(params_, work, warp_row(work) + ptx::fresh_lane_index());
    const KeyScales<Config> key_scales(params_, work);
    StageWalk<Config> walk;
    walk.start(params_, work, stage_);
    FollowingReference reference;
    float sum = 0.0F;
    bool has_o = false;
    do {
      const MaskOf<Config> mask = mask_of(work, walk);
      const ScalesOf<Config> scales = key_scales.at(params_, walk);
      Scores s;
      load_scores(s);
      if (!mask.changes_nothing()) {
        apply_mask<Config>(
            s, mask, entries_, [&](int /*r*/) { return scale.base2; }, scales);
      }
      ByteTile<Config> tile;
      tile.measure(s, 0, scale.base2, scales);
      const float factor = reference.follow(tile.top(0));
      if (has_o) send_factor(factor);
      has_o = true;
      tile.to_bytes(s, 0, reference.value() - tile.top(0));
      // P has no NaN to carry that of a scale, so the sum does.
      sum = fmaf(sum, factor, fmaf(scales.any_unit(scale.base2), 0.0F, store_probabilities(s)));
    } while (walk.next());
    finish_item(work, eight_bit_total(reference.value(), sum, scale));
  }

  __device__ __forceinline__ void load_scores(Scores& s) {
    scores_.load(s);
#pragma unroll
    for (float& score : s) score = __int_as_float(__float_as_int(score) + __float_as_int(kSeed));
  }

  // Returns their sum, which is taken once PV has them all.
  __device__ __forceinline__ float store_probabilities(const Scores& bytes) const {
    uint32_t words[kKeyTile / kChunk][kChunk / 4];
#pragma unroll
    for (int chunk = 0; chunk < kKeyTile / kChunk; ++chunk) {
#pragma unroll
      for (int word = 0; word < kChunk / 4; ++word) {
        const float* four = &bytes[chunk * kChunk + 4 * word];
        words[chunk][word] = ptx::pack_bytes<false>(four[0], four[1], four[2], four[3]);
      }
      store_p(chunk * kChunk, words[chunk]);
      ptx::tcgen05_wait_st();
      release_to_mma<Config>(chunk == 0 ? barriers().p_early : barriers().p_full);
    }

    float sum = 0.0F;
    ptx::hold_back(sum, params_.kv_len);  // or ptxas lifts the sum above the last store
#pragma unroll
    for (const auto& chunk : words) {
      uint32_t halves[2] = {};  // each half adds up 16 values, and so stays within fp16's range
#pragma unroll
      for (int word = 0; word < kChunk / 4; ++word) ptx::add_e4m3(halves[word % 2], chunk[word]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum += ptx::widen_half<DataType::kFp16>(halves[i / 2], i % 2);
    }
    return sum;
  }
};

}  // namespace b200_attn::sm100
