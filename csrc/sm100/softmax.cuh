// A softmax warp: turns 32 rows of one stage's S into P, a row to a thread.
#pragma once

#include "common/baton.cuh"
#include "common/softmax.cuh"
#include "masks/sm100_entries.cuh"
#include "sm100/output.cuh"
#include "sm100/stage_rows.cuh"

namespace b200_attn::sm100 {

template <class Config>
class SoftmaxWarp : StageRows<Config> {
  using Rows = StageRows<Config>;
  using Rows::barriers, Rows::send_factor, Rows::store_p, Rows::finish_item, Rows::mask_of;
  using Rows::params_, Rows::storage_, Rows::stage_, Rows::scores_, Rows::entries_, Rows::tmem_;
  using Softmax = OnlineSoftmax<Config>;
  using Walk = StageWalk<Config>;
  using Scores = ScoreLoader::Scores;
  using Mask = MaskOf<Config>;
  static constexpr int kChunk = 32;  // keys in one store of P

 public:
  using Rows::Rows;

  __device__ __forceinline__ void run() {
    Softmax softmax(params_);
    WorkReader works(storage_.queue);
    if constexpr (Config::kIsPaced) baton().open();
    for (Work work; works.take(work);) {
      Walk walk;
      walk.start(params_, work, stage_);
      softmax.start_item(work.is_redo());
      bool has_o = false;
      do {
        take_tile(softmax, mask_of(work, walk), has_o);
      } while (walk.next());
      finish_item(work, softmax.total(0));
    }
    if constexpr (Config::kIsPaced) baton().close();
  }

 private:
  __device__ __forceinline__ void take_tile(Softmax& softmax, const Mask& mask, bool& has_o) {
    // The lanes agree, but ptxas needs the vote to keep a masked walk in uniform registers.
    const bool is_careful =
        Config::kMasked ? ptx::any_lane(softmax.is_careful()) : softmax.is_careful();
    Scores s;
    float maximum;
    const bool has_maximum = load(s, mask, is_careful, maximum);
    // Where every plain tile is full, masking after the try spares it some copies of `scale`.
    constexpr bool kPlainIsFull = !Config::kMasked && !Config::kSharesQuery;
    LogScale scale = params_.log_scale;
    if constexpr (!kPlainIsFull) scale = apply_masks(s, mask, is_careful);
    if (!is_careful && try_plain(softmax, s, scale)) return;
    if constexpr (kPlainIsFull) scale = apply_masks(s, mask, is_careful);
    if (!has_maximum) maximum = Softmax::row_maximum(s, 0);
    const auto step =
        softmax.careful_step(s, scale, mask.next_may_cross_edge(), [&](int) { return maximum; });
    take_careful(softmax, s, step, /*is_second_try=*/!is_careful, has_o);
    has_o = true;  // an item's first tile is careful
  }

  // Returns whether it has found the maximum of the masked scores on the way.
  __device__ __forceinline__ bool load(Scores& s, const Mask& mask, bool wants_maximum,
                                       float& maximum) {
    bool has_maximum = false;
    if (mask.has_direct_entries()) {
      load_with_entries(params_, mask, s, scores_);
    } else if (Config::kLoadTakesMaximum && wants_maximum) {
      maximum = scores_.load_with_maximum(s);
      has_maximum = mask.changes_nothing();
    } else {
      scores_.load(s);
    }
    return has_maximum;
  }

  // Returns the scale that is still to be applied.
  __device__ __forceinline__ LogScale apply_masks(Scores& s, const Mask& mask, bool is_careful) {
    LogScale scale = params_.log_scale;
    if ((is_careful || !mask.is_full()) && !mask.changes_nothing()) {
      scale = mask.template apply<EntryAdder<Config>>(s, entries_);
    }
    return scale;
  }

  // With no maximum to take, the first exponentials start as soon as the first scores arrive.
  __device__ __forceinline__ bool try_plain(Softmax& softmax, const Scores& s,
                                            LogScale scale) const {
    send_factor(1.0F);
    take_turn();
    return store_probabilities<true>(softmax, s, softmax.plain_step(scale));
  }

  __device__ __forceinline__ void take_careful(Softmax& softmax, const Scores& s,
                                               const typename Softmax::Step& step,
                                               bool is_second_try, bool has_o) const {
    if (is_second_try) {
      // The correction warps have been told to leave O alone, and PV waits for this warp too.
      rescale_o<Config::kHeadDim, 16>(tmem_, stage_, step.factor[0]);
    } else {
      if (has_o) send_factor(step.factor[0]);
      take_turn();
    }
    store_probabilities<false>(softmax, s, step);
  }

  // Returns false, with nothing published, if a plain tile is out of range. That must be known
  // before PV starts on the early keys, so the late ones are judged by their maximum.
  template <bool kIsPlain>
  __device__ __forceinline__ bool store_probabilities(Softmax& softmax, const Scores& s,
                                                      typename Softmax::Step step) const {
    keep_order(step);
#pragma unroll
    for (int key = 0; key < kKeyTile; key += kChunk) {
      uint32_t pairs[kChunk / 2];
#pragma unroll
      for (int i = 0; i < kChunk; i += 2) {
        const float2 p = Softmax::exponentiate(s, key + i, step);
        pairs[i / 2] = ptx::pack<Config::kProbabilityType>(p.x, p.y);
      }
      store_p(key, pairs);
      if (key + kChunk == Config::kEarlyKeys) {
        const bool is_out_of_range = kIsPlain && ptx::any_lane(exceeds_range(s, step));
        ptx::tcgen05_wait_st();
        if (is_out_of_range) return false;
        release_to_mma<Config>(barriers().p_early);
        if constexpr (Config::kIsPaced) baton().pass();
        keep_order(step);
      }
    }
    ptx::tcgen05_wait_st();
    release_to_mma<Config>(barriers().p_full);
    softmax.end_tile(step);
    return true;
  }

  // A turn lasts from a tile's first exponential until PV may start.
  __device__ __forceinline__ Baton<Config::kStages> baton() const {
    return Baton<Config::kStages>(stage_);
  }
  __device__ __forceinline__ void take_turn() const {
    if constexpr (Config::kIsPaced) baton().take();
  }

  static __device__ __forceinline__ bool exceeds_range(const Scores& s,
                                                       const typename Softmax::Step& step) {
    const float late = Softmax::template row_maximum<Config::kEarlyKeys>(s, 0);
    return (Softmax::largest_sum(step) > Softmax::kLargestSum) |
           Softmax::would_be_out_of_range(step, 0, late);
  }

  // No later exponential may go ahead of this point. Left alone, ptxas lifts nearly all of them
  // above the factor's and p_early's arrivals, and the other warps start no sooner for those.
  __device__ __forceinline__ void keep_order(typename Softmax::Step& step) const {
    const auto nonzero = static_cast<int>(barriers().s_full.address());  // in a register already
    if constexpr (Config::kKeepsOrder) ptx::hold_back(step.offset[0], nonzero);
  }
};

}  // namespace b200_attn::sm100
