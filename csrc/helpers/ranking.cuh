// What the two kernels share that put costly work first.
//
// They sort by the octave of the cost alone, and keep the given order within an octave. That evens
// out the end almost as well as a full sort, and leaves the items of a head together for L2's sake.
// Each CTA places the elements of one octave, and each of its threads takes a run of adjacent ones.
#pragma once

#include "base.h"
#include "ptx/sync.cuh"

namespace b200_attn {

// Of a cost in key tiles. Work with none still visits one.
__device__ __forceinline__ int octave_of(int tiles) { return 31 - __clz(max(tiles, 1)); }

__device__ __forceinline__ int own_octave() { return static_cast<int>(blockIdx.x); }

// This thread's elements.
struct Run {
  __device__ __forceinline__ explicit Run(int count) {
    const int each = (count + kRankingThreads - 1) / kRankingThreads;
    begin = min(static_cast<int>(threadIdx.x) * each, count);
    end = min(begin + each, count);
  }

  int begin, end;
};

struct Scan {
  int before;  // of the threads before this one
  int total;
};

// Combines a number >= 0 from each thread. `combine` is a sum or a maximum. The whole CTA calls it.
template <class Combine>
__device__ __forceinline__ Scan scan_cta(int value, Combine combine) {
  constexpr int kWarps = kRankingThreads / kWarpSize;
  __shared__ int of_warps[kWarps];
  const int lane = ptx::lane_index();
  const int warp = ptx::warp_index();
  const auto scan_warp = [&](int own) {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int earlier = __shfl_up_sync(ptx::kAllLanes, own, step);
      if (lane >= step) own = combine(own, earlier);
    }
    return own;
  };

  const int up_to_lane = scan_warp(value);
  if (lane == kWarpSize - 1) of_warps[warp] = up_to_lane;
  __syncthreads();
  const int up_to_warp = scan_warp(lane < kWarps ? of_warps[lane] : 0);
  __syncthreads();  // the next scan overwrites of_warps

  const int earlier_lanes = __shfl_up_sync(ptx::kAllLanes, up_to_lane, 1);
  const int earlier_warps = __shfl_sync(ptx::kAllLanes, up_to_warp, max(warp - 1, 0));
  return {combine(lane > 0 ? earlier_lanes : 0, warp > 0 ? earlier_warps : 0),
          __shfl_sync(ptx::kAllLanes, up_to_warp, kWarpSize - 1)};
}

__device__ __forceinline__ Scan sum_cta(int value) {
  return scan_cta(value, [](int a, int b) { return a + b; });
}

// Finds where a thread's elements of the CTA's octave go, when each takes up some room.
class Placement {
 public:
  __device__ __forceinline__ void count(int octave, int room) {
    if (octave > own_octave()) costlier_ += room;
    if (octave == own_octave()) own_ += room;
  }

  // The room ahead of the first of them. The whole CTA calls it, once every element is counted.
  __device__ __forceinline__ int start() const {
    const int costlier = sum_cta(costlier_).total;
    return costlier + sum_cta(own_).before;
  }

 private:
  int costlier_ = 0;
  int own_ = 0;
};

}  // namespace b200_attn
