// The results of the items that are split along the keys, and their merging.
#pragma once

#include "host/setting.h"

namespace b200_attn::host {

class Splits {
 public:
  Splits(const Setting& setting, Workspace& workspace);

  [[nodiscard]] Partials partials(const Setting& setting) const {
    return {setting.address_of(out_), setting.address_of(stats_)};
  }
  [[nodiscard]] Launch merge_splits(const Setting& setting) const;

 private:
  Buffer out_, stats_;
};

}  // namespace b200_attn::host
