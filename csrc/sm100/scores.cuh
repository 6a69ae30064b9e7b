// Brings one tile of a softmax thread's scores from tensor memory into its registers.
#pragma once

#include "sm100/storage.cuh"

namespace b200_attn::sm100 {

class ScoreLoader {
 public:
  using Scores = float[kKeyTile];
  static constexpr int kChunk = 32;  // keys in one load

  // `tmem` is the warp's own lanes.
  __device__ __forceinline__ ScoreLoader(TensorMemory tmem, int stage, ptx::Mbarrier& s_full)
      : address_(tmem.s(stage, 0)), s_full_(s_full) {}

  // Each tile takes one call of these two, or of wait().
  __device__ __forceinline__ void load(Scores& s) {
    wait();
    load_all(s);
  }

  __device__ __forceinline__ float load_with_maximum(Scores& s) {
    wait();
    float maximum = ptx::tcgen05_ld_max_x32(&s[0], address_);
#pragma unroll
    for (int key = kChunk; key < kKeyTile; key += kChunk) {
      maximum = fmaxf(maximum, ptx::tcgen05_ld_max_x32(&s[key], address_ + key));
    }
    return maximum;
  }

  __device__ __forceinline__ void wait() {
    acquire_tmem(s_full_, parity_);
    parity_ ^= 1;
    __syncwarp();
  }

  __device__ __forceinline__ void load_all(Scores& s) const {
#pragma unroll
    for (int key = 0; key < kKeyTile; key += kChunk) ptx::tcgen05_ld_x32(&s[key], address_ + key);
  }

  __device__ __forceinline__ uint32_t address() const { return address_; }

 private:
  uint32_t address_;  // of S
  ptx::Mbarrier& s_full_;
  uint32_t parity_ = 0;
};

}  // namespace b200_attn::sm100
