// The second pass of an 8-bit call, over the tiles of V, K and Q. One wave of CTAs takes them in
// turn, so that a dual call that needs none has only that wave to start.
#include "eight_bit/quantise_scores.cuh"
#include "eight_bit/quantise_values.cuh"
#include "helpers/tickets.cuh"

namespace b200_attn {
namespace {

constexpr int kCtasPerSm = quantise_ctas_per_sm(__CUDA_ARCH__ / 10);

struct Scratch {
  TransposedTile transposed;
  float means[kEightBitHeadDim];
  OfWarps of_warps;
};

// The threads must meet before they read them.
__device__ __forceinline__ void fetch_means(const QuantiseParams& params, int batch, int k_head,
                                            Scratch& scratch) {
  if (threadIdx.x >= kEightBitHeadDim) return;
  const int64_t first = int64_t{batch * params.scales.k_heads + k_head} * kEightBitHeadDim;
  scratch.means[threadIdx.x] =
      ptx::global_pointer<const Channel>(params.k_channels_address)[first + threadIdx.x].mean;
}

// V, K and Q each have a loop of their own. In one loop, what the compiler works out ahead for all
// three would not fit in the registers.
template <DataType kType>
__device__ __forceinline__ void quantise_tiles(const QuantiseParams& params, Scratch& scratch) {
  int next = static_cast<int>(blockIdx.x);
  const auto for_own_tiles = [&](const RowTiles& tensor, auto quantise_tile) {
#pragma unroll 1
    for (; next < tensor.count; next += static_cast<int>(gridDim.x)) {
      // The first pass has just read V, so its last tiles may still be in L2.
      const int index = tensor.count - 1 - next;
      quantise_tile(RowTile::at(tensor, index), index);
    }
    next -= tensor.count;
  };
  for_own_tiles(params.v, [&](const RowTile& tile, int index) {
    quantise_values<kType>(params, tile, index, scratch.transposed);
  });
  for_own_tiles(params.k, [&](const RowTile& tile, int index) {
    fetch_means(params, tile.batch, tile.head, scratch);
    quantise_keys<kType>(params, tile, index, scratch.means, scratch.of_warps);
  });
  for_own_tiles(params.q, [&](const RowTile& tile, int /*index*/) {
    fetch_means(params, tile.batch, params.k_group.divide(tile.head), scratch);
    quantise_queries<kType>(params, tile, scratch.means);
    __syncthreads();  // for the next tile's means. K and V meet often enough by themselves.
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads, kCtasPerSm)
    quantise(const __grid_constant__ QuantiseParams params) {
  __shared__ Scratch scratch;
  ptx::follow_previous_kernel();
  if (eight_bits_lost(params.dual_tickets_address)) return;
  if (params.dtype == DataType::kBf16) {
    quantise_tiles<DataType::kBf16>(params, scratch);
  } else {
    quantise_tiles<DataType::kFp16>(params, scratch);
  }
}

}  // namespace b200_attn
