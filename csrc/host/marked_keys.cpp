#include "host/marked_keys.h"

namespace b200_attn::host {

MarkedKeys::MarkedKeys(const Problem& problem, int64_t heads, const BlockMaskView& block_mask,
                       Workspace& workspace)
    : block_mask_(block_mask),
      table_{(problem.mask.batch_stride | block_mask.batch_stride) == 0 ? 1 : problem.batch,
             (problem.mask.head_stride | block_mask.head_stride) == 0 ? 1 : heads, 1,
             pooled_tiles(problem) * kKeyTile},
      bits_(workspace.add(table_.count(), sizeof(uint64_t))) {}

void MarkedKeys::add_counts(Workspace& workspace) {
  log_counts_ = workspace.add(table_.count(), sizeof(float));
  live_blocks_ = workspace.add(table_.count() / kBlockUnit, sizeof(uint64_t));
}

KeyBits MarkedKeys::bits(const Setting& setting) const {
  return {table_.table(setting.address_of(bits_), table_.keys)};
}

KeyBits MarkedKeys::live_blocks(const Setting& setting) const {
  return {table_.table(setting.address_of(live_blocks_), table_.keys / kBlockUnit)};
}

Launch MarkedKeys::mark_keys(const Setting& setting) const {
  const Problem& p = setting.problem;
  MarkParams params;
  params.mask = p.mask;
  params.block_mask = block_mask_;
  params.block_rows =
      to_int32(block_mask_.row_stride == 0 ? 1 : ceil_div(p.q_len, block_mask_.rows.value));
  params.group = to_int32(block_mask_.head_stride == 0 ? 1 : p.q_heads / table_.heads);
  params.kv_len = to_int32(p.kv_len);
  params.ctas = Divisor(to_int32(table_.keys / kMarkedBlocks));
  params.heads = Divisor(to_int32(table_.heads));
  params.bits_address = setting.address_of(bits_);
  params.log_counts_address = setting.address_of(log_counts_);
  params.live_blocks_address = setting.address_of(live_blocks_);
  return make_launch(setting.helper("mark_keys"), table_.count() / kMarkedBlocks, kHelperThreads,
                     params);
}

}  // namespace b200_attn::host
