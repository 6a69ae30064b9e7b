// The second pass of an 8-bit call, over the blocks of V, K and Q. One wave of CTAs takes them in
// turn, so that a fork that needs none has only that wave to start.
#include "helpers/quantise_scores.cuh"
#include "helpers/quantise_values.cuh"
#include "helpers/tickets.cuh"

namespace b200_attn {
namespace {

constexpr int kCtasPerSm = quantise_ctas_per_sm(__CUDA_ARCH__ / 10);

struct Scratch {
  TransposedTile transposed;
  float means[kEightBitHeadDim];
  float of_warps[kHelperThreads / kWarpSize];
  bool flags[kKeyTile];
};

// The threads must meet before they read them.
__device__ __forceinline__ void fetch_means(const QuantiseParams& params, int batch, int k_head,
                                            Scratch& scratch) {
  if (threadIdx.x >= kEightBitHeadDim) return;
  const int64_t first = int64_t{batch * params.scales.k_heads + k_head} * kEightBitHeadDim;
  scratch.means[threadIdx.x] =
      ptx::global_pointer<const Channel>(params.k_channels_address)[first + threadIdx.x].mean;
}

template <DataType kType>
__device__ __forceinline__ void quantise_block(const QuantiseParams& params, int block_index,
                                               Scratch& scratch) {
  // The first pass has just read V, so its last tiles may still be in L2.
  int index = params.v.count - 1 - block_index;
  if (index >= 0) {
    const RowBlock tile = RowBlock::at(params.v, index);
    const UsedKeys used(params.use, tile, scratch.flags);
    quantise_values<kType>(params, tile, index, used, scratch.transposed);
  } else if (index += params.k.count; index >= 0) {
    const RowBlock tile = RowBlock::at(params.k, index);
    fetch_means(params, tile.batch, tile.head, scratch);
    const UsedKeys used(params.use, tile, scratch.flags);
    quantise_keys<kType>(params, tile, index, used, scratch.means, scratch.of_warps);
  } else {
    const RowBlock block = RowBlock::at(params.q, index + params.q.count);
    fetch_means(params, block.batch, params.k_group.divide(block.head), scratch);
    quantise_queries<kType>(params, block, scratch.means);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads, kCtasPerSm)
    quantise(const __grid_constant__ QuantiseParams params) {
  __shared__ Scratch scratch;
  ptx::follow_previous_kernel();
  if (eight_bits_lost(params.fork_tickets_address)) return;
  const int blocks = params.v.count + params.k.count + params.q.count;
#pragma unroll 1
  for (int i = static_cast<int>(blockIdx.x); i < blocks; i += static_cast<int>(gridDim.x)) {
    if (params.dtype == DataType::kBf16) {
      quantise_block<DataType::kBf16>(params, i, scratch);
    } else {
      quantise_block<DataType::kFp16>(params, i, scratch);
    }
    __syncthreads();  // the next block overwrites the scratch
  }
}

}  // namespace b200_attn
