// Fills in the parameters and the grid of each kernel of a plan.
#pragma once

#include <cstdint>
#include <string_view>

#include "host/plan.h"

namespace b200_attn::host {

class LaunchBuilder {
 public:
  LaunchBuilder(const Plan& plan, uint64_t workspace_address)
      : plan_(plan), problem_(plan.problem), workspace_address_(workspace_address) {}

  // In attention_launch.cpp.
  [[nodiscard]] Launch attention(const Kernel& kernel, const Workspace::Part& tickets) const;

  // In helper_launches.cpp.
  [[nodiscard]] Launch reset_tickets() const;
  [[nodiscard]] Launch classify_mask_tiles() const;
  [[nodiscard]] Launch bound_scores() const;
  [[nodiscard]] Launch index_tiles() const;
  [[nodiscard]] Launch order_entries() const;
  [[nodiscard]] Launch list_sequences() const;
  [[nodiscard]] Launch merge_splits() const;

  // In quantise_launches.cpp.
  [[nodiscard]] Launch choose_precision(const Fork& fork) const;
  [[nodiscard]] Launch measure_channels() const;
  [[nodiscard]] Launch finish_channels() const;
  [[nodiscard]] Launch quantise() const;

 private:
  // 0 for a part that the call does not need.
  [[nodiscard]] uint64_t address_of(const Workspace::Part& part) const {
    return part ? workspace_address_ + *part : 0;
  }

  [[nodiscard]] const Kernel& helper(std::string_view name) const {
    return helper_kernel(plan_.attention->arch, name);
  }

  [[nodiscard]] Partials partials() const {
    return {address_of(plan_.workspace.partial_out), address_of(plan_.workspace.partial_stats)};
  }

  [[nodiscard]] uint64_t fork_tickets_address() const {
    return plan_.fork ? address_of(plan_.workspace.tickets) : 0;
  }

  [[nodiscard]] TileIndex tile_index() const;
  [[nodiscard]] LseView lse() const;
  [[nodiscard]] RowBlocks row_blocks(const TensorView& view, int64_t heads, int64_t rows) const;
  [[nodiscard]] KeyUse key_use() const;
  [[nodiscard]] ChannelParams channel_params() const;
  [[nodiscard]] Scales scales() const;

  const Plan& plan_;
  const Problem& problem_;
  uint64_t workspace_address_;
};

}  // namespace b200_attn::host
