// Chooses how a problem's work is cut into jobs. common/jobs.cuh follows the result on the
// GPU.
#pragma once

#include "host/kernels.h"
#include "host/problem.h"
#include "params.h"

namespace b200_attn::host {

// Splitting adds a kernel and a trip through memory, which together take about as long as this
// many key tiles.
inline constexpr int64_t kSplitCostTiles = 8;

// Whether the second CTA of a pair is seldom enough idle, where a head has this many CTAs' rows.
bool fills_pairs(int64_t ctas_per_head);

// How many CTAs make one worker.
int choose_cluster_size(const Problem& problem, const Geometry& geometry, int sm_count);

// `workers` is how many may run at once, each on `item_rows` query rows at a time.
Schedule make_schedule(const Problem& problem, int workers, int item_rows, bool may_split);

// Whether it pays to have order_jobs put the jobs that the masks leave most of first.
bool ordering_pays(const Problem& problem, const Schedule& schedule);

}  // namespace b200_attn::host
