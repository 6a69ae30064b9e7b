// The Blackwell kernel, which docs/blackwell.md explains. The build compiles this file once for
// each variant.
//
// One persistent CTA runs on each SM. It works on two tiles of 128 query rows, the stages, half a
// step apart, so that one's softmax runs under the other's products:
//
//   tensor cores   | PV0(i-1) QK0(i) | PV1(i-1) QK1(i) | PV0(i) QK0(i+1) | PV1(i) QK1(i+1) |
//   softmax 0                        | S0(i) -> P0(i)     |              | S0(i+1) -> P0(i+1)
//   softmax 1                                          | S1(i) -> P1(i)     |
#include "common/load.cuh"
#include "common/scheduler.cuh"
#include "eight_bit/sm100_softmax.cuh"
#include "sm100/correction.cuh"
#include "sm100/mma.cuh"
#include "sm100/softmax.cuh"
#include "sm100/storage.cuh"
#include "sparse/sm100_loader.cuh"

namespace b200_attn::sm100 {

#ifdef __CUDA_ARCH_FEAT_SM103_ALL
inline constexpr bool kIsSm103 = true;
#else
inline constexpr bool kIsSm103 = false;
#endif

using Built =
    Config<Variant<B200_ATTN_OPERANDS, B200_ATTN_HEAD_DIM, B200_ATTN_MASKING, B200_ATTN_TUNING>,
           kIsSm103>;
using Shared = Storage<Built>;
static_assert(sizeof(Shared) == Built::kSharedBytes);
using BuiltSoftmax =
    std::conditional_t<Built::kIsEightBit, EightBitSoftmaxWarp<Built>, SoftmaxWarp<Built>>;
using BuiltLoader = std::conditional_t<Built::kGathers, GatheringLoader<Built>,
                                       KeyValueLoader<Built, Shared, Loads::kBoth>>;

extern "C" __global__ void __launch_bounds__(Built::kThreads, 1)
    B200_ATTN_KERNEL(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  Shared& storage = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = ptx::warp_index();
  constexpr int kCtas = Built::kMaxCluster;
  const bool issues_mmas = find_place<Built>(params).rank == 0;

  if (threadIdx.x == 0) {
    prefetch_tensor_maps(params);
    storage.init(issues_mmas);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
  if constexpr (Built::kPairsMmas) worker_sync<Built>();  // a pair allocates once both have started
  if (warp == Built::kMmaWarp) ptx::tcgen05_alloc<TensorMemory::kCols, kCtas>(storage.tmem_base);
  ptx::tcgen05_fence_before_thread_sync();
  worker_sync<Built>();
  ptx::tcgen05_fence_after_thread_sync();
  const TensorMemory tmem(__shfl_sync(ptx::kAllLanes, storage.tmem_base, 0));
  ptx::follow_previous_kernel();

  // All meet once more at the end, after which tensor memory can be freed.
  const auto run = [](auto role) {
    role.run();
    worker_sync<Built>();
  };
  // Commits free the slots. None may outlive the CTA, and the ISA does not promise their order.
  const auto load = [](auto loader) {
    loader.run();
    loader.await_readers();
    worker_sync<Built>();
  };
  if (warp < Built::kFirstCorrectionWarp) {
    ptx::setmaxnreg_inc<Built::kSoftmaxRegisters>();
    run(BuiltSoftmax(params, storage, tmem, warp));
  } else if (warp < Built::kMmaWarp) {
    ptx::setmaxnreg_dec<Built::kCorrectionRegisters>();
    run(CorrectionWarp<Built>(params, storage, tmem, warp));
  } else {
    ptx::setmaxnreg_dec<Built::kOtherRegisters>();
    // The MMA warp comes last. If a pair's last instruction with a .cta_group is a TMA load, ptxas
    // 13.0 does not mark the kernel as a pair's. The build checks the mark.
    if (warp == Built::kKeyValueLoaderWarp) {
      load(BuiltLoader(params, storage));
    } else if (warp == Built::kQueryLoaderWarp) {
      load(QueryLoader<Built, Shared>(params, storage));
    } else if (warp != Built::kMmaWarp) {
      run(Scheduler<Built>(params, storage.queue));
    } else {
      if (issues_mmas) MmaIssuer<Built>(params, storage, tmem).run();
      worker_sync<Built>();
      ptx::tcgen05_fence_after_thread_sync();
      ptx::tcgen05_dealloc<TensorMemory::kCols, kCtas>(tmem.base());
    }
  }
}

}  // namespace b200_attn::sm100
