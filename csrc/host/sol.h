// What comes before a sparse kernel in a call of Sol-Attn: the blocks' means, and the router, which
// writes the call's block mask.
#pragma once

#include "host/setting.h"
#include "sparse/params.h"

namespace b200_attn::host {

class Router {
 public:
  Router(const Problem& problem, Workspace& workspace);

  void add_launches(const Setting& setting, const KeyBits& key_bits, Launches& launches) const;

  // The pooled keys and values.
  [[nodiscard]] Operand keys(const Setting& setting) const;
  [[nodiscard]] Operand values(const Setting& setting) const;

 private:
  Buffer q_means_, k_means_, v_means_, spreads_;
};

}  // namespace b200_attn::host
