// Sol-Attn's router, with the `diag` threshold: writes the call's block mask. docs/sparse.md has
// the formulas. A CTA takes kRoutedRows blocks of queries, and each thread four blocks of keys at a
// time.
#include "sparse/means.cuh"

namespace b200_attn {
namespace {

constexpr int kWarps = kRouteThreads / kWarpSize;
constexpr int kOwnKeys = 4;
constexpr int kChunkChannels = KeyMeans::kChunkChannels;

struct Scratch {
  float4 queries[kRoutedRows][kSolHeadDim / 4];  // times the scale
  float thresholds[kRoutedRows];
};

__device__ __forceinline__ float sum_of_warp(float value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    value += __shfl_xor_sync(ptx::kAllLanes, value, step);
  }
  return value;
}

// A warp's work on one block of queries. `block` counts those of every head.
__device__ __forceinline__ void prepare_row(const RouteParams& params, const KeyMeans& keys,
                                            int64_t block, int row, Scratch& scratch) {
  static_assert(kSolHeadDim == 4 * kWarpSize);
  constexpr float kLeastVariance = 1e-6F * 0.4804530139182014F;  // 1e-6 in base-2 units
  const int lane = ptx::lane_index();
  const float4 raw = ptx::global_pointer<const float4>(params.means.q_address)[block * 32 + lane];
  const float q[] = {raw.x * params.scale, raw.y * params.scale, raw.z * params.scale,
                     raw.w * params.scale};
  const Spread* spreads = ptx::global_pointer<const Spread>(params.spreads_address) +
                          int64_t{keys.flat_head} * kSolHeadDim + 4 * lane;
  Spread of_scores{0.0F, 0.0F};
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    of_scores.mean = fmaf(q[c], spreads[c].mean, of_scores.mean);
    of_scores.variance = fmaf(q[c] * q[c], spreads[c].variance, of_scores.variance);
  }
  const float deviation = ptx::sqrt(sum_of_warp(of_scores.variance) + kLeastVariance);
  const float threshold = fmaf(params.tau, deviation, sum_of_warp(of_scores.mean));
  scratch.queries[row][lane] = {q[0], q[1], q[2], q[3]};
  if (lane == 0) scratch.thresholds[row] = threshold;
}

template <DataType kType>
__device__ __forceinline__ void find_scores(float (&scores)[kOwnKeys][kRoutedRows],
                                            const KeyMeans& keys, const int (&blocks)[kOwnKeys],
                                            const Scratch& scratch) {
#pragma unroll 1
  for (int chunk = 0; chunk < KeyMeans::kChunks; ++chunk) {
    float k[kOwnKeys][kChunkChannels];
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) keys.load<kType>(k[j], blocks[j], chunk);
#pragma unroll
    for (int row = 0; row < kRoutedRows; ++row) {
      const float4 low = scratch.queries[row][2 * chunk];
      const float4 high = scratch.queries[row][2 * chunk + 1];
      const float q[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < kOwnKeys * kChunkChannels; ++i) {
        float& score = scores[i % kOwnKeys][row];
        score = fmaf(q[i / kOwnKeys], k[i % kOwnKeys][i / kOwnKeys], score);
      }
    }
  }
}

__device__ __forceinline__ bool is_always_kept(const RouteParams& params, int row, int key) {
  const auto is_sink = [&](int block) {
    return params.first_sink <= block && block < params.end_sink;
  };
  return abs(row - key) <= 1 || is_sink(key) || (params.sinks_run_dense != 0 && is_sink(row));
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kRouteThreads, 3)
    route_blocks(const __grid_constant__ RouteParams params) {
  __shared__ Scratch scratch;
  const int count = params.means.blocks;
  const int flat_head = params.ctas.divide(static_cast<int>(blockIdx.x));
  const int first_row =
      (static_cast<int>(blockIdx.x) - flat_head * params.ctas.value) * kRoutedRows;
  const int64_t rows_before = int64_t{flat_head} * count;
  const int batch = params.q_heads.divide(flat_head);
  const KeyMeans keys(params, batch,
                      params.k_group.divide(flat_head - batch * params.q_heads.value));

  ptx::follow_previous_kernel();
#pragma unroll
  for (int i = 0; i < kRoutedRows; i += kWarps) {
    const int row = i + ptx::warp_index();
    prepare_row(params, keys, rows_before + min(first_row + row, count - 1), row, scratch);
  }
  __syncthreads();

  auto* mask =
      ptx::global_pointer<uint8_t>(params.mask_address) + (rows_before + first_row) * count;
#pragma unroll 1
  for (int first = ptx::warp_index() * kOwnKeys * kWarpSize + ptx::lane_index(); first < count;
       first += kOwnKeys * kRouteThreads) {
    int blocks[kOwnKeys];
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) blocks[j] = min(first + j * kWarpSize, count - 1);
    float scores[kOwnKeys][kRoutedRows] = {};
    if (params.means.dtype == DataType::kBf16) {
      find_scores<DataType::kBf16>(scores, keys, blocks, scratch);
    } else {
      find_scores<DataType::kFp16>(scores, keys, blocks, scratch);
    }
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) {
      if (first + j * kWarpSize >= count) break;
      const bool has_keys = keys.has_keys(blocks[j]);
#pragma unroll
      for (int row = 0; row < kRoutedRows; ++row) {
        const bool is_kept = (scores[j][row] > scratch.thresholds[row]) |
                             is_always_kept(params, first_row + row, blocks[j]);
        if (first_row + row < count) mask[row * count + blocks[j]] = has_keys & is_kept;
      }
    }
  }
}

}  // namespace b200_attn
