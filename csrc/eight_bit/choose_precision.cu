// Decides a dual call: 8 bits if the masks keep enough tiles to pay for quantising, and else exact.
//
// Both attention kernels are launched. The one that loses finds its tickets spent, and so has no
// work. The passes that quantise look at the 8-bit kernel's tickets too.
#include "eight_bit/params.h"
#include "helpers/ranking.cuh"

namespace b200_attn {
namespace {

// Over all rows of the index. The whole CTA calls it.
__device__ __forceinline__ int kept_tiles(const DualParams& params) {
  constexpr int kLoadsInFlight = 16;
  const int* of_rows = ptx::global_pointer<const int>(params.kept_address);
  const auto rows = static_cast<uint32_t>(params.rows);
  int kept = 0;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < rows; first += kLoadsInFlight * kRankingThreads) {
    int counts[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t row = first + i * kRankingThreads;
      counts[i] = row < rows ? of_rows[row] : 0;
    }
#pragma unroll
    for (const int count : counts) kept += count;
  }
  return sum_cta(kept).total;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kRankingThreads)
    choose_precision(const __grid_constant__ DualParams params) {
  ptx::follow_previous_kernel();
  const bool pays = kept_tiles(params) >= params.least_tiles;
  if (threadIdx.x != 0) return;

  *ptx::global_pointer<int>(params.eight_bit_tickets_address) = pays ? 0 : params.jobs;
  *ptx::global_pointer<int>(params.exact_tickets_address) = pays ? params.jobs : 0;
}

}  // namespace b200_attn
