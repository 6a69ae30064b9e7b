// Where a finished row goes: the output and the LSE, or a slot of Partials.
#pragma once

#include "common/jobs.cuh"
#include "common/softmax.cuh"
#include "params.h"
#include "ptx/tma.cuh"

namespace b200_attn {

// Rows are counted from the item's first.
__device__ __forceinline__ int partial_row(const Schedule& schedule, int slot, int item_row) {
  return slot * schedule.item_rows + item_row;
}

__device__ __forceinline__ float* partial_out(const Partials& partials, int row, int head_dim) {
  return ptx::global_pointer<float>(partials.out_address) + row * head_dim;
}

__device__ __forceinline__ float2& partial_stats(const Partials& partials, int row) {
  return ptx::global_pointer<float2>(partials.stats_address)[row];
}

// Params is AttentionParams or MergeParams.
template <class Params>
__device__ __forceinline__ void store_lse(const Params& params, const Item& item, int item_row,
                                          float reference, float log2_sum) {
  const int row = item.first_row + item_row;
  if (params.lse.address == 0 || row >= params.q_len) return;
  const LseView& lse = params.lse;
  const int64_t first = lse.origin + item.batch * lse.batch_stride + item.head * lse.head_stride;
  ptx::global_pointer<float>(lse.address)[first + row] = log_sum_exp(reference, log2_sum);
}

// A sparse kernel's items are never split.
template <class Config>
__device__ __forceinline__ bool is_whole(const Piece& piece) {
  return Config::kGathers || piece.slot == kWhole;
}

template <class Config>
__device__ __forceinline__ void store_row_total(const AttentionParams& params, const Piece& piece,
                                                int item_row, float reference, float log2_sum) {
  if (is_whole<Config>(piece)) {
    store_lse(params, piece, item_row, reference, log2_sum);
  } else {
    const int row = partial_row(params.schedule, piece.slot, item_row);
    partial_stats(params.partials, row) = {reference, log2_sum};
  }
}

// The share of a row's total that a part of its keys holds, as a base-2 logarithm. `part` is that
// part's reference and log2 of its sum, and `reference` the largest of any part. References may be
// too large to add a logarithm to, so the two stay apart.
__device__ __forceinline__ float log2_weight(float2 part, float reference) {
  return part.x == reference ? part.y : fmaf(part.x - reference, 2.0F, part.y);
}

// Finds an infinity or a NaN among a row's outputs, at one instruction for two of them. It adds up
// the products of the pairs that it is shown, and that sum is finite only if all of them are. A
// product of two outputs beyond 1e19 overflows too: a false alarm, which costs only a redo.
class OverflowProbe {
 public:
  __device__ __forceinline__ void show(float a, float b) { probe_ = fmaf(a, b, probe_); }
  __device__ __forceinline__ bool overflowed() const { return !isfinite(probe_); }

 private:
  float probe_ = 0.0F;
};

// An output is a mean of values, so one that is finite but beyond its type's range has only been
// rounded there. ptx::pack_finite() does this in one instruction where nothing is infinite.
template <DataType kType>
__device__ __forceinline__ uint32_t pack_output(float low, float high) {
  const auto clamp = [](float x) {
    return isinf(x) ? x : ptx::clamp_magnitude(x, Element<kType>::kLargest);
  };
  return ptx::pack<kType>(clamp(low), clamp(high));
}

// Each warp writes its own rows of the output tile and sends them off by itself, so the warps need
// no barrier. The same lane issues and awaits all of a warp's stores.
struct WarpStore {
  // A redo writes the addresses that its first try wrote, so it waits for more than the tile.
  static __device__ __forceinline__ void wait_until_reusable(bool is_redo) {
    if (ptx::elect_one()) {
      ptx::bulk_wait_reads();
      if (is_redo) ptx::bulk_wait_all();
    }
    __syncwarp();
  }

  static __device__ __forceinline__ void wait_until_written() {
    if (ptx::elect_one()) ptx::bulk_wait_all();
    __syncwarp();
  }

  // TMA leaves out the rows past the end.
  template <class TileType>
  static __device__ __forceinline__ void send(const AttentionParams& params, const Item& item,
                                              int item_row, const TileType& tile, int tile_row) {
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_one()) {
#pragma unroll
      for (int panel = 0; panel < TileType::kPanels; ++panel) {
        ptx::tma_store(params.out_map,
                       {panel * TileType::kPanelCols, item.first_row + item_row, item.head,
                        item.batch, params.wrap},
                       tile.row_address(panel, tile_row));
      }
      ptx::bulk_commit_group();
    }
    __syncwarp();
  }
};

}  // namespace b200_attn
