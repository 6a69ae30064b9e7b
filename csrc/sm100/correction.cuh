// A correction warp: owns 32 rows of O in both stages. It rescales them when a row's reference
// moves, and normalises and stores them at the end of an item.
#pragma once

#include "common/cluster.cuh"
#include "common/results.cuh"
#include "eight_bit/bytes.cuh"
#include "ptx/shared.cuh"
#include "sm100/output.cuh"
#include "sm100/stage_walk.cuh"
#include "sm100/storage.cuh"

namespace b200_attn::sm100 {

template <class Config>
class CorrectionWarp {
  static constexpr int kChunk = 32;  // features in one load of O

 public:
  // O holds nothing yet, so each stage's first PV may go ahead.
  __device__ __forceinline__ CorrectionWarp(const AttentionParams& params, Storage<Config>& storage,
                                            TensorMemory tmem, int warp)
      : params_(params),
        storage_(storage),
        tmem_(tmem.lanes_of(warp)),
        warp_row_(warp % Config::kGroupWarps * Config::kWarpRows) {
    for (StageBarriers& barriers : storage_.stages) release_to_mma<Config>(barriers.p_early);
  }

  // The stages are served in the MMA warp's order. Any other would deadlock.
  __device__ __forceinline__ void run() {
    WorkReader works(storage_.queue);
    for (Work work; works.borrow(work); item_parity_ ^= 1) {
      StageWalk<Config> walk;
      for (walk.start(params_, work, 0); walk.next(); tile_parity_ ^= 1) {
#pragma unroll 1
        for (int stage = 0; stage < Config::kStages; ++stage) correct(stage);
      }
      OverflowProbe probe;
      if constexpr (Config::kSharesQuery) {
        finish_together(work, probe);
      } else {
#pragma unroll 1
        for (int stage = 0; stage < Config::kStages; ++stage) finish(stage, work, probe);
      }
      works.give_back<Config>(works.receipt(), probe.overflowed());
    }
    WarpStore::wait_until_written();
  }

 private:
  __device__ __forceinline__ int stage_row() const { return warp_row_ + ptx::fresh_lane_index(); }

  // Where this CTA's query tile begins in the item.
  __device__ __forceinline__ int item_row(int q_tile) const {
    return cta_row<Config>(params_) + q_tile * kQueryTile;
  }

  __device__ __forceinline__ void correct(int stage) const {
    StageBarriers& barriers = storage_.stages[stage];
    acquire_tmem(barriers.factors_full, tile_parity_);
    const float factor = storage_.factors[stage][stage_row()];
    if (ptx::any_lane(factor != 1.0F)) rescale_o<Config::kHeadDim, kChunk>(tmem_, stage, factor);
    release_to_mma<Config>(barriers.p_early);
  }

  // In halves, since a second whole chunk does not fit in the registers.
  __device__ __forceinline__ void add_scaled(float (&sum)[kChunk], int stage, int feature,
                                             float factor) const {
#pragma unroll
    for (int first = 0; first < kChunk; first += 16) {
      float o[16];
      ptx::tcgen05_ld_x16(o, tmem_.o(stage, feature + first));
      ptx::tcgen05_wait_ld();
#pragma unroll
      for (int i = 0; i < 16; ++i) sum[first + i] = fmaf(o[i], factor, sum[first + i]);
    }
  }

  __device__ __forceinline__ void finish(int stage, const Work& work, OverflowProbe& probe) const {
    StageBarriers& barriers = storage_.stages[stage];
    barriers.totals_full.wait(item_parity_);
    const float inverse = storage_.totals[stage][0][stage_row()];
    barriers.totals_empty.arrive_for_warp();
    if (stage == 0) WarpStore::wait_until_reusable(Config::kHasRedo && work.is_redo());
    acquire_tmem(barriers.o_full, item_parity_);
    __syncwarp();

#pragma unroll 1
    for (int feature = 0; feature < Config::kHeadDim; feature += kChunk) {
      float out[kChunk];
      load_scaled_o(out, tmem_, stage, feature, inverse);
      // The next item's first PV may now overwrite O.
      if (feature + kChunk == Config::kHeadDim) release_to_mma<Config>(barriers.p_early);
      put_chunk(work, stage, feature, out, inverse != 0.0F, probe);
    }
    send(work, stage);
  }

