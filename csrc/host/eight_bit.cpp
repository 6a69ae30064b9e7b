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

KeyUse key_use(const Problem& problem) {
  const BlockMaskView& blocks = problem.block_mask;
  const int64_t rows = blocks.row_stride == 0 ? 1 : ceil_div(problem.q_len, blocks.rows.value);
  return {problem.mask, blocks, to_int32(problem.q_heads), Divisor(to_int32(rows))};
}

Operand quantised(uint64_t address, int64_t heads, int64_t rows) {
  const int64_t head_stride = rows * kEightBitHeadDim;
  return {{address, heads * head_stride, head_stride, kEightBitHeadDim}, heads, rows, 1};
}

}  // namespace

EightBit::EightBit(const Setting& setting, const std::optional<Fork>& fork,
                   const Buffer& kept_tiles, Workspace& workspace)
    : fork_(fork), kept_tiles_(kept_tiles) {
  if (fork) {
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
  k_scales_ = workspace.add(p.batch * p.k_heads * key_tiles, sizeof(float));
  quantised_q_ = workspace.add(queries, kEightBitHeadDim);
  quantised_k_ = workspace.add(p.batch * p.k_heads * p.kv_len, kEightBitHeadDim);
  quantised_v_ = workspace.add(p.batch * p.v_heads * key_tiles * kKeyTile, kEightBitHeadDim);
}

void EightBit::add_launches(const Setting& setting, Launches& launches) const {
  if (fork_) {
    launches.push_back(choose_precision(setting, *fork_));
  }
  launches.push_back(measure_channels(setting));
  launches.push_back(finish_channels(setting));
  launches.push_back(quantise(setting));
}

Operands EightBit::operands(const Setting& setting) const {
  const Problem& p = setting.problem;
  // A transposed tile has as many rows as it has keys, so the loader finds it at its first key.
  static_assert(kEightBitHeadDim == kKeyTile);
  return {quantised(setting.address_of(quantised_q_), p.q_heads, p.q_len),
          quantised(setting.address_of(quantised_k_), p.k_heads, p.kv_len),
          quantised(setting.address_of(quantised_v_), p.v_heads,
                    ceil_div(p.kv_len, kKeyTile) * kKeyTile)};
}

ChannelParams EightBit::channel_params(const Setting& setting) const {
  const Problem& p = setting.problem;
  ChannelParams params;
  params.k = row_blocks(p, p.k, p.k_heads, p.kv_len);
  params.v = row_blocks(p, p.v, p.v_heads, p.kv_len);
  params.use = key_use(p);
  params.dtype = p.dtype;
  params.k_heads = to_int32(p.batch * p.k_heads);
  params.run_tiles = to_int32(measured_run_tiles(p, setting.sm_count));
  params.runs = Divisor(to_int32(ceil_div(params.k.blocks.value, params.run_tiles)));
  params.ranges_address = setting.address_of(channel_ranges_);
  params.channels_address = setting.address_of(channels_);
  params.fork_tickets_address = fork_tickets_address(setting);
  return params;
}

Scales EightBit::scales(const Setting& setting) const {
  const int64_t k_channels = setting.problem.batch * setting.problem.k_heads * kEightBitHeadDim;
  return {setting.address_of(q_scales_), setting.address_of(k_scales_),
          setting.address_of(channels_) + k_channels * sizeof(Channel),
          to_int32(setting.problem.k_heads), to_int32(setting.problem.v_heads)};
}

Launch EightBit::choose_precision(const Setting& setting, const Fork& fork) const {
  const MaskTiles tiles = indexed_tiles(setting.problem);
  ForkParams params;
  params.kept_address = setting.address_of(kept_tiles_);
  params.rows = to_int32(tiles.all_rows());
  params.least_tiles =
      to_int32(std::llround(fork.least_density * static_cast<double>(tiles.count())));
  params.entries = setting.schedule.entries;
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

Launch EightBit::quantise(const Setting& setting) const {
  const Problem& p = setting.problem;
  QuantiseParams params;
  params.q = row_blocks(p, p.q, p.q_heads, p.q_len);
  params.k = row_blocks(p, p.k, p.k_heads, p.kv_len);
  params.v = row_blocks(p, p.v, p.v_heads, p.kv_len);
  params.use = key_use(p);
  params.dtype = p.dtype;
  params.log_scale = log_scale_of(p.scale);
  params.k_group = Divisor(to_int32(p.q_heads / p.k_heads));
  params.interleaves_keys = setting.attention->geometry.interleaves_keys ? 1 : 0;
  params.k_channels_address = setting.address_of(channels_);
  params.scales = scales(setting);
  params.q_address = setting.address_of(quantised_q_);
  params.k_address = setting.address_of(quantised_k_);
  params.v_address = setting.address_of(quantised_v_);
  params.fork_tickets_address = fork_tickets_address(setting);
  const int64_t blocks = int64_t{params.q.count} + params.k.count + params.v.count;
  const int64_t wave = int64_t{quantise_ctas_per_sm(setting.attention->arch)} * setting.sm_count;
  return make_launch(setting.helper("quantise"), std::min(blocks, wave), kHelperThreads, params);
}

}  // namespace b200_attn::host
