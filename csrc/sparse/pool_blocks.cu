// Sol-Attn's first pass: the BlockMeans of Q, K and V, with a warp for each block. A masked key
// enters no mean, and a block with no key gets zeros.
#include "helpers/row_tiles.cuh"
#include "masks/key_bits.cuh"
#include "ptx/math.cuh"
#include "sparse/params.h"

namespace b200_attn {
namespace {

constexpr int kOwnChannels = 8;
constexpr int kRowLanes = kSolHeadDim / kOwnChannels;
constexpr int kRowStep = kWarpSize / kRowLanes;
constexpr int kLoadsInFlight = 16;
static_assert(kRowStep == 2 && kRowStep * kLoadsInFlight == 32, "a round takes one word of bits");

// Of this lane's channels, over the marked ones of the 64 rows from `first_row` on.
template <DataType kType>
__device__ __forceinline__ void find_means(float (&means)[kOwnChannels], const RowTile& tile,
                                           int first_row, const KeyBits& key_bits, int length) {
  const int own_row = ptx::lane_index() / kRowLanes;
  int count = 0;
#pragma unroll 1
  for (int first = first_row; first < first_row + kBlockUnit; first += 32) {
    uint4 chunks[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      chunks[i] = tile.row<uint4>(first + own_row + i * kRowStep)[ptx::lane_index() % kRowLanes];
    }
    const uint32_t marked =
        marked_keys(key_bits, tile.batch, tile.head, tile.first_row + first, length);
    count += __popc(marked);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if ((marked >> own_row >> i * kRowStep & 1) == 0) continue;
      const uint32_t words[] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
#pragma unroll
      for (int c = 0; c < kOwnChannels; ++c) {  // in sixty-fourths, whose sum cannot overflow
        means[c] = fmaf(ptx::widen_half<kType>(words[c / 2], c % 2), 1.0F / kBlockUnit, means[c]);
      }
    }
  }
  const float factor = kBlockUnit * ptx::rcp(static_cast<float>(max(count, 1)));
#pragma unroll
  for (float& mean : means)
    mean = (mean + __shfl_xor_sync(ptx::kAllLanes, mean, kRowLanes)) * factor;
}

template <DataType kType>
__device__ __forceinline__ void pool(const PoolParams& params, int index, int half) {
  const bool is_query = index < params.q.count;
  const bool is_value = index >= params.q.count + params.k.count;
  const RowTiles& tensor = is_query ? params.q : (is_value ? params.v : params.k);
  index -= (is_query ? 0 : params.q.count) + (is_value ? params.k.count : 0);
  const RowTile tile = RowTile::at(tensor, index);
  if (index >= tensor.count || !tile.has_row(half * kBlockUnit)) return;

  float means[kOwnChannels] = {};
  find_means<kType>(means, tile, half * kBlockUnit, is_query ? KeyBits{} : params.key_bits,
                    tensor.rows);
  if (ptx::lane_index() >= kRowLanes) return;
  const BlockMeans& out = params.means;
  const int64_t block = int64_t{tile.flat_head} * out.blocks + tile.first_row / kBlockUnit + half;
  const int64_t chunk = block * kRowLanes + ptx::lane_index();
  if (is_query) {
    float4* target = ptx::global_pointer<float4>(out.q_address) + 2 * chunk;
    target[0] = {means[0], means[1], means[2], means[3]};
    target[1] = {means[4], means[5], means[6], means[7]};
  } else {
    ptx::global_pointer<uint4>(is_value ? out.v_address : out.k_address)[chunk] = {
        ptx::pack<kType>(means[0], means[1]), ptx::pack<kType>(means[2], means[3]),
        ptx::pack<kType>(means[4], means[5]), ptx::pack<kType>(means[6], means[7])};
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads, 2)
    pool_blocks(const __grid_constant__ PoolParams params) {
  const int block = static_cast<int>(blockIdx.x) * (kHelperThreads / kWarpSize) + ptx::warp_index();
  ptx::follow_previous_kernel();
  if (params.means.dtype == DataType::kBf16) {
    pool<DataType::kBf16>(params, block / kHalves, block % kHalves);
  } else {
    pool<DataType::kFp16>(params, block / kHalves, block % kHalves);
  }
}

}  // namespace b200_attn
