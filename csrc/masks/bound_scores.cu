// Finds the largest norm of a row of Q and of K, which bound every score. index_tiles needs that
// only to leave out padded tiles, so where attn_mask has none, this reads neither.
#include "helpers/row_tiles.cuh"
#include "masks/params.h"
#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace b200_attn {
namespace {

constexpr int kChunkBytes = 16;
constexpr int kWarps = kHelperThreads / kWarpSize;

// Of four states.
__device__ __forceinline__ uint32_t padded_among(uint32_t states) {
  static_assert(TileStates::kKeeps == 1 && TileStates::kCounts == 4);
  return states & ~(states >> 2) & 0x01010101U;
}

// Called by the whole CTA.
__device__ __forceinline__ bool has_padded_tile(const BoundParams& params) {
  const int thread = static_cast<int>(threadIdx.x);
  const int chunks = params.tiles / kChunkBytes;
  uint32_t found = 0;
#pragma unroll 4
  for (int chunk = thread; chunk < chunks; chunk += kHelperThreads) {
    const uint4 four = ptx::global_pointer<const uint4>(params.states_address)[chunk];
    found |=
        padded_among(four.x) | padded_among(four.y) | padded_among(four.z) | padded_among(four.w);
  }
  if (thread < params.tiles % kChunkBytes) {
    const auto* states = ptx::global_pointer<const uint8_t>(params.states_address);
    found |= padded_among(states[chunks * kChunkBytes + thread]);
  }
  return __syncthreads_or(found != 0) != 0;
}

template <DataType kType>
__device__ __forceinline__ float sum_of_squares(uint4 chunk) {
  const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  float sum = 0.0F;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float x = ptx::widen_half<kType>(words[i / 2], i % 2);
    sum = fmaf(x, x, sum);
  }
  return sum;
}

// Eight adjacent lanes share a row, of which they read 128 bytes at a time. The result is the
// largest over this thread's rows.
template <DataType kType>
__device__ __forceinline__ float largest_in_tile(const RowTile& tile, int head_dim) {
  constexpr int kRowLanes = 8;
  constexpr int kRowStep = kHelperThreads / kRowLanes;
  constexpr int kRows = RowTiles::kRows / kRowStep;
  const int thread = static_cast<int>(threadIdx.x);
  float sums[kRows] = {};
#pragma unroll 1
  for (int chunk = thread % kRowLanes; chunk < head_dim * kElementBytes / kChunkBytes;
       chunk += kRowLanes) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      sums[i] += sum_of_squares<kType>(tile.row<uint4>(thread / kRowLanes + i * kRowStep)[chunk]);
    }
  }
  float largest = 0.0F;
#pragma unroll
  for (float sum : sums) {
#pragma unroll
    for (int step = 1; step < kRowLanes; step *= 2) {
      sum += __shfl_xor_sync(ptx::kAllLanes, sum, step);
    }
    largest = fmaxf(largest, isnan(sum) ? ptx::kInfinity : sum);
  }
  return largest;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads, kBoundCtasPerSm)
    bound_scores(const __grid_constant__ BoundParams params) {
  __shared__ SquaredNorms of_warps[kWarps];
  ptx::follow_previous_kernel();
  if (!has_padded_tile(params)) return;

  SquaredNorms norms{0.0F, 0.0F};
#pragma unroll 1
  for (int tile = static_cast<int>(blockIdx.x); tile < params.q.count + params.k.count;
       tile += static_cast<int>(gridDim.x)) {
    const bool is_query = tile < params.q.count;
    const RowTile rows =
        RowTile::at(is_query ? params.q : params.k, is_query ? tile : tile - params.q.count);
    const float largest = params.dtype == DataType::kBf16
                              ? largest_in_tile<DataType::kBf16>(rows, params.head_dim)
                              : largest_in_tile<DataType::kFp16>(rows, params.head_dim);
    norms.query = fmaxf(norms.query, is_query ? largest : 0.0F);
    norms.key = fmaxf(norms.key, is_query ? 0.0F : largest);
  }

  norms = {ptx::largest_in_warp(norms.query), ptx::largest_in_warp(norms.key)};
  if (ptx::lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = norms;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (const SquaredNorms& each : of_warps) {
      norms = {fmaxf(norms.query, each.query), fmaxf(norms.key, each.key)};
    }
    ptx::global_pointer<SquaredNorms>(params.norms_address)[blockIdx.x] = norms;
  }
}

}  // namespace b200_attn
