// Has the driver encode a tensor map, and moves boxes through it with the kernels' TMA wrappers.
// `images` holds each box byte for byte as it lies in shared memory.
#include <cuda.h>

#include "ptx/tma.cuh"

namespace {

namespace ptx = b200_attn::ptx;
using b200_attn::TensorMap;

constexpr int kThreads = 128;
constexpr int kRank = 5;
static_assert(sizeof(ptx::BoxOrigin) == kRank * sizeof(int));
constexpr int kMaxBoxBytes = 32 * 1024;

__global__ void move(const __grid_constant__ TensorMap map, const ptx::BoxOrigin* origins,
                     uint4* images, int box_bytes, bool store) {
  __shared__ alignas(1024) uint4 box[kMaxBoxBytes / sizeof(uint4)];
  __shared__ ptx::Mbarrier full;
  const int words = box_bytes / sizeof(uint4);
  uint4* image = images + blockIdx.x * words;

  // Ahead of a load this is the caller's poison, so that a box left part filled shows.
  for (int i = threadIdx.x; i < words; i += kThreads) box[i] = image[i];
  if (threadIdx.x == 0) {
    full.init(1);
    ptx::fence_mbarrier_init();
  }
  ptx::fence_proxy_async();
  __syncthreads();

  if (store) {
    if (threadIdx.x != 0) return;
    ptx::tma_store(map, origins[blockIdx.x], ptx::shared_address(box));
    ptx::bulk_commit_group();
    ptx::bulk_wait_all();
  } else {
    if (threadIdx.x == 0) {
      full.arrive_expect_tx(box_bytes);
      ptx::tma_load(ptx::shared_address(box), map, origins[blockIdx.x], full);
    }
    full.wait(0);
    for (int i = threadIdx.x; i < words; i += kThreads) image[i] = box[i];
  }
}

}  // namespace

// For a map of 16-bit elements, with the 128-byte swizzle and 256-byte L2 promotion.
extern "C" int move_boxes(void* address, const uint64_t* sizes, const uint64_t* stride_bytes,
                          const uint32_t* box, const ptx::BoxOrigin* origins, int count,
                          uint4* images, bool store) {
  int box_bytes = b200_attn::kElementBytes;
  for (int dim = 0; dim < kRank; ++dim) box_bytes *= box[dim];
  if (box_bytes > kMaxBoxBytes) return cudaErrorInvalidValue;

  void* encode = nullptr;
  const cudaError_t found =
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  if (found != cudaSuccess) return found;
  alignas(CUtensorMap) TensorMap map;
  const uint32_t element_strides[kRank] = {1, 1, 1, 1, 1};
  const CUresult encoded = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, address, sizes,
      stride_bytes, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (encoded != CUDA_SUCCESS) return encoded;

  move<<<count, kThreads>>>(map, origins, images, box_bytes, store);
  const cudaError_t launched = cudaGetLastError();
  return launched != cudaSuccess ? launched : cudaDeviceSynchronize();
}
