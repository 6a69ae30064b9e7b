// The masks of a call that a sparse kernel serves: the lists of its blocks, and what goes into
// them.
#pragma once

#include <optional>

#include "host/marked_keys.h"
#include "host/setting.h"
#include "host/sol.h"
#include "sparse/params.h"

namespace b200_attn::host {

// Sol-Attn's pooled keys and values, and which of them stand for some key.
struct Pooled {
  Operand k, v;
  KeyBits live;
};

class Sparse {
 public:
  // Throws std::overflow_error if the lists are too long.
  Sparse(const Setting& setting, Workspace& workspace);

  // `states` are those of an attn_mask that is no bool mask of keys. `kept_tiles`: see IndexParams.
  void add_launches(const Setting& setting, const TileStates& states, const Buffer& kept_tiles,
                    Launches& launches) const;
  void describe(const Setting& setting, Gathering& gathering) const;

  [[nodiscard]] BlockLists lists(const Setting& setting) const;
  [[nodiscard]] std::optional<Pooled> pooled(const Setting& setting) const;

 private:
  [[nodiscard]] KeyBits key_bits(const Setting& setting) const;
  [[nodiscard]] TileTable tail_bits(const Setting& setting) const;

  MaskTiles tiles_;
  int64_t tail_tiles_;
  int64_t list_length_;
  Buffer lists_, tail_bits_;
  std::optional<MarkedKeys> keys_;
  std::optional<Router> router_;
};

}  // namespace b200_attn::host
