// Lets warpgroups take turns. On Hopper they issue wgmmas so, which puts one's softmax under the
// other's products (FlashAttention-3's ping-pong).
#pragma once

#include "base.h"
#include "ptx/sync.cuh"

namespace b200_attn {

// Named barrier 1 + w admits warpgroup w.
template <int kGroups>
class Baton {
 public:
  __device__ __forceinline__ explicit Baton(int warpgroup) : warpgroup_(warpgroup) {}

  __device__ __forceinline__ void open() const {
    if (warpgroup_ == kGroups - 1) pass();
  }
  __device__ __forceinline__ void take() const { ptx::bar_sync(1 + warpgroup_, kThreads); }
  __device__ __forceinline__ void pass() const {
    ptx::bar_arrive(warpgroup_ == kGroups - 1 ? 1 : 2 + warpgroup_, kThreads);
  }
  __device__ __forceinline__ void close() const {
    if (warpgroup_ == 0) take();
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupSize;
  int warpgroup_;
};

}  // namespace b200_attn
