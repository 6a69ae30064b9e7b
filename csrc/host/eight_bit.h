// What comes before an 8-bit kernel alone: a fork's choice, and the operands' passes.
#pragma once

#include "eight_bit/params.h"
#include "host/choice.h"
#include "host/setting.h"

namespace b200_attn::host {

class EightBit {
 public:
  // A fork needs `kept_tiles` of the masks' index.
  EightBit(const Setting& setting, const std::optional<Fork>& fork, const Buffer& kept_tiles,
           Workspace& workspace);

  void add_launches(const Setting& setting, Launches& launches) const;

  [[nodiscard]] Scales scales(const Setting& setting) const;
  [[nodiscard]] Operands operands(const Setting& setting) const;

  // The kernel that a fork launches too, or null.
  [[nodiscard]] const Kernel* exact_kernel() const { return fork_ ? fork_->exact : nullptr; }
  [[nodiscard]] const Buffer& exact_tickets() const { return exact_tickets_; }

 private:
  [[nodiscard]] uint64_t fork_tickets_address(const Setting& setting) const {
    return fork_ ? setting.address_of(setting.tickets) : 0;
  }
  [[nodiscard]] ChannelParams channel_params(const Setting& setting) const;
  [[nodiscard]] Launch choose_precision(const Setting& setting, const Fork& fork) const;
  [[nodiscard]] Launch measure_channels(const Setting& setting) const;
  [[nodiscard]] Launch finish_channels(const Setting& setting) const;
  [[nodiscard]] Launch quantise(const Setting& setting) const;

  std::optional<Fork> fork_;
  Buffer kept_tiles_, exact_tickets_;
  Buffer channel_ranges_, channels_, q_scales_, k_scales_, quantised_q_, quantised_k_, quantised_v_;
};

}  // namespace b200_attn::host
