// A table of KeyBits, and the launch that writes it.
#pragma once

#include "host/setting.h"
#include "masks/params.h"

namespace b200_attn::host {

class MarkedKeys {
 public:
  // The keys of `heads` heads that attn_mask leaves, which must be absent or a bool mask of keys.
  // With a `block_mask`, only those in blocks that some row keeps.
  MarkedKeys(const Problem& problem, int64_t heads, const BlockMaskView& block_mask,
             Workspace& workspace);

  // Makes the launch count each block's keys too, for a tail.
  void add_counts(Workspace& workspace);

  [[nodiscard]] Launch mark_keys(const Setting& setting) const;

  [[nodiscard]] KeyBits bits(const Setting& setting) const;
  [[nodiscard]] KeyBits live_blocks(const Setting& setting) const;
  [[nodiscard]] const Buffer& log_counts() const { return log_counts_; }

 private:
  BlockMaskView block_mask_;
  MaskTiles table_;  // its `keys` are the blocks in a row, with the padding
  Buffer bits_, log_counts_, live_blocks_;
};

}  // namespace b200_attn::host
