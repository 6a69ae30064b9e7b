// A call's attn_mask and block_mask: the index of their tiles or the lists of their blocks, and the
// order of the work.
#pragma once

#include <optional>

#include "host/setting.h"
#include "host/sparse.h"
#include "masks/params.h"

namespace b200_attn::host {

class Masks {
 public:
  // With `counts_tiles`, the index also says how many tiles each of its rows keeps.
  Masks(const Setting& setting, bool counts_tiles, Workspace& workspace);

  // These also zero the tickets.
  void add_launches(const Setting& setting, Launches& launches) const;
  void describe(const Setting& setting, const Geometry& geometry, AttentionParams& params) const;

  [[nodiscard]] const Buffer& kept_tiles() const { return kept_tiles_; }
  [[nodiscard]] std::optional<Pooled> pooled(const Setting& setting) const {
    return sparse_ ? sparse_->pooled(setting) : std::nullopt;
  }

 private:
  [[nodiscard]] TileIndex tile_index(const Setting& setting) const;
  [[nodiscard]] TileStates tile_states(const Setting& setting) const;
  [[nodiscard]] Launch classify_mask_tiles(const Setting& setting) const;
  [[nodiscard]] Launch bound_scores(const Setting& setting) const;
  [[nodiscard]] Launch index_tiles(const Setting& setting) const;
  [[nodiscard]] Launch order_jobs(const Setting& setting) const;

  Buffer tile_states_, norms_, tile_index_, kept_tiles_, order_;
  std::optional<Sparse> sparse_;  // in place of the index
};

// For EntryRoute::kTiles: the mask as [batch, q head, query, key], in boxes of one panel.
TensorMapArgs mask_map(const Problem& problem, int box_rows);

}  // namespace b200_attn::host
