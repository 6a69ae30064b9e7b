// Quantises a tile of V to e4m3, with the mean and the scale of each channel, and transposes it, as
// Hopper's 8-bit products cannot.
#pragma once

#include "eight_bit/params.h"
#include "eight_bit/used_keys.cuh"
#include "ptx/math.cuh"

namespace b200_attn {

// A row for each channel, in chunks of 16 keys. The chunks of each are permuted, to spread the
// banks.
class TransposedTile {
 public:
  static constexpr int kRowChunks = kKeyTile / 16;
  static constexpr int kChunks = kEightBitHeadDim * kRowChunks;

  __device__ __forceinline__ uint4& chunk(int channel, int index) {
    return chunks_[channel][index ^ (channel / 4 % kRowChunks)];
  }

  // The i-th chunk that goes to global memory.
  __device__ __forceinline__ uint4& in_rows(int i) { return chunk(i / kRowChunks, i % kRowChunks); }

  // The same for two blocks, each with rows of 64 keys. TMA copies them under the 128-byte swizzle,
  // which leaves the 64-byte one if the rows 8 to 15 of every 16 have changed places in pairs.
  __device__ __forceinline__ uint4& in_blocks(int i) {
    constexpr int kHalfChunks = kRowChunks / 2;
    const int row = i / kHalfChunks % kEightBitHeadDim;
    return chunk(row ^ (row / 8 % 2), i / (kChunks / 2) * kHalfChunks + i % kHalfChunks);
  }

 private:
  uint4 chunks_[kEightBitHeadDim][kRowChunks];
};

// A warp takes 16 keys, and a thread four channels of them. With `interleaves_keys`, they go in the
// order in which a thread of the Hopper kernel holds its P: 0, 1, 8, 9, then 2, 3, 10, 11, and so
// on.
template <DataType kType>
__device__ __forceinline__ void quantise_values(const QuantiseParams& params, const RowTile& tile,
                                                int index, TransposedTile& transposed) {
  static_assert(kHelperThreads / kWarpSize == TransposedTile::kRowChunks);
  const int warp = ptx::warp_index();
  const int lane = ptx::lane_index();
  uint2 values[16];
  const uint32_t used = used_keys(params.used_in_v, tile, 16 * warp);
  uint32_t used_places = 0;
#pragma unroll
  for (int place = 0; place < 16; ++place) {
    const int interleaved = place / 4 * 2 + place % 4 / 2 * 8 + place % 2;
    const int key = params.interleaves_keys != 0 ? interleaved : place;
    values[place] = tile.row<uint2>(16 * warp + key)[lane];
    used_places |= (used >> key & 1) << place;
  }
  __syncthreads();  // the tile before has left `transposed`

  const Channel* channels = ptx::global_pointer<const Channel>(params.scales.v_address) +
                            int64_t{tile.flat_head} * kEightBitHeadDim;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const Channel channel = channels[4 * lane + c];
    const float inverse = ptx::rcp(channel.scale);
    float x[16];
#pragma unroll
    for (int place = 0; place < 16; ++place) {
      const float value = ptx::widen_half<kType>(c < 2 ? values[place].x : values[place].y, c % 2);
      // In halves, whose difference cannot overflow. e4m3 has no infinity, so one becomes a NaN.
      const float scaled = fmaf(value, 0.5F, -0.5F * channel.mean) * (2 * inverse);
      x[place] = (used_places >> place & 1) != 0 ? fmaf(value, 0.0F, scaled) : 0.0F;
    }
    transposed.chunk(4 * lane + c, warp) = {
        ptx::pack_e4m3(x[0], x[1], x[2], x[3]), ptx::pack_e4m3(x[4], x[5], x[6], x[7]),
        ptx::pack_e4m3(x[8], x[9], x[10], x[11]), ptx::pack_e4m3(x[12], x[13], x[14], x[15])};
  }
  __syncthreads();

  uint4* out =
      ptx::global_pointer<uint4>(params.v_address) + int64_t{index} * TransposedTile::kChunks;
  const int thread = warp * kWarpSize + ptx::fresh_lane_index();
#pragma unroll
  for (int first = 0; first < TransposedTile::kChunks; first += kHelperThreads) {
    const int i = first + thread;
    out[i] = params.by_blocks != 0 ? transposed.in_blocks(i) : transposed.in_rows(i);
  }
}

}  // namespace b200_attn
