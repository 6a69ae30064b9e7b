// Sol-Attn's second pass: the Spread of each channel of K's means, with a CTA for each head.
#include "sparse/means.cuh"

namespace b200_attn {
namespace {

constexpr int kOwnChannels = KeyMeans::kChunkChannels;
constexpr int kBlockStep = kSpreadThreads / KeyMeans::kChunks;

struct Scratch {
  float parts[kBlockStep][kSolHeadDim];
  int counts[kBlockStep];
  float means[kSolHeadDim];
};

// The mean of `term(x, c)` over the blocks that have a key, where x is this thread's channel c.
// Thread d gets that of channel d. The whole CTA calls it.
template <DataType kType, class Term>
__device__ __forceinline__ float mean_of(const KeyMeans& keys, int blocks, Scratch& scratch,
                                         Term term) {
  const int chunk = threadIdx.x % KeyMeans::kChunks;
  const int part = threadIdx.x / KeyMeans::kChunks;
  float sums[kOwnChannels] = {};
  int count = 0;
#pragma unroll 4
  for (int block = part; block < blocks; block += kBlockStep) {
    float x[kOwnChannels];
    keys.load<kType>(x, block, chunk);
    const bool counts = keys.has_keys(block);
    count += counts ? 1 : 0;
#pragma unroll
    for (int c = 0; c < kOwnChannels; ++c) sums[c] += counts ? term(x[c], c) : 0.0F;
  }
#pragma unroll
  for (int c = 0; c < kOwnChannels; ++c) scratch.parts[part][chunk * kOwnChannels + c] = sums[c];
  if (chunk == 0) scratch.counts[part] = count;
  __syncthreads();
  if (threadIdx.x >= kSolHeadDim) return 0.0F;

  float sum = 0.0F;
  count = 0;
#pragma unroll 16
  for (int each = 0; each < kBlockStep; ++each) {
    sum += scratch.parts[each][threadIdx.x];
    count += scratch.counts[each];
  }
  return sum * ptx::rcp(static_cast<float>(max(count, 1)));
}

template <DataType kType>
__device__ __forceinline__ void measure(const RouteParams& params, Scratch& scratch) {
  const int batch = params.k_heads.divide(static_cast<int>(blockIdx.x));
  const KeyMeans keys(params, batch, static_cast<int>(blockIdx.x) - batch * params.k_heads.value);
  const int blocks = params.means.blocks;

  const float mean = mean_of<kType>(keys, blocks, scratch, [](float x, int /*c*/) { return x; });
  if (threadIdx.x < kSolHeadDim) scratch.means[threadIdx.x] = mean;
  __syncthreads();
  const float* means = scratch.means + threadIdx.x % KeyMeans::kChunks * kOwnChannels;
  const float variance = mean_of<kType>(
      keys, blocks, scratch, [&](float x, int c) { return (x - means[c]) * (x - means[c]); });
  if (threadIdx.x >= kSolHeadDim) return;
  ptx::global_pointer<Spread>(
      params.spreads_address)[int64_t{keys.flat_head} * kSolHeadDim + threadIdx.x] = {mean,
                                                                                      variance};
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kSpreadThreads, 1)
    measure_blocks(const __grid_constant__ RouteParams params) {
  __shared__ Scratch scratch;
  ptx::follow_previous_kernel();
  if (params.means.dtype == DataType::kBf16) {
    measure<DataType::kBf16>(params, scratch);
  } else {
    measure<DataType::kFp16>(params, scratch);
  }
}

}  // namespace b200_attn
