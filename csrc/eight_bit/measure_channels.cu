// The first pass of an 8-bit call: the ChannelRanges of K and V, with a CTA for each run of tiles.
#include "eight_bit/params.h"
#include "eight_bit/used_keys.cuh"
#include "helpers/tickets.cuh"
#include "ptx/math.cuh"

namespace b200_attn {
namespace {

constexpr int kOwnChannels = 8;
constexpr int kRowLanes = kEightBitHeadDim / kOwnChannels;
constexpr int kRowStep = kHelperThreads / kRowLanes;

// Of one thread's channels and rows.
struct Ranges {
  float sum[kOwnChannels], lowest[kOwnChannels], highest[kOwnChannels];

  __device__ __forceinline__ Ranges() {
#pragma unroll
    for (int c = 0; c < kOwnChannels; ++c) {
      sum[c] = 0.0F;
      lowest[c] = ptx::kInfinity;
      highest[c] = -ptx::kInfinity;
    }
  }

  // What is not finite reaches the output by itself, and must not take its whole head with it.
  template <DataType kType>
  __device__ __forceinline__ void see(uint4 chunk) {
    const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int c = 0; c < kOwnChannels; ++c) {
      const float x = ptx::widen_half<kType>(words[c / 2], c % 2);
      if (isfinite(x)) {
        sum[c] = fmaf(x, ChannelRange::kSumScale, sum[c]);
        lowest[c] = fminf(lowest[c], x);
        highest[c] = fmaxf(highest[c], x);
      }
    }
  }
};

// Returns how many of the tile's keys are used.
template <DataType kType>
__device__ __forceinline__ int see_tile(Ranges& ranges, const RowTile& tile, const KeyBits& used) {
  static_assert(2 * kRowStep == 32, "a thread has two keys of each word");
  const int first = static_cast<int>(threadIdx.x) / kRowLanes;
  uint32_t own_bits = 0;
  int count = 0;
#pragma unroll
  for (int word = 0; word < kKeyTile / 32; ++word) {
    const uint32_t bits = used_keys(used, tile, 32 * word);
    own_bits |= ((bits >> first & 1) | (bits >> first >> kRowStep & 1) << 1) << 2 * word;
    count += __popc(bits);
  }
  uint4 chunks[kKeyTile / kRowStep];
#pragma unroll
  for (int i = 0; i < kKeyTile / kRowStep; ++i) {
    chunks[i] = tile.row<uint4>(first + i * kRowStep)[threadIdx.x % kRowLanes];
  }
#pragma unroll
  for (int i = 0; i < kKeyTile / kRowStep; ++i) {
    if ((own_bits >> i & 1) != 0) ranges.see<kType>(chunks[i]);
  }
  return count;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads, kMeasureCtasPerSm)
    measure_channels(const __grid_constant__ ChannelParams params) {
  __shared__ float parts[3][kRowStep][kEightBitHeadDim];
  const int head = params.runs.divide(static_cast<int>(blockIdx.x));
  const int first_tile =
      (static_cast<int>(blockIdx.x) - head * params.runs.value) * params.run_tiles;
  const bool is_key = head < params.k_heads;
  const RowTiles& tensor = is_key ? params.k : params.v;
  const KeyBits& used = is_key ? params.used_in_k : params.used_in_v;

  ptx::follow_previous_kernel();
  if (eight_bits_lost(params.dual_tickets_address)) return;
  Ranges ranges;
  int keys = 0;
#pragma unroll 1
  for (int i = first_tile; i < min(first_tile + params.run_tiles, tensor.tiles.value); ++i) {
    const RowTile tile(tensor, is_key ? head : head - params.k_heads, i);
    keys += params.dtype == DataType::kBf16 ? see_tile<DataType::kBf16>(ranges, tile, used)
                                            : see_tile<DataType::kFp16>(ranges, tile, used);
  }

#pragma unroll
  for (int c = 0; c < kOwnChannels; ++c) {
    const int channel = threadIdx.x % kRowLanes * kOwnChannels + c;
    parts[0][threadIdx.x / kRowLanes][channel] = ranges.sum[c];
    parts[1][threadIdx.x / kRowLanes][channel] = ranges.lowest[c];
    parts[2][threadIdx.x / kRowLanes][channel] = ranges.highest[c];
  }
  __syncthreads();
  if (threadIdx.x >= kEightBitHeadDim) return;
  ChannelRange range{0.0F, ptx::kInfinity, -ptx::kInfinity, static_cast<float>(keys)};
#pragma unroll
  for (int part = 0; part < kRowStep; ++part) {
    range.sum += parts[0][part][threadIdx.x];
    range.lowest = fminf(range.lowest, parts[1][part][threadIdx.x]);
    range.highest = fmaxf(range.highest, parts[2][part][threadIdx.x]);
  }
  ptx::global_pointer<ChannelRange>(
      params.ranges_address)[int64_t{blockIdx.x} * kEightBitHeadDim + threadIdx.x] = range;
}

}  // namespace b200_attn
