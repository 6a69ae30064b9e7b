// Turns a problem into kernel launches. It makes no CUDA call, so the PTX interpreter runs the
// same plan as the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "host/choice.h"
#include "host/kernels.h"
#include "host/launch_args.h"
#include "host/problem.h"

namespace b200_attn::host {

// Where in the call's scratch memory each part lies, if the call needs it. None needs an initial
// value.
struct Workspace {
  using Part = std::optional<size_t>;

  Part tickets;
  Part exact_tickets;  // of a fork, whose other tickets are the 8-bit kernel's
  Part partial_out, partial_stats;
  Part tile_states, norms, tile_index, kept_tiles;
  Part order;
  Part sequences;
  Part channel_ranges, channels, q_scales, k_scales, quantised_q, quantised_k, quantised_v;
  size_t bytes = 0;
};

// Every choice that does not depend on where the workspace lies.
struct Plan {
  Problem problem;
  const Kernel* attention = nullptr;
  std::optional<Fork> fork;
  int sm_count = 0;
  int cluster_size = 1;
  Schedule schedule;
  Workspace workspace;
};

// `choice` is what choose_kernel() gave for the problem's call.
Plan make_plan(const Problem& problem, const Choice& choice, int sm_count);

// In stream order. `workspace_address` is aligned to 256 bytes.
std::vector<Launch> launches_of(const Plan& plan, uint64_t workspace_address);

}  // namespace b200_attn::host
