#include "host/schedule.h"

#include <algorithm>
#include <limits>

namespace b200_attn::host {
namespace {

// A pair of CTAs that shares K and V draws less power, which makes up for one idle CTA in so many.
constexpr int64_t kCtasToHideAnIdleOne = 32;
// Smaller shares would spend their time on loading Q and storing O.
constexpr int64_t kMinShareTiles = 4;

// Whether the masks may give neighbouring query tiles different key tiles.
bool neighbours_differ(const Problem& problem) {
  const BlockMaskView& blocks = problem.block_mask;
  return problem.mask.row_stride != 0 ||
         (blocks.row_stride != 0 && blocks.rows.value % (2 * kQueryTile) != 0);
}

// Whether the causal diagonal leaves some queries less than about half of the keys of others.
bool is_steep(const Problem& problem) {
  return problem.diagonal && *problem.diagonal < problem.q_len;
}

Edge edge_of(const Problem& problem) {
  if (problem.packing) {  // the sequences end where their windows do
    return problem.diagonal ? Edge{kWindowRows, 0} : Edge{0, kWindowRows};
  }
  const int64_t shift = problem.diagonal.value_or(problem.kv_len);
  return {to_int32(problem.kv_len - shift), to_int32(shift)};
}

void list_longest_first(Schedule& s, int64_t heads) {
  const int64_t items_per_head = s.items_per_head.value;
  const int64_t pairs =
      (heads - std::min(heads, ceil_div(int64_t{kSortedWaves} * s.workers, items_per_head))) / 2;
  s.is_longest_first = 1;
  s.paired_heads = to_int32(2 * pairs);
  s.paired_jobs = to_int32(pairs * items_per_head);
  s.sorted_heads = Divisor(to_int32(heads - 2 * pairs));
  s.jobs = to_int32((heads - pairs) * items_per_head);
}

void list_evenly(Schedule& s, int64_t items, bool is_block_sparse, bool may_split) {
  const int64_t key_tiles = s.key_tiles.value;
  const int64_t left_over = items % s.workers;
  const int64_t share = std::max(ceil_div(left_over * key_tiles, s.workers), kMinShareTiles);
  const bool fits = (s.workers + 1) * key_tiles <= std::numeric_limits<int32_t>::max();
  // After a wave or more the GPU is at its power limit, and an idle SM lends the others its power.
  const int64_t saving = (key_tiles - share) / (items > s.workers ? 2 : 1);
  // Block-sparse items are short and unequal, so after a few waves there is no last one to fill.
  const bool has_last_wave = !is_block_sparse || items < int64_t{kSortedWaves} * s.workers;

  s.jobs = s.whole_jobs = to_int32(items);
  if (may_split && left_over > 0 && fits && has_last_wave && saving >= kSplitCostTiles) {
    s.whole_jobs = to_int32(items - left_over);
    s.split_items = to_int32(left_over);
    s.split_share = to_int32(share);
    s.jobs = to_int32(s.whole_jobs + ceil_div(left_over * key_tiles, share));
  }
}

// Each sequence may end in a part of an item.
int32_t packed_jobs_bound(const Problem& problem, int64_t item_rows) {
  return to_int32((problem.q_len / item_rows + listed_sequences(problem)) * problem.q_heads);
}

}  // namespace

bool fills_pairs(int64_t ctas_per_head) {
  return ctas_per_head % 2 == 0 || ctas_per_head > kCtasToHideAnIdleOne;
}

// A pair loses when one of the two is idle too often: through a head's odd last query tile, on the
// other's causal diagonal, or on tiles that only the other keeps.
int choose_cluster_size(const Problem& problem, const Geometry& geometry, int sm_count) {
  if (geometry.pairs_mmas) {
    return 2;
  }
  const int64_t sequences = problem.packing ? std::max<int64_t>(problem.packing->sequences, 1) : 1;
  const int64_t query_tiles = ceil_div(problem.q_len, sequences * geometry.tile_rows);
  // In a short call, the idle CTAs must not add a wave either.
  const auto waves = [&](int64_t ctas_per_head) {
    return ceil_div(problem.batch * problem.q_heads * ctas_per_head, sm_count);
  };
  const int64_t alone = waves(query_tiles);
  bool pays = fills_pairs(query_tiles) &&
              (alone > kSortedWaves || waves(query_tiles + query_tiles % 2) == alone);
  if (problem.diagonal) {
    pays = query_tiles / 2 > kCtasToHideAnIdleOne;
  } else if (problem.packing) {  // any sequence may have an odd number
    pays = query_tiles > kCtasToHideAnIdleOne;
  }
  return pays && sm_count >= 2 && !neighbours_differ(problem) ? geometry.max_cluster : 1;
}

Schedule make_schedule(const Problem& problem, int workers, int item_rows, bool may_split) {
  Schedule s;
  s.workers = workers;
  s.item_rows = item_rows;
  s.edge = edge_of(problem);
  s.key_tiles = Divisor(to_int32(ceil_div(problem.kv_len, kKeyTile)));
  s.items_per_head = Divisor(to_int32(ceil_div(problem.q_len, item_rows)));
  s.heads = Divisor(to_int32(problem.q_heads));
  const int64_t heads = problem.batch * problem.q_heads;
  if (problem.packing) {
    s.jobs = packed_jobs_bound(problem, item_rows);
  } else if (is_steep(problem)) {
    list_longest_first(s, heads);
  } else {
    list_evenly(s, heads * s.items_per_head.value, problem.block_mask.address != 0, may_split);
  }
  s.workers = std::min(s.workers, s.jobs);
  return s;
}

bool ordering_pays(const Problem& problem, const Schedule& schedule) {
  // Ordering takes about as long as a few key tiles, and gains at most the longest item.
  constexpr int64_t kMinKeyTiles = 16;
  // With so many jobs for each worker and key tile, one late long item no longer shows.
  constexpr int64_t kJobsToHideALongOne = 16;
  constexpr int64_t kMaxJobs = int64_t{1} << 20;  // which bounds the list's memory
  const int64_t key_tiles = schedule.key_tiles.value;
  return problem.is_masked() && indexed_tiles(problem).all_rows() > 1 &&
         key_tiles >= kMinKeyTiles && schedule.jobs > schedule.workers &&
         schedule.jobs <= std::min(kMaxJobs, kJobsToHideALongOne * schedule.workers * key_tiles);
}

}  // namespace b200_attn::host
