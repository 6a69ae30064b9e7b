// The counter from which the attention kernel's workers draw their tickets.
#pragma once

#include "base.h"
#include "ptx/sync.cuh"

namespace b200_attn {

// Called by every thread of one kernel ahead of attention. The address is 0 if there is no counter.
__device__ __forceinline__ void zero_tickets(uint64_t address) {
  if (address != 0 && blockIdx.x == 0 && threadIdx.x == 0) *ptx::global_pointer<int>(address) = 0;
}

// Whether choose_precision has spent the 8-bit kernel's tickets, so that nothing need be quantised.
// The address is 0 unless the call is dual.
__device__ __forceinline__ bool eight_bits_lost(uint64_t dual_tickets_address) {
  return dual_tickets_address != 0 && *ptx::global_pointer<const int>(dual_tickets_address) != 0;
}

}  // namespace b200_attn
