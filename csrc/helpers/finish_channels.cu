// Joins a head's ChannelRanges into its Channels, always in the same order, a thread to a channel.
#include "common/traits.h"
#include "helpers/tickets.cuh"
#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace b200_attn {

extern "C" __global__ void __launch_bounds__(kEightBitHeadDim)
    finish_channels(const __grid_constant__ ChannelParams params) {
  // That of a constant channel. Its inverse is finite.
  constexpr float kSmallestScale = 0x1p-126F;
  constexpr float kPerStep = 1 / Element<DataType::kE4m3>::kLargest;
  // Of a channel's largest magnitude. 16-bit values lie on a grid, so they round with a bias, which
  // cancels between the two signs unless they are shifted. Values with such a mean average to
  // almost nothing, and the bias would be most of the output's error.
  constexpr float kNegligibleMean = 1.0F / 16;
  const int64_t first = int64_t{blockIdx.x} * kEightBitHeadDim;
  const ChannelRange* ranges = ptx::global_pointer<const ChannelRange>(params.ranges_address) +
                               first * params.runs.value + threadIdx.x;

  ptx::follow_previous_kernel();
  if (eight_bits_lost(params.fork_tickets_address)) return;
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
    if (!is_value || fabsf(mean) > kNegligibleMean * fmaxf(all.highest, -all.lowest)) {
      channel.mean = fminf(fmaxf(mean, all.lowest), all.highest);
    }
    const float centre = channel.mean * kPerStep;
    channel.scale = fmaxf(fmaxf(all.highest * kPerStep - centre, centre - all.lowest * kPerStep),
                          kSmallestScale);
  }
  ptx::global_pointer<Channel>(params.channels_address)[first + threadIdx.x] = channel;
}

}  // namespace b200_attn
