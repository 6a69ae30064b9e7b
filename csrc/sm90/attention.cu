// The Hopper kernel, which docs/hopper.md explains. The build compiles this file once for each
// variant.
//
// One persistent CTA runs on each SM. One warp schedules, three load, and two or three warpgroups
// of 64 query rows each compute, alternating at the tensor cores:
//
//   tensor cores   | QK0(j) PV0(j-1) | QK1(j) PV1(j-1) | QK0(j+1) PV0(j) |
//   warpgroup 0           | softmax(j), pack P |             | softmax(j+1)
//   warpgroup 1    pack P |                   | softmax(j), pack P |
#include "common/load.cuh"
#include "common/scheduler.cuh"
#include "eight_bit/sm90_consumer.cuh"
#include "sm90/consumer.cuh"
#include "sm90/storage.cuh"
#include "sparse/sm90_loader.cuh"

namespace b200_attn::sm90 {

using Built =
    Config<Variant<B200_ATTN_OPERANDS, B200_ATTN_HEAD_DIM, B200_ATTN_MASKING, B200_ATTN_TUNING>>;
using Shared = Storage<Built>;
static_assert(sizeof(Shared) == Built::kSharedBytes);
using BuiltConsumer =
    std::conditional_t<Built::kIsEightBit, EightBitConsumer<Built>, Consumer<Built>>;
template <Loads kLoads>
using BuiltLoader = std::conditional_t<Built::kGathers, GatheringLoader<Built, kLoads>,
                                       KeyValueLoader<Built, Shared, kLoads>>;

extern "C" __global__ void __launch_bounds__(Built::kThreads, 1)
    B200_ATTN_KERNEL(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  Shared& storage = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = ptx::warp_index();

  if (threadIdx.x == 0) {
    prefetch_tensor_maps(params);
    storage.init(params.cluster_size);
    ptx::fence_mbarrier_init();
  }
  if constexpr (Built::kIsEightBit) write_constants(storage);
  worker_sync<Built>();
  ptx::follow_previous_kernel();

  // The worker meets once more at the end, so that no CTA exits while a peer can still signal it.
  const auto run = [](auto role) {
    role.run();
    worker_sync<Built>();
  };
  if (warp < Built::kConsumerWarps) {
    ptx::setmaxnreg_inc<Built::kConsumerRegisters>();
    run(BuiltConsumer(params, storage, warp));
  } else {
    ptx::setmaxnreg_dec<Built::kLoaderRegisters>();
    if (warp == Built::kKeyLoaderWarp) {
      run(BuiltLoader<Loads::kKeys>(params, storage));
    } else if (warp == Built::kValueLoaderWarp) {
      run(BuiltLoader<Loads::kValues>(params, storage));
    } else if (warp == Built::kQueryLoaderWarp) {
      run(QueryLoader<Built, Shared>(params, storage));
    } else {
      run(Scheduler<Built>(params, storage.queue));
    }
  }
}

}  // namespace b200_attn::sm90
