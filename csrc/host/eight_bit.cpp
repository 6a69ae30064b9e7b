#include "host/eight_bit.h"

#include <algorithm>
#include <cmath>

namespace b200_attn::host {
namespace {

// Of K and V, in the whole batch.
int64_t all_heads(const Problem& problem) {
  return problem.batch * (problem.k_heads + problem.v_heads);
}

// How many tiles of K or V each CTA of measure_channels reads.
// The CTAs make about one wave. More runs than this would slow finish_channels.
int64_t measured_run_tiles(const Problem& problem, int sm_count) {
  constexpr int64_t kMostRuns = 64;
  const int64_t heads = all_heads(problem);
  const int64_t runs =
      std::clamp<int64_t>(int64_t{kMeasureCtasPerSm} * sm_count / heads, 1, kMostRuns);
  return ceil_div(ceil_div(problem.kv_len, kKeyTile), runs);
}

}  // namespace

EightBit::Quantised::Quantised(const Problem& problem, int64_t length, Workspace& workspace)
    : rows(length) {
  const int64_t tiles = ceil_div(rows, kKeyTile);
  k = workspace.add(problem.batch * problem.k_heads * rows, kEightBitHeadDim);
  v = workspace.add(problem.batch * problem.v_heads * tiles * kKeyTile, kEightBitHeadDim);
  k_scales = workspace.add(problem.batch * problem.k_heads * tiles, kHalves * sizeof(float));
}

Operand EightBit::Quantised::keys(const Setting& setting) const {
  return dense_operand(setting.address_of(k), setting.problem.k_heads, rows, 1);
}

Operand EightBit::Quantised::values(const Setting& setting) const {
  // Transposed, a tile or a block takes as many rows as it has keys, and so begins at its first
  // key.
  static_assert(kEightBitHeadDim == kKeyTile);
  return dense_operand(setting.address_of(v), setting.problem.v_heads,
                       ceil_div(rows, kKeyTile) * kKeyTile, 1);
}

EightBit::EightBit(const Setting& setting, const std::optional<Dual>& dual,
                   const Buffer& kept_tiles, Workspace& workspace)
    : dual_(dual), kept_tiles_(kept_tiles) {
  if (dual) {
    exact_tickets_ = workspace.add(1, sizeof(int32_t));
  }
  const Problem& p = setting.problem;
  const int64_t key_tiles = setting.schedule.key_tiles.value;
  const int64_t queries = p.batch * p.q_heads * p.q_len;
  const int64_t channels = all_heads(p) * kEightBitHeadDim;
  const int64_t runs = ceil_div(key_tiles, measured_run_tiles(p, setting.sm_count));
  channel_ranges_ = workspace.add(channels * runs, sizeof(ChannelRange));
  channels_ = workspace.add(channels, sizeof(Channel));
  q_scales_ = workspace.add(queries, sizeof(QueryScale));
  quantised_q_ = workspace.add(queries, kEightBitHeadDim);
  keys_ = {p, p.kv_len, workspace};
  if (p.sol) {
    pooled_ = {p, ceil_div(p.kv_len, kBlockUnit), workspace};
  }
  // Sol-Attn keeps each block for its own queries, at least.
  const BlockMaskView blocks = p.sol ? BlockMaskView{} : p.block_mask;
  if (p.has_attn_mask() || blocks.address != 0) {
    used_.emplace_back(p, p.k_heads, blocks, workspace);
  }
  if (blocks.head_stride != 0 && p.v_heads != p.k_heads) {
    used_.emplace_back(p, p.v_heads, blocks, workspace);
  }
}

void EightBit::add_launches(const Setting& setting, const std::optional<Pooled>& pooled,
                            Launches& launches) const {
  if (dual_) {
    launches.push_back(choose_precision(setting, *dual_));
  }
  for (const MarkedKeys& used : used_) {
    launches.push_back(used.mark_keys(setting));
  }
  launches.push_back(measure_channels(setting));
  launches.push_back(finish_channels(setting));
  const ChannelParams measured = channel_params(setting);
  launches.push_back(
      quantise(setting, setting.problem.operands(), measured.used_in_k, measured.used_in_v, keys_));
  if (pooled) {  // a mean lies within the range of its values, so their scales suit it
    const Operand no_queries{{}, 1, 0};
    launches.push_back(
        quantise(setting, {no_queries, pooled->k, pooled->v}, pooled->live, pooled->live, pooled_));
  }
}

void EightBit::describe(const Setting& setting, AttentionParams& params) const {
  params.scales = scales(setting, keys_);
  params.gathering.tail.k_scales_address = setting.address_of(pooled_.k_scales);
}

Operands EightBit::operands(const Setting& setting) const {
  const Problem& p = setting.problem;
  return {dense_operand(setting.address_of(quantised_q_), p.q_heads, p.q_len, 1),
          keys_.keys(setting), keys_.values(setting)};
}

Pooled EightBit::quantised(const Setting& setting, const Pooled& pooled) const {
  return {pooled_.keys(setting), pooled_.values(setting), pooled.live};
}

ChannelParams EightBit::channel_params(const Setting& setting) const {
  const Problem& p = setting.problem;
  ChannelParams params;
  params.k = row_tiles(p, p.operands().k);
  params.v = row_tiles(p, p.operands().v);
  if (!used_.empty()) {
    params.used_in_k = used_.front().bits(setting);
    params.used_in_v = used_.back().bits(setting);
  }
  params.dtype = p.dtype;
  params.k_heads = to_int32(p.batch * p.k_heads);
  params.run_tiles = to_int32(measured_run_tiles(p, setting.sm_count));
  params.runs = Divisor(to_int32(ceil_div(params.k.tiles.value, params.run_tiles)));
  params.ranges_address = setting.address_of(channel_ranges_);
  params.channels_address = setting.address_of(channels_);
  params.dual_tickets_address = dual_tickets_address(setting);
  return params;
}

Scales EightBit::scales(const Setting& setting, const Quantised& target) const {
  const int64_t k_channels = setting.problem.batch * setting.problem.k_heads * kEightBitHeadDim;
  return {setting.address_of(q_scales_), setting.address_of(target.k_scales),
          setting.address_of(channels_) + k_channels * sizeof(Channel),
          to_int32(setting.problem.k_heads), to_int32(setting.problem.v_heads)};
}

Launch EightBit::choose_precision(const Setting& setting, const Dual& dual) const {
  const MaskTiles tiles = indexed_tiles(setting.problem);
  DualParams params;
  params.kept_address = setting.address_of(kept_tiles_);
  params.rows = to_int32(tiles.all_rows());
  params.least_tiles =
      to_int32(std::llround(dual.least_density * static_cast<double>(tiles.count())));
  params.jobs = setting.schedule.jobs;
  params.eight_bit_tickets_address = setting.address_of(setting.tickets);
  params.exact_tickets_address = setting.address_of(exact_tickets_);
  return make_launch(setting.helper("choose_precision"), 1, kRankingThreads, params);
}

Launch EightBit::measure_channels(const Setting& setting) const {
  const ChannelParams params = channel_params(setting);
  const int64_t ctas = all_heads(setting.problem) * params.runs.value;
  return make_launch(setting.helper("measure_channels"), ctas, kHelperThreads, params);
}

Launch EightBit::finish_channels(const Setting& setting) const {
  return make_launch(setting.helper("finish_channels"), all_heads(setting.problem),
                     kEightBitHeadDim, channel_params(setting));
}

Launch EightBit::quantise(const Setting& setting, const Operands& inputs, const KeyBits& used_in_k,
                          const KeyBits& used_in_v, const Quantised& target) const {
  const Problem& p = setting.problem;
  QuantiseParams params;
  params.q = row_tiles(p, inputs.q);
  params.k = row_tiles(p, inputs.k);
  params.v = row_tiles(p, inputs.v);
  params.used_in_k = used_in_k;
  params.used_in_v = used_in_v;
  params.dtype = p.dtype;
  params.log_scale = log_scale_of(p.scale);
  params.k_group = Divisor(to_int32(p.q_heads / p.k_heads));
  params.interleaves_keys = setting.attention->geometry.interleaves_keys ? 1 : 0;
  params.by_blocks = setting.attention->is_sparse() ? 1 : 0;
  params.k_channels_address = setting.address_of(channels_);
  params.scales = scales(setting, target);
  params.q_address = setting.address_of(quantised_q_);
  params.k_address = setting.address_of(target.k);
  params.v_address = setting.address_of(target.v);
  params.dual_tickets_address = dual_tickets_address(setting);
  const int64_t tiles = int64_t{params.q.count} + params.k.count + params.v.count;
  const int64_t wave = int64_t{quantise_ctas_per_sm(setting.attention->arch)} * setting.sm_count;
  return make_launch(setting.helper("quantise"), std::min(tiles, wave), kHelperThreads, params);
}

}  // namespace b200_attn::host
