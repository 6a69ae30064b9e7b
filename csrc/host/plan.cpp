#include "host/plan.h"

#include <algorithm>

#include "host/launch_builder.h"
#include "host/schedule.h"

namespace b200_attn::host {
namespace {

Workspace lay_out_workspace(const Problem& problem, const Schedule& schedule, int sm_count,
                            const Choice& choice) {
  constexpr int64_t kAlignment = 256;
  Workspace workspace;
  const auto add = [&](int64_t count, size_t bytes_each) {
    const size_t offset = ceil_div(static_cast<int64_t>(workspace.bytes), kAlignment) * kAlignment;
    workspace.bytes = offset + count * bytes_each;
    return offset;
  };

  if (schedule.entries > schedule.workers || choice.fork) {
    workspace.tickets = add(1, sizeof(int32_t));
  }
  if (choice.fork) {
    workspace.exact_tickets = add(1, sizeof(int32_t));
    workspace.kept_tiles = add(indexed_tiles(problem).all_rows(), sizeof(int32_t));
  }
  if (schedule.split_items > 0) {
    const int64_t shares = schedule.entries - schedule.whole_entries;
    const int64_t rows = 2 * shares * schedule.item_rows;
    workspace.partial_out = add(rows * problem.head_dim, sizeof(float));
    workspace.partial_stats = add(rows, 2 * sizeof(float));
  }
  if (problem.has_attn_mask()) {
    workspace.tile_states = add(attn_mask_tiles(problem).count(), 1);
  }
  if (may_leave_out_padding(problem)) {
    workspace.norms = add(bounding_ctas(problem, sm_count), sizeof(SquaredNorms));
  }
  if (problem.is_masked()) {
    const MaskTiles tiles = indexed_tiles(problem);
    workspace.tile_index = add(tiles.all_rows() * tiles.groups_in_row(), sizeof(TileGroup));
  }
  if (ordering_pays(problem, schedule)) {
    workspace.order = add(schedule.entries, sizeof(int32_t));
  }
  if (problem.packing) {
    workspace.sequences = add(listed_sequences(problem), sizeof(Sequence));
  }
  if (choice.attention->is_eight_bit()) {
    const int64_t key_tiles = schedule.key_tiles.value;
    const int64_t queries = problem.batch * problem.q_heads * problem.q_len;
    const int64_t k_heads = problem.batch * problem.k_heads;
    const int64_t v_heads = problem.batch * problem.v_heads;
    const int64_t channels = (k_heads + v_heads) * kEightBitHeadDim;
    const int64_t runs = ceil_div(key_tiles, measured_run_tiles(problem, sm_count));
    workspace.channel_ranges = add(channels * runs, sizeof(ChannelRange));
    workspace.channels = add(channels, sizeof(Channel));
    workspace.q_scales = add(queries, sizeof(QueryScale));
    workspace.k_scales = add(k_heads * key_tiles, sizeof(float));
    workspace.quantised_q = add(queries, kEightBitHeadDim);
    workspace.quantised_k = add(k_heads * problem.kv_len, kEightBitHeadDim);
    workspace.quantised_v = add(v_heads * key_tiles * kKeyTile, kEightBitHeadDim);
  }
  return workspace;
}

}  // namespace

Plan make_plan(const Problem& problem, const Choice& choice, int sm_count) {
  const Kernel& attention = *choice.attention;
  const int cluster_size = choose_cluster_size(problem, attention.geometry, sm_count);
  const int workers = std::max(sm_count / cluster_size, 1);
  const Schedule schedule =
      make_schedule(problem, workers, cluster_size * attention.geometry.cta_rows);
  return {problem,
          &attention,
          choice.fork,
          sm_count,
          cluster_size,
          schedule,
          lay_out_workspace(problem, schedule, sm_count, choice)};
}

std::vector<Launch> launches_of(const Plan& plan, uint64_t workspace_address) {
  const LaunchBuilder build(plan, workspace_address);
  const Workspace& needs = plan.workspace;
  std::vector<Launch> launches;
  if (needs.tile_states) {
    launches.push_back(build.classify_mask_tiles());
  }
  if (needs.norms) {
    launches.push_back(build.bound_scores());
  }
  // Any of these three also zeroes the tickets.
  if (needs.tile_index) {
    launches.push_back(build.index_tiles());
  } else if (needs.sequences) {
    launches.push_back(build.list_sequences());
  } else if (needs.tickets) {
    launches.push_back(build.reset_tickets());
  }
  if (plan.fork) {
    launches.push_back(build.choose_precision(*plan.fork));
  }
  if (needs.order) {
    launches.push_back(build.order_entries());
  }
  if (needs.channels) {
    launches.push_back(build.measure_channels());
    launches.push_back(build.finish_channels());
    launches.push_back(build.quantise());
  }
  launches.push_back(build.attention(*plan.attention, needs.tickets));
  if (plan.fork) {
    launches.push_back(build.attention(*plan.fork->exact, needs.exact_tickets));
  }
  if (needs.partial_out) {
    launches.push_back(build.merge_splits());
  }
  return launches;
}

}  // namespace b200_attn::host
