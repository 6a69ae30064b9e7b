// Reads KeyBits.
#pragma once

#include "masks/views.h"
#include "ptx/sync.cuh"

namespace b200_attn {

// The first `count` bits of a word, for any count.
__device__ __forceinline__ uint32_t first_bits(int count) {
  return __funnelshift_lc(~0U, 0, max(count, 0));
}

// The bits of the 32 keys from `key` on, which is a multiple of 32. Without a table, every key
// before `kv_len` is marked.
__device__ __forceinline__ uint32_t marked_keys(const KeyBits& bits, int batch, int head, int key,
                                                int kv_len) {
  if (bits.address == 0) return first_bits(kv_len - key);
  const auto* row =
      ptx::global_pointer<const uint2>(bits.address) + bits.row_offset(batch, head, 0);
  return reinterpret_cast<const uint32_t*>(row)[static_cast<uint32_t>(key) / 32];
}

}  // namespace b200_attn
