// Writes KeyBits: the keys that a bool attn_mask of keys leaves, in the blocks that some row of
// block_mask keeps. Either may be absent. A CTA takes 32 blocks.
#include "masks/params.h"
#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace b200_attn {
namespace {

constexpr int kWarps = kHelperThreads / kWarpSize;
constexpr int kWords = kMarkedBlocks * kBlockUnit / kWarpSize;

// Looks down a column of block_mask, for each query head that shares this head of keys. The warps
// take its rows in turn.
__device__ __forceinline__ bool some_row_keeps(const MarkParams& params, int batch, int head,
                                               uint32_t key) {
  const BlockMaskView& blocks = params.block_mask;
  if (blocks.address == 0) return true;
  const auto* column =
      ptx::global_pointer<const uint8_t>(blocks.address) + batch * blocks.batch_stride +
      blocks.keys.divide(min(key, static_cast<uint32_t>(blocks.last_key))) * blocks.key_stride;
  uint32_t keeps = 0;
#pragma unroll 1
  for (int q_head = head * params.group; q_head < (head + 1) * params.group; ++q_head) {
#pragma unroll 8
    for (int row = ptx::warp_index(); row < params.block_rows; row += kWarps) {
      keeps |= column[q_head * blocks.head_stride + row * blocks.row_stride];
    }
  }
  return keeps != 0;
}

__device__ __forceinline__ bool is_left(const MarkParams& params, int batch, int head,
                                        uint32_t key) {
  const MaskView& mask = params.mask;
  if (key >= static_cast<uint32_t>(params.kv_len)) return false;
  return mask.type == MaskType::kNone ||
         ptx::global_pointer<const uint8_t>(
             mask.address)[batch * mask.batch_stride + head * mask.head_stride +
                           key * mask.key_stride] != 0;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads, 4)
    mark_keys(const __grid_constant__ MarkParams params) {
  static_assert(kMarkedBlocks == kWarpSize);
  __shared__ uint32_t words[kWords];
  __shared__ uint32_t kept_blocks[kWarps];
  const int flat_head = params.ctas.divide(static_cast<int>(blockIdx.x));
  const int batch = params.heads.divide(flat_head);
  const int head = flat_head - batch * params.heads.value;
  const uint32_t first_key = (blockIdx.x - flat_head * params.ctas.value) * kWords * kWarpSize;
  const int warp = ptx::warp_index();
  const int lane = ptx::lane_index();

  ptx::follow_previous_kernel();
  bool left[kWords / kWarps];
#pragma unroll
  for (int i = 0; i < kWords / kWarps; ++i) {
    left[i] = is_left(params, batch, head, first_key + i * kHelperThreads + threadIdx.x);
  }
  const uint32_t kept = __ballot_sync(
      ptx::kAllLanes, some_row_keeps(params, batch, head, first_key + lane * kBlockUnit));
  if (lane == 0) kept_blocks[warp] = kept;
#pragma unroll
  for (int i = 0; i < kWords / kWarps; ++i) {
    const uint32_t word = __ballot_sync(ptx::kAllLanes, left[i]);
    if (lane == 0) words[i * kWarps + warp] = word;
  }
  __syncthreads();
  if (warp != 0) return;

  uint32_t by_any = 0;
#pragma unroll
  for (const uint32_t each : kept_blocks) by_any |= each;
  const uint2 bits =
      (by_any >> lane & 1) != 0 ? uint2{words[2 * lane], words[2 * lane + 1]} : uint2{};
  const int64_t block = int64_t{blockIdx.x} * kMarkedBlocks + lane;
  ptx::global_pointer<uint2>(params.bits_address)[block] = bits;
  if (params.log_counts_address == 0) return;

  constexpr float kLn2 = 0.6931471805599453F;
  const int count = __popc(bits.x) + __popc(bits.y);
  ptx::global_pointer<float>(params.log_counts_address)[block] =
      kLn2 * ptx::lg2(static_cast<float>(max(count, 1)));
  const uint32_t live = __ballot_sync(ptx::kAllLanes, count != 0);
  if (lane == 0) ptx::global_pointer<uint32_t>(params.live_blocks_address)[blockIdx.x] = live;
}

}  // namespace b200_attn
