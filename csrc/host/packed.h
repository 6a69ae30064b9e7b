// The list of the sequences that a call packs along its rows.
#pragma once

#include "host/setting.h"

namespace b200_attn::host {

class Packed {
 public:
  Packed(const Setting& setting, Workspace& workspace)
      : sequences_(workspace.add(listed_sequences(setting.problem), sizeof(Sequence))) {}

  // It also zeroes the tickets.
  [[nodiscard]] Launch list_sequences(const Setting& setting) const;
  void describe(const Setting& setting, AttentionParams& params) const;

 private:
  Buffer sequences_;
};

// Turns the batch of a packed tensor's map into the windows that `Sequence` describes.
TensorMapArgs in_windows(TensorMapArgs map);

}  // namespace b200_attn::host
