// Reads an attention launch's parameters from standard input, and after them those of
// classify_mask_tiles and bound_scores, if they run. Prints a line of facts about the launch, then
// a line for each piece that the kernels' own code finds in its jobs.
#include <algorithm>
#include <cinttypes>
#include <cstdio>

#define __device__
#define __forceinline__ inline
using std::max;
using std::min;

#include "common/jobs.cuh"
#include "masks/params.h"

int main() {
  using namespace b200_attn;
  AttentionParams params;
  ClassifyParams classify;
  BoundParams bound;
  if (std::fread(&params, sizeof(params), 1, stdin) != 1) return 1;
  if (std::fread(&classify, sizeof(classify), 1, stdin) != 1) classify = {};
  if (std::fread(&bound, sizeof(bound), 1, stdin) != 1) bound = {};
  const Schedule& schedule = params.schedule;
  const Dealing& dealing = params.dealing;
  std::printf("%d %d %d %d", schedule.workers, schedule.jobs, schedule.item_rows, kKeyTile);
  for (const uint64_t address :
       {params.partials.out_address, params.partials.stats_address, classify.states_address,
        bound.norms_address, params.tile_index.address, dealing.tickets_address,
        dealing.order_address, dealing.sequences_address, params.gathering.lists.address,
        params.gathering.key_bits.address}) {
    std::printf(" %" PRIu64, address);
  }
  std::printf("\n");
  if (dealing.sequences_address != 0) return 0;  // only the GPU knows their jobs

  for (int job = 0; job < schedule.jobs; ++job) {
    for (int index = 0, count = 1; index < count; ++index) {
      const auto [piece, has_second] = find_piece(schedule, job, index);
      if (index == 0 && has_second) count = 2;
      std::printf("%d %d %d %d %d %d %d\n", job, piece.batch, piece.head, piece.first_row,
                  piece.first_key / kKeyTile, piece.last_key / kKeyTile + 1, piece.slot);
    }
  }
}
