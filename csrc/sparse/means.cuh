// Reads the means of one head's blocks of K.
#pragma once

#include "ptx/math.cuh"
#include "ptx/sync.cuh"
#include "sparse/params.h"

namespace b200_attn {

class KeyMeans {
 public:
  static constexpr int kChunkChannels = 8;
  static constexpr int kChunks = kSolHeadDim / kChunkChannels;

  __device__ __forceinline__ KeyMeans(const RouteParams& params, int batch, int k_head)
      : flat_head(batch * params.k_heads.value + k_head),
        chunks_(ptx::global_pointer<const uint4>(params.means.k_address) +
                int64_t{flat_head} * params.means.blocks * kChunks),
        bits_(ptx::global_pointer<const uint2>(params.key_bits.address) +
              params.key_bits.row_offset(batch, k_head, 0)) {}

  __device__ __forceinline__ bool has_keys(int block) const {
    const uint2 bits = bits_[block];
    return (bits.x | bits.y) != 0;
  }

  template <DataType kType>
  __device__ __forceinline__ void load(float (&x)[kChunkChannels], int block, int chunk) const {
    const uint4 data = chunks_[block * kChunks + chunk];
    const uint32_t words[] = {data.x, data.y, data.z, data.w};
#pragma unroll
    for (int c = 0; c < kChunkChannels; ++c) x[c] = ptx::widen_half<kType>(words[c / 2], c % 2);
  }

  const int flat_head;

 private:
  const uint4* chunks_;
  const uint2* bits_;
};

}  // namespace b200_attn
