// A softmax warp's 32 rows of one stage, and what it tells the other warps about them.
#pragma once

#include "common/cluster.cuh"
#include "common/results.cuh"
#include "sm100/scores.cuh"
#include "sm100/stage_walk.cuh"
#include "sm100/storage.cuh"
#include "sparse/gathered_mask.cuh"

namespace b200_attn::sm100 {

// The base of the exact and of the 8-bit softmax warp.
template <class Config>
class StageRows {
 public:
  __device__ __forceinline__ StageRows(const AttentionParams& params, Storage<Config>& storage,
                                       TensorMemory tmem, int warp)
      : params_(params),
        storage_(storage),
        tmem_(tmem.lanes_of(warp)),
        warp_(warp),
        stage_(warp / Config::kGroupWarps),
        scores_(tmem_, stage_, barriers().s_full),
        entries_(storage, stage_) {}

 protected:
  __device__ __forceinline__ StageBarriers& barriers() const { return storage_.stages[stage_]; }
  __device__ __forceinline__ int stage_row() const { return threadIdx.x % kQueryTile; }

  // The warp's first query row.
  __device__ __forceinline__ int warp_row(const Work& work) const {
    const int item_warp = Config::kSharesQuery ? warp_ % Config::kGroupWarps : warp_;
    return work.first_row + cta_row<Config>(params_) + item_warp * Config::kWarpRows;
  }

  // Of the walk's tile.
  __device__ __forceinline__ MaskOf<Config> mask_of(const Work& work,
                                                    StageWalk<Config>& walk) const {
    if constexpr (Config::kGathers) walk.look_up(params_, work, warp_row(work));
    return {params_, work, warp_row(work), walk};
  }

  __device__ __forceinline__ void send_factor(float factor) const {
    storage_.factors[stage_][stage_row()] = factor;
    release_tmem(barriers().factors_full);
  }

  // 16 words of P, from this key on.
  __device__ __forceinline__ void store_p(int key, const uint32_t (&words)[16]) const {
    if (key == 0) ptx::tcgen05_wait_ld();
    ptx::tcgen05_st_x16(tmem_.p<Config::kProbabilityType>(stage_, key), words);
  }

  __device__ __forceinline__ void finish_item(const Work& work, RowTotal total) {
    barriers().totals_empty.wait(item_parity_ ^ 1);
    item_parity_ ^= 1;
    auto& totals = storage_.totals[stage_];
    if constexpr (Config::kSharesQuery) {
      totals[0][stage_row()] = total.divisor;
      totals[1][stage_row()] = total.reference;
      totals[2][stage_row()] = ptx::lg2(total.sum);
      barriers().totals_full.arrive_for_warp();
    } else {
      totals[0][stage_row()] = inverse_of(total.divisor);
      barriers().totals_full.arrive_for_warp();
      const int row = warp_ * Config::kWarpRows + ptx::fresh_lane_index();
      store_row_total<Config>(params_, work, cta_row<Config>(params_) + row, total.reference,
                              total.log2_sum());
    }
    __syncwarp();
  }

  const AttentionParams& params_;
  Storage<Config>& storage_;
  TensorMemory tmem_;
  int warp_;
  int stage_;
  ScoreLoader scores_;
  EntryReader<Config> entries_;
  uint32_t item_parity_ = 0;
};

}  // namespace b200_attn::sm100
