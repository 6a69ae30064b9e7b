// Quantises a tile of Q or K to INT8, with a scale for each row of Q, and one for each tile of K
// or each of its two blocks.
//
// K first loses its mean, which moves all the scores of a row alike. Both are then rotated, which
// leaves their products as they are, but spreads a large channel over all the others.
#pragma once

#include "eight_bit/params.h"
#include "eight_bit/used_keys.cuh"
#include "ptx/math.cuh"

namespace b200_attn {

// A quarter of a row. Four adjacent lanes have the whole, each with every fourth chunk of 16 bytes.
class RowQuarter {
 public:
  static constexpr int kLanes = 4;
  static constexpr int kValues = kEightBitHeadDim / kLanes;
  static constexpr int kChunks = kValues / 8;
  static constexpr int kRowStep = kHelperThreads / kLanes;
  static constexpr int kRows = RowTiles::kRows / kRowStep;  // for each thread

  static __device__ __forceinline__ int row(int r) { return threadIdx.x / kLanes + r * kRowStep; }
  static __device__ __forceinline__ int channel(int i) {
    return (i / 8 * kLanes + threadIdx.x % kLanes) * 8 + i % 8;
  }

  template <DataType kType>
  __device__ __forceinline__ void load(const RowTile& tile, int r) {
#pragma unroll
    for (int first = 0; first < kValues; first += 8) {
      const uint4 chunk = tile.row<uint4>(row(r))[channel(first) / 8];
      const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) x[first + i] = ptx::widen_half<kType>(words[i / 2], i % 2);
    }
  }

  // Multiplies the row by fixed signs and then by a Hadamard matrix, and so its length by the root
  // of 128. The signs keep a constant row from ending up in one channel.
  __device__ __forceinline__ void rotate() {
    constexpr uint32_t kSigns = 0x4b3e9a27;
#pragma unroll
    for (int i = 0; i < kValues; ++i) x[i] = (kSigns >> i & 1) != 0 ? -x[i] : x[i];
#pragma unroll
    for (int step = 1; step < kValues; step *= 2) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if ((i & step) != 0) continue;
        const float difference = x[i] - x[i + step];
        x[i] += x[i + step];
        x[i + step] = difference;
      }
    }
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
      const float sign = (threadIdx.x & step) != 0 ? -1.0F : 1.0F;
#pragma unroll
      for (float& value : x)
        value = fmaf(value, sign, __shfl_xor_sync(ptx::kAllLanes, value, step));
    }
  }

  // Of the rotated values, or +inf if the row is not finite. Each of them depends on the whole row.
  __device__ __forceinline__ float largest() const {
    float found = isnan(x[0]) ? ptx::kInfinity : kSmallest;
#pragma unroll
    for (const float value : x) found = fmaxf(found, fabsf(value));
    return found;
  }

  // The channels come out in another order, which is the same for Q and K.
  __device__ __forceinline__ void store(uint64_t row_address, float largest) const {
    const float inverse = kLargestInteger * ptx::rcp(largest);
#pragma unroll
    for (int first = 0; first < kValues; first += 16) {
      uint32_t words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const float* four = &x[first + 4 * w];
        words[w] = ptx::pack_bytes<true>(four[0] * inverse, four[1] * inverse, four[2] * inverse,
                                         four[3] * inverse);
      }
      ptx::global_pointer<uint4>(row_address)[first / 16 * kLanes + threadIdx.x % kLanes] = {
          words[0], words[1], words[2], words[3]};
    }
  }

  // What a step of 1 stands for. It is NaN if `largest` is +inf.
  static __device__ __forceinline__ float scale_of(float largest) {
    return fmaf(largest, 0.0F, largest * (1 / kLargestInteger));
  }

  float x[kValues];

 private:
  static constexpr float kLargestInteger = 127.0F;
  static constexpr float kSmallest = 0x1p-118F;  // so that a row of zeros has a finite inverse
};

