// What the features of a plan share. Each of them has a file with its buffers and its launches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "host/kernels.h"
#include "host/launch_args.h"
#include "host/problem.h"

namespace b200_attn::host {

using Launches = std::vector<Launch>;

// The offset of a buffer in the call's scratch memory, if the call needs it. None needs an initial
// value.
using Buffer = std::optional<size_t>;

class Workspace {
 public:
  Buffer add(int64_t count, size_t bytes_each) {
    constexpr int64_t kAlignment = 256;
    const size_t offset = ceil_div(static_cast<int64_t>(bytes_), kAlignment) * kAlignment;
    bytes_ = offset + count * bytes_each;
    return offset;
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

struct Setting {
  Problem problem;
  const Kernel* attention = nullptr;
  int sm_count = 0;
  int cluster_size = 1;
  Schedule schedule;
  Buffer tickets = std::nullopt;
  uint64_t workspace_address = 0;  // known only for the launches

  // 0 for a buffer that the call does not need.
  [[nodiscard]] uint64_t address_of(const Buffer& buffer) const {
    return buffer ? workspace_address + *buffer : 0;
  }

  [[nodiscard]] const Kernel& helper(std::string_view name) const {
    return helper_kernel(attention->arch, name);
  }
};

// The grid of a kernel that ranks costs from 1 to `most_tiles`: a CTA for each octave.
inline int64_t octaves_up_to(int64_t most_tiles) { return ceil_log2(most_tiles + 1); }

}  // namespace b200_attn::host
