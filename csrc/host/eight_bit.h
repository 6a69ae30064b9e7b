// What comes before an 8-bit kernel alone: a dual call's choice, and the operands' passes.
#pragma once

#include <optional>
#include <vector>

#include "eight_bit/params.h"
#include "host/choice.h"
#include "host/marked_keys.h"
#include "host/setting.h"
#include "host/sparse.h"

namespace b200_attn::host {

class EightBit {
 public:
  // A dual call needs `kept_tiles` of the masks' index.
  EightBit(const Setting& setting, const std::optional<Dual>& dual, const Buffer& kept_tiles,
           Workspace& workspace);

  void add_launches(const Setting& setting, const std::optional<Pooled>& pooled,
                    Launches& launches) const;

  void describe(const Setting& setting, AttentionParams& params) const;
  [[nodiscard]] Operands operands(const Setting& setting) const;
  [[nodiscard]] Pooled quantised(const Setting& setting, const Pooled& pooled) const;

  // The kernel that a dual call launches too, or null.
  [[nodiscard]] const Kernel* exact_kernel() const { return dual_ ? dual_->exact : nullptr; }
  [[nodiscard]] const Buffer& exact_tickets() const { return exact_tickets_; }

 private:
  // K and V, or their pooled rows.
  struct Quantised {
    Quantised() = default;
    Quantised(const Problem& problem, int64_t length, Workspace& workspace);

    [[nodiscard]] Operand keys(const Setting& setting) const;
    [[nodiscard]] Operand values(const Setting& setting) const;

    int64_t rows = 0;
    Buffer k, v, k_scales;
  };

  [[nodiscard]] uint64_t dual_tickets_address(const Setting& setting) const {
    return dual_ ? setting.address_of(setting.tickets) : 0;
  }
  [[nodiscard]] ChannelParams channel_params(const Setting& setting) const;
  [[nodiscard]] Launch choose_precision(const Setting& setting, const Dual& dual) const;
  [[nodiscard]] Launch measure_channels(const Setting& setting) const;
  [[nodiscard]] Launch finish_channels(const Setting& setting) const;
  [[nodiscard]] Scales scales(const Setting& setting, const Quantised& target) const;
  [[nodiscard]] Launch quantise(const Setting& setting, const Operands& inputs,
                                const KeyBits& used_in_k, const KeyBits& used_in_v,
                                const Quantised& target) const;

  std::optional<Dual> dual_;
  Buffer kept_tiles_, exact_tickets_;
  Buffer channel_ranges_, channels_, q_scales_, quantised_q_;
  Quantised keys_, pooled_;
  std::vector<MarkedKeys> used_;  // none if every key is; else of K, and then of V if that differs
};

}  // namespace b200_attn::host