// `means` are those of the head's channels of K, in shared memory.
template <DataType kType>
__device__ __forceinline__ void quantise_queries(const QuantiseParams& params, const RowTile& tile,
                                                 const float* means) {
  RowQuarter rows[RowQuarter::kRows];
#pragma unroll
  for (int r = 0; r < RowQuarter::kRows; ++r) rows[r].load<kType>(tile, r);
  __syncthreads();  // for the means

#pragma unroll
  for (int r = 0; r < RowQuarter::kRows; ++r) {
    RowQuarter& quarter = rows[r];
    float with_mean = 0.0F;
#pragma unroll
    for (int i = 0; i < RowQuarter::kValues; ++i) {
      with_mean = fmaf(quarter.x[i], means[RowQuarter::channel(i)], with_mean);
    }
    quarter.rotate();
    float largest = quarter.largest();
#pragma unroll
    for (int step = 1; step < RowQuarter::kLanes; step *= 2) {
      with_mean += __shfl_xor_sync(ptx::kAllLanes, with_mean, step);
      largest = fmaxf(largest, __shfl_xor_sync(ptx::kAllLanes, largest, step));
    }
    if (!tile.has_row(RowQuarter::row(r))) continue;
    const int64_t row =
        int64_t{tile.flat_head} * params.q.rows + tile.first_row + RowQuarter::row(r);
    quarter.store(params.q_address + row * kEightBitHeadDim, largest);
    if (threadIdx.x % RowQuarter::kLanes == 0) {
      // The two rotations have multiplied each product by the head size.
      const float base2 = params.log_scale.base2;
      ptx::global_pointer<QueryScale>(params.scales.q_address)[row] = {
          RowQuarter::scale_of(largest) * (base2 / kEightBitHeadDim), with_mean * (base2 / 2)};
    }
  }
}

using OfWarps = float[RowQuarter::kRows][kHelperThreads / kWarpSize];

// `index` counts the tiles of every head. `of_warps` is room in shared memory.
template <DataType kType>
__device__ __forceinline__ void quantise_keys(const QuantiseParams& params, const RowTile& tile,
                                              int index, const float* means, OfWarps& of_warps) {
  static_assert(RowQuarter::kRowStep == kBlockUnit, "a thread has a row of each block");
  RowQuarter rows[RowQuarter::kRows];
  bool is_used[RowQuarter::kRows];
#pragma unroll
  for (int r = 0; r < RowQuarter::kRows; ++r) {
    rows[r].load<kType>(tile, r);
    is_used[r] = (used_keys(params.used_in_k, tile, RowQuarter::row(r)) & 1) != 0;
  }
  __syncthreads();  // for the means

#pragma unroll
  for (int r = 0; r < RowQuarter::kRows; ++r) {
#pragma unroll
    for (int i = 0; i < RowQuarter::kValues; ++i) {
      rows[r].x[i] = is_used[r] ? rows[r].x[i] - means[RowQuarter::channel(i)] : 0.0F;
    }
    rows[r].rotate();
    const float largest = ptx::largest_in_warp(rows[r].largest());
    if (ptx::lane_index() == 0) of_warps[r][threadIdx.x / kWarpSize] = largest;
  }
  __syncthreads();
  float largest[RowQuarter::kRows] = {};
#pragma unroll
  for (int r = 0; r < RowQuarter::kRows; ++r) {
#pragma unroll
    for (const float of_warp : of_warps[r]) largest[r] = fmaxf(largest[r], of_warp);
  }
  if (params.by_blocks == 0) largest[0] = largest[1] = fmaxf(largest[0], largest[1]);

#pragma unroll
  for (int r = 0; r < RowQuarter::kRows; ++r) {
    const int64_t row =
        int64_t{tile.flat_head} * params.k.rows + tile.first_row + RowQuarter::row(r);
    if (tile.has_row(RowQuarter::row(r)))
      rows[r].store(params.k_address + row * kEightBitHeadDim, largest[r]);
  }
  if (threadIdx.x != 0) return;
  const float2 scales{RowQuarter::scale_of(largest[0]), RowQuarter::scale_of(largest[1])};
  if (params.by_blocks != 0) {
    ptx::global_pointer<float2>(params.scales.k_address)[index] = scales;
  } else {
    ptx::global_pointer<float>(params.scales.k_address)[index] = scales.x;
  }
}

}  // namespace b200_attn
