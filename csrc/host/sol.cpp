#include "host/sol.h"

namespace b200_attn::host {
namespace {

int64_t blocks_of(const Problem& problem) { return ceil_div(problem.kv_len, kBlockUnit); }

}  // namespace

Router::Router(const Problem& problem, Workspace& workspace) {
  const int64_t channels = problem.batch * kSolHeadDim;  // of one head in each sample
  const int64_t means = channels * blocks_of(problem);
  q_means_ = workspace.add(means * problem.q_heads, sizeof(float));
  k_means_ = workspace.add(means * problem.k_heads, kElementBytes);
  v_means_ = workspace.add(means * problem.v_heads, kElementBytes);
  spreads_ = workspace.add(channels * problem.k_heads, sizeof(Spread));
}

Operand Router::keys(const Setting& setting) const {
  const Problem& p = setting.problem;
  return dense_operand(setting.address_of(k_means_), p.k_heads, blocks_of(p), kElementBytes);
}

Operand Router::values(const Setting& setting) const {
  const Problem& p = setting.problem;
  return dense_operand(setting.address_of(v_means_), p.v_heads, blocks_of(p), kElementBytes);
}

void Router::add_launches(const Setting& setting, const KeyBits& key_bits,
                          Launches& launches) const {
  const Problem& p = setting.problem;
  const BlockMeans means{setting.address_of(q_means_), setting.address_of(k_means_),
                         setting.address_of(v_means_), p.dtype, to_int32(blocks_of(p))};
  const auto& [q, k, v] = p.operands();
  const PoolParams pool{row_tiles(p, q), row_tiles(p, k), row_tiles(p, v), key_bits, means};
  const int64_t warps = kHalves * (int64_t{pool.q.count} + pool.k.count + pool.v.count);
  launches.push_back(make_launch(setting.helper("pool_blocks"),
                                 ceil_div(warps, kHelperThreads / kWarpSize), kHelperThreads,
                                 pool));

  const Sol sol = p.sol.value_or(Sol{});
  RouteParams route;
  route.means = means;
  route.key_bits = key_bits;
  route.spreads_address = setting.address_of(spreads_);
  route.mask_address = p.block_mask.address;
  route.q_heads = Divisor(to_int32(p.q_heads));
  route.k_heads = Divisor(to_int32(p.k_heads));
  route.k_group = Divisor(to_int32(p.q_heads / p.k_heads));
  route.ctas = Divisor(to_int32(ceil_div(means.blocks, kRoutedRows)));
  route.scale = p.scale;
  route.tau = static_cast<float>(sol.tau);
  if (sol.first_sink < sol.end_sink) {
    route.first_sink = to_int32(sol.first_sink / kBlockUnit);
    route.end_sink = to_int32(ceil_div(sol.end_sink, kBlockUnit));
  }
  route.sinks_run_dense = sol.sinks_run_dense ? 1 : 0;
  launches.push_back(
      make_launch(setting.helper("measure_blocks"), p.batch * p.k_heads, kSpreadThreads, route));
  launches.push_back(make_launch(setting.helper("route_blocks"),
                                 p.batch * p.q_heads * route.ctas.value, kRouteThreads, route));
}

}  // namespace b200_attn::host
