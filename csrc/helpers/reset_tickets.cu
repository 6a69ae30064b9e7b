// Sets the scheduler's counter to zero, for a call with no other kernel ahead of attention. The
// counter lies in the call's own workspace, so streams and graph replays share nothing.
#include "helpers/params.h"
#include "helpers/tickets.cuh"

namespace b200_attn {

extern "C" __global__ void __launch_bounds__(kWarpSize)
    reset_tickets(const __grid_constant__ ResetParams params) {
  ptx::follow_previous_kernel();
  zero_tickets(params.tickets_address);
}

}  // namespace b200_attn
