// The launches that come before an 8-bit kernel alone: a fork's choice, and the operands' passes.
#include <algorithm>
#include <cmath>

#include "host/launch_builder.h"

namespace b200_attn::host {
namespace {

// Of K and V, in the whole batch.
int64_t all_heads(const Problem& problem) {
  return problem.batch * (problem.k_heads + problem.v_heads);
}

}  // namespace

KeyUse LaunchBuilder::key_use() const {
  const BlockMaskView& blocks = problem_.block_mask;
  const int64_t rows = blocks.row_stride == 0 ? 1 : ceil_div(problem_.q_len, blocks.rows.value);
  return {problem_.mask, blocks, narrow(problem_.q_heads), Divisor(narrow(rows))};
}

ChannelParams LaunchBuilder::channel_params() const {
  const Problem& p = problem_;
  ChannelParams params;
  params.k = row_blocks(p.k, p.k_heads, p.kv_len);
  params.v = row_blocks(p.v, p.v_heads, p.kv_len);
  params.use = key_use();
  params.dtype = p.dtype;
  params.k_heads = narrow(p.batch * p.k_heads);
  params.run_tiles = narrow(measured_run_tiles(p, plan_.sm_count));
  params.runs = Divisor(narrow(ceil_div(params.k.blocks.value, params.run_tiles)));
  params.ranges_address = address_of(plan_.workspace.channel_ranges);
  params.channels_address = address_of(plan_.workspace.channels);
  params.fork_tickets_address = fork_tickets_address();
  return params;
}

Scales LaunchBuilder::scales() const {
  const Workspace& workspace = plan_.workspace;
  const int64_t k_channels = problem_.batch * problem_.k_heads * kEightBitHeadDim;
  return {address_of(workspace.q_scales), address_of(workspace.k_scales),
          address_of(workspace.channels) + k_channels * sizeof(Channel), narrow(problem_.k_heads),
          narrow(problem_.v_heads)};
}

Launch LaunchBuilder::choose_precision(const Fork& fork) const {
  const MaskTiles tiles = indexed_tiles(problem_);
  ForkParams params;
  params.kept_address = address_of(plan_.workspace.kept_tiles);
  params.rows = narrow(tiles.all_rows());
  params.least_tiles =
      narrow(std::llround(fork.least_density * static_cast<double>(tiles.count())));
  params.entries = plan_.schedule.entries;
  params.eight_bit_tickets_address = address_of(plan_.workspace.tickets);
  params.exact_tickets_address = address_of(plan_.workspace.exact_tickets);
  return make_launch(helper("choose_precision"), 1, kRankingThreads, params);
}

Launch LaunchBuilder::measure_channels() const {
  const ChannelParams params = channel_params();
  const int64_t ctas = all_heads(problem_) * params.runs.value;
  return make_launch(helper("measure_channels"), ctas, kHelperThreads, params);
}

Launch LaunchBuilder::finish_channels() const {
  return make_launch(helper("finish_channels"), all_heads(problem_), kEightBitHeadDim,
                     channel_params());
}

Launch LaunchBuilder::quantise() const {
  const Problem& p = problem_;
  const Workspace& workspace = plan_.workspace;
  QuantiseParams params;
  params.q = row_blocks(p.q, p.q_heads, p.q_len);
  params.k = row_blocks(p.k, p.k_heads, p.kv_len);
  params.v = row_blocks(p.v, p.v_heads, p.kv_len);
  params.use = key_use();
  params.dtype = p.dtype;
  params.log_scale = log_scale_of(p.scale);
  params.k_group = Divisor(narrow(p.q_heads / p.k_heads));
  params.interleaves_keys = plan_.attention->geometry.interleaves_keys ? 1 : 0;
  params.k_channels_address = address_of(workspace.channels);
  params.scales = scales();
  params.q_address = address_of(workspace.quantised_q);
  params.k_address = address_of(workspace.quantised_k);
  params.v_address = address_of(workspace.quantised_v);
  params.fork_tickets_address = fork_tickets_address();
  const int64_t blocks = int64_t{params.q.count} + params.k.count + params.v.count;
  const int64_t wave = int64_t{quantise_ctas_per_sm(plan_.attention->arch)} * plan_.sm_count;
  return make_launch(helper("quantise"), std::min(blocks, wave), kHelperThreads, params);
}

}  // namespace b200_attn::host
