// Runs one call on its GPU.
#pragma once

#include <pybind11/pybind11.h>

#include "bindings/buffers.h"

namespace b200_attn::bindings {

// Returns the output, the log-sum-exp or None, how many inputs had to be copied, and the attention
// kernel's index in the table. For a dual call that is the 8-bit kernel's.
pybind11::tuple forward(Inputs inputs, const Options& options, bool with_lse);

}  // namespace b200_attn::bindings