  // For stages that have each seen half of the same rows' keys.
  __device__ __forceinline__ void finish_together(const Work& work, OverflowProbe& probe) const {
    float weights[Config::kStages];
    join_totals(work, weights);
    WarpStore::wait_until_reusable(Config::kHasRedo && work.is_redo());
    for (StageBarriers& barriers : storage_.stages) acquire_tmem(barriers.o_full, item_parity_);
    __syncwarp();

#pragma unroll 1
    for (int feature = 0; feature < Config::kHeadDim; feature += kChunk) {
      float out[kChunk];
      load_scaled_o(out, tmem_, 0, feature, weights[0]);
      add_scaled(out, 1, feature, weights[1]);
      if (feature + kChunk == Config::kHeadDim) {
        for (StageBarriers& barriers : storage_.stages) release_to_mma<Config>(barriers.p_early);
      }
      put_chunk(work, 0, feature, out, weights[0] != 0.0F || weights[1] != 0.0F, probe);
    }
    send(work, 0);
  }

  // Stores the row's total over both stages, and finds what to multiply each one's O by.
  __device__ __forceinline__ void join_totals(const Work& work,
                                              float (&weights)[Config::kStages]) const {
    float divisors[Config::kStages];
    float2 parts[Config::kStages];
#pragma unroll
    for (int stage = 0; stage < Config::kStages; ++stage) {
      StageBarriers& barriers = storage_.stages[stage];
      barriers.totals_full.wait(item_parity_);
      const auto& totals = storage_.totals[stage];
      divisors[stage] = totals[0][stage_row()];
      parts[stage] = {totals[1][stage_row()], totals[2][stage_row()]};
      barriers.totals_empty.arrive_for_warp();
    }
    const float reference = fmaxf(parts[0].x, parts[1].x);
    const float logs[] = {log2_weight(parts[0], reference), log2_weight(parts[1], reference)};
    const float largest = fmaxf(fmaxf(logs[0], logs[1]), -FLT_MAX);
    const float shares[] = {ptx::ex2(logs[0] - largest), ptx::ex2(logs[1] - largest)};
    const float sum = shares[0] + shares[1];
#pragma unroll
    for (int stage = 0; stage < Config::kStages; ++stage) {
      weights[stage] = shares[stage] * inverse_of(sum) * inverse_of(divisors[stage]);
    }
    const float headroom = Config::kHasRedo && work.is_redo() ? params_.redo_headroom : 0.0F;
    store_row_total<Config>(params_, work, stage_row(), reference,
                            largest + ptx::lg2(sum) + headroom);
    __syncwarp();
  }

  // A row with no keys gives zeros even if a tile that it shares with others has a NaN in V.
  __device__ __forceinline__ void put_chunk(const Work& work, int q_tile, int feature,
                                            float (&out)[kChunk], bool has_keys,
                                            OverflowProbe& probe) const {
    if constexpr (Config::kIsEightBit) restore_channels(params_, work, feature, out);
#pragma unroll
    for (float& value : out) value = has_keys ? value : 0.0F;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) probe.show(out[i], out[i + 1]);
    if (!is_whole<Config>(work)) {
      store_partial(work, item_row(q_tile) + stage_row(), feature, out);
    } else if (ptx::any_lane(probe.overflowed())) {
      write_chunk<pack_output<Config::kOutputType>>(q_tile, feature, out);
    } else {
      write_chunk<ptx::pack_finite<Config::kOutputType>>(q_tile, feature, out);
    }
  }

  __device__ __forceinline__ void send(const Work& work, int q_tile) const {
    if (!is_whole<Config>(work)) return;
    WarpStore::send(params_, work, item_row(q_tile) + warp_row_, storage_.out[q_tile], warp_row_);
  }

  template <uint32_t kPack(float, float)>
  __device__ __forceinline__ void write_chunk(int q_tile, int feature,
                                              const float (&out)[kChunk]) const {
    constexpr int kCols = Storage<Config>::OutputTile::kChunkCols;
#pragma unroll
    for (int first = 0; first < kChunk; first += kCols) {
      uint32_t packed[kCols / 2];
#pragma unroll
      for (int i = 0; i < kCols; i += 2) {
        packed[i / 2] = kPack(out[first + i], out[first + i + 1]);
      }
      ptx::st_shared_v4(storage_.out[q_tile].chunk_address(stage_row(), (feature + first) / kCols),
                        packed);
    }
  }

  __device__ __forceinline__ void store_partial(const Work& work, int row_in_item, int feature,
                                                const float (&out)[kChunk]) const {
    const int row = partial_row(params_.schedule, work.slot, row_in_item);
    float* first = partial_out(params_.partials, row, Config::kHeadDim) + feature;
#pragma unroll
    for (int i = 0; i < kChunk; i += 4) {
      *reinterpret_cast<float4*>(first + i) = {out[i], out[i + 1], out[i + 2], out[i + 3]};
    }
  }

  const AttentionParams& params_;
  Storage<Config>& storage_;
  TensorMemory tmem_;
  int warp_row_;  // within a stage
  uint32_t tile_parity_ = 0;
  uint32_t item_parity_ = 0;
};

}  // namespace b200_attn::sm100
