// Moves a warp's 32 rows of one stage's O between tensor memory and registers, a row to a thread.
#pragma once

#include "ptx/math.cuh"
#include "sm100/storage.cuh"

namespace b200_attn::sm100 {

// `tmem` is the warp's own lanes.
template <int kChunk>
__device__ __forceinline__ void load_scaled_o(float (&o)[kChunk], TensorMemory tmem, int stage,
                                              int feature, float factor) {
  if constexpr (kChunk == 32) {
    ptx::tcgen05_ld_x32(o, tmem.o(stage, feature));
  } else {
    ptx::tcgen05_ld_x16(o, tmem.o(stage, feature));
  }
  ptx::tcgen05_wait_ld();
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    const float2 pair = ptx::mul({o[i], o[i + 1]}, ptx::both(factor));
    o[i] = pair.x;
    o[i + 1] = pair.y;
  }
}

template <int kHeadDim, int kChunk>
__device__ __forceinline__ void rescale_o(TensorMemory tmem, int stage, float factor) {
#pragma unroll 1
  for (int feature = 0; feature < kHeadDim; feature += kChunk) {
    float o[kChunk];
    load_scaled_o(o, tmem, stage, feature, factor);
#pragma unroll
    for (int first = 0; first < kChunk; first += 16) {
      uint32_t bits[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) bits[i] = __float_as_uint(o[first + i]);
      ptx::tcgen05_st_x16(tmem.o(stage, feature + first), bits);
    }
    ptx::tcgen05_wait_st();  // before the next chunk overwrites the registers being stored
  }
}

}  // namespace b200_attn::sm100
