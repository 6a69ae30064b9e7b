// Turns a problem into kernel launches. It makes no CUDA call, so the PTX interpreter runs the
// same plan as the GPU.
#pragma once

#include <cstdint>
#include <optional>

#include "host/choice.h"
#include "host/eight_bit.h"
#include "host/masks.h"
#include "host/packed.h"
#include "host/setting.h"
#include "host/splits.h"

namespace b200_attn::host {

// Every choice that does not depend on where the workspace lies.
struct Plan {
  Setting setting;
  Workspace workspace;
  std::optional<Masks> masks;
  std::optional<Packed> packed;
  std::optional<EightBit> eight_bit;
  std::optional<Splits> splits;
};

// `choice` is what choose_kernel() gave for the problem's call.
Plan make_plan(const Problem& problem, const Choice& choice, int sm_count);

// In stream order. `workspace_address` is aligned to 256 bytes.
Launches launches_of(const Plan& plan, uint64_t workspace_address);

}  // namespace b200_attn::host
