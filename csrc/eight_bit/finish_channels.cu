// Joins a head's ChannelRanges into its Channels, always in the same order, a thread to a channel.
#include "common/traits.h"
#include "eight_bit/params.h"
#include "helpers/tickets.cuh"
#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace b200_attn {
namespace {

// e4m3's error is a share of a value's size, and a row may weigh any few of the values. So V loses
// only as much of its mean as leaves each value no further from zero than it was. That is nothing,
// unless they all have one sign.
__device__ __forceinline__ float safe_centre(float mean, const ChannelRange& range) {
  return fmaxf(fminf(mean, 2 * fmaxf(range.lowest, 0.0F)), 2 * fminf(range.highest, 0.0F));
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kEightBitHeadDim)
    finish_channels(const __grid_constant__ ChannelParams params) {
  // That of a constant channel. Its inverse is finite.
  constexpr float kSmallestScale = 0x1p-126F;
  constexpr float kPerStep = 1 / Element<DataType::kE4m3>::kLargest;
  const int64_t first = int64_t{blockIdx.x} * kEightBitHeadDim;
  const ChannelRange* ranges = ptx::global_pointer<const ChannelRange>(params.ranges_address) +
                               first * params.runs.value + threadIdx.x;

  ptx::follow_previous_kernel();
  if (eight_bits_lost(params.dual_tickets_address)) return;
  ChannelRange all{0.0F, ptx::kInfinity, -ptx::kInfinity, 0.0F};
#pragma unroll 16
  for (int run = 0; run < params.runs.value; ++run) {
    const ChannelRange range = ranges[run * kEightBitHeadDim];
    all = {all.sum + range.sum, fminf(all.lowest, range.lowest), fmaxf(all.highest, range.highest),
           all.keys + range.keys};
  }

  Channel channel{kSmallestScale, 0.0F};
  if (all.lowest <= all.highest) {
    // Any mean is right, and the clamp makes that of a constant channel exact.
    const float mean = all.sum * ptx::rcp(all.keys) * (1 / ChannelRange::kSumScale);
    const bool is_value = static_cast<int>(blockIdx.x) >= params.k_heads;
    channel.mean = fminf(fmaxf(mean, all.lowest), all.highest);
    if (is_value) channel.mean = safe_centre(channel.mean, all);
    const float centre = channel.mean * kPerStep;
    channel.scale = fmaxf(fmaxf(all.highest * kPerStep - centre, centre - all.lowest * kPerStep),
                          kSmallestScale);
  }
  ptx::global_pointer<Channel>(params.channels_address)[first + threadIdx.x] = channel;
}

}  // namespace b200_attn
