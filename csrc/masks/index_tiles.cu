// Writes the TileIndex from attn_mask's tile states and from block_mask, with a warp for each of
// its rows and a lane for each tile of a group.
#include "helpers/tickets.cuh"
#include "masks/block_mask.cuh"
#include "masks/padding.cuh"
#include "masks/params.h"

namespace b200_attn {
namespace {

// One row of the index.
struct Row {
  int batch, head, q_tile;
};

// The sides of block_mask's blocks are whole tiles here.
__device__ __forceinline__ int tile_state(const IndexParams& params, const Row& row, int tile,
                                          bool leaves_out_padding) {
  if (tile >= params.key_tiles) return 0;
  int state = TileStates::kKeeps;
  if (const TileStates& states = params.states; states.address != 0) {
    const int offset = states.row_offset(row.batch, row.head, row.q_tile) + tile;
    state = ptx::global_pointer<const uint8_t>(states.address)[offset];
    if (leaves_out_padding && state == TileStates::kPadded) return 0;
  }
  const bool is_kept =
      params.block_mask.address == 0 || block_is_kept(params.block_mask, row.batch, row.head,
                                                      row.q_tile * kQueryTile, tile * kKeyTile);
  return is_kept ? state : 0;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads)
    index_tiles(const __grid_constant__ IndexParams params) {
  static_assert(TileGroup::kTiles == kWarpSize);
  constexpr int kLoadsInFlight = 4;
  const int flat_row =
      static_cast<int>(blockIdx.x) * (kHelperThreads / kWarpSize) + ptx::warp_index();
  const int flat_head = params.query_tiles.divide(flat_row);
  const int batch = params.heads.divide(flat_head);
  const Row row{batch, flat_head - batch * params.heads.value,
                flat_row - flat_head * params.query_tiles.value};

  ptx::follow_previous_kernel();
  zero_tickets(params.tickets_address);
  if (flat_row >= params.rows) return;

  TileGroup* groups = ptx::global_pointer<TileGroup>(params.index.address) +
                      params.index.row_offset(row.batch, row.head, row.q_tile);
  const bool leaves_out_padding =
      PaddedRow(params, row.batch, row.head, row.q_tile).may_leave_out_padding();
  int previous = -1;
  int kept = 0;
#pragma unroll 1
  for (int first = 0; first * kWarpSize < params.key_tiles; first += kLoadsInFlight) {
    int states[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      states[i] =
          tile_state(params, row, (first + i) * kWarpSize + ptx::lane_index(), leaves_out_padding);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int group = first + i;
      const uint32_t keeps = __ballot_sync(ptx::kAllLanes, states[i] & TileStates::kKeeps);
      const uint32_t alters = __ballot_sync(ptx::kAllLanes, states[i] & TileStates::kAlters);
      if (ptx::lane_index() == 0 && group * kWarpSize < params.key_tiles) {
        groups[group] = {keeps, alters, previous, kept};
      }
      if (keeps != 0) previous = group;
      kept += __popc(keeps);
    }
  }
  if (params.kept_address != 0 && ptx::lane_index() == 0) {
    ptx::global_pointer<int>(params.kept_address)[flat_row] = kept;
  }
}

}  // namespace b200_attn
