// Lists the jobs of a masked call with those that keep the most tiles first.
#include <climits>

#include "common/jobs.cuh"
#include "helpers/ranking.cuh"
#include "masks/params.h"
#include "sparse/list.cuh"

namespace b200_attn {
namespace {

// By the item's first query tile, which stands for a second one.
__device__ __forceinline__ int kept_tiles(const OrderParams& params, const Piece& piece) {
  if (params.lists.address != 0) {
    const ListHeader header = BlockList(params.lists, piece).header(params.lists);
    return header.shared_tiles + header.private_steps;
  }
  const TileIndex& index = params.index;
  const TileGroup* groups = ptx::global_pointer<const TileGroup>(index.address) +
                            index.row_offset(piece.batch, piece.head, piece.first_row / kQueryTile);
  const auto kept_up_to = [&](int tile) {
    if (tile < 0) return 0;
    const TileGroup group = groups[tile / TileGroup::kTiles];
    return group.kept_before + __popc(group.keeps & TileGroup::bits_up_to(tile));
  };
  return kept_up_to(piece.last_key / kKeyTile) - kept_up_to(piece.first_key / kKeyTile - 1);
}

__device__ __forceinline__ int tiles_of_job(const OrderParams& params, int job) {
  const FoundPiece first = find_piece(params.schedule, job, 0);
  int tiles = kept_tiles(params, first.piece);
  if (first.has_second) {
    tiles += kept_tiles(params, find_piece(params.schedule, job, 1).piece);
  }
  return tiles;
}

// The mean over one job for each thread. The whole CTA calls it.
__device__ __forceinline__ int typical_tiles(const OrderParams& params) {
  const int sample = static_cast<int>(threadIdx.x) * params.schedule.jobs / kRankingThreads;
  const int tiles = min(tiles_of_job(params, sample), INT_MAX / kRankingThreads);
  return scan_cta(tiles, [](int a, int b) { return a + b; }).total / kRankingThreads;
}

// Jobs of an ordinary cost rank as one until the last waves. If they fell into two octaves, each
// head's K and V would have to come from memory twice.
__device__ __forceinline__ int rank_of(const OrderParams& params, int job, int typical) {
  const int tiles = tiles_of_job(params, job);
  const bool is_ordinary = typical / 4 <= tiles && tiles <= 2 * typical;
  const bool is_late = job >= params.schedule.jobs - kSortedWaves * params.schedule.workers;
  return octave_of(is_ordinary && !is_late ? 2 * typical : tiles);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kRankingThreads)
    order_jobs(const __grid_constant__ OrderParams params) {
  constexpr int kRemembered = 32;  // of a run's jobs; any later ones are ranked twice
  const Run run(params.schedule.jobs);
  ptx::follow_previous_kernel();
  const int typical = typical_tiles(params);

  Placement placement;
  uint32_t own_bits = 0;
#pragma unroll 1
  for (int i = 0; i < run.end - run.begin; ++i) {
    const int rank = rank_of(params, run.begin + i, typical);
    placement.count(rank, 1);
    if (i < kRemembered && rank == own_octave()) own_bits |= 1U << i;
  }
  int* next = ptx::global_pointer<int>(params.order_address) + placement.start();
#pragma unroll 1
  for (int i = 0; i < run.end - run.begin; ++i) {
    const bool is_own = i < kRemembered ? (own_bits >> i & 1) != 0
                                        : rank_of(params, run.begin + i, typical) == own_octave();
    if (is_own) *next++ = run.begin + i;
  }
}

}  // namespace b200_attn
