// The tensors of one call: checked, copied where TMA cannot address them, and allocated. Nothing
// here needs a GPU.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>

#include "host/call.h"
#include "host/plan.h"

namespace b200_attn::bindings {

using torch::stable::Tensor;

struct Inputs {
  Tensor query, key, value;
  std::optional<Tensor> mask, block_mask;
  std::optional<Tensor> cu_seq_q, cu_seq_k;  // with them, query, key and value are packed
};

struct Options {
  bool is_causal = false;
  bool is_lower_right = false;  // where the diagonal lies, if there is one
  std::optional<double> scale;
  int64_t block_rows = 0;
  int64_t block_keys = 0;
  int64_t tuning = 0;     // a Tuning
  int64_t precision = 0;  // a Precision
  bool is_pinned = false;
  std::optional<double> least_density;
};

struct Buffers {
  host::Choice choice;
  Tensor out;
  std::optional<Tensor> lse = std::nullopt;
  std::optional<Tensor> workspace = std::nullopt;
  std::optional<host::Plan> plan = std::nullopt;  // absent if the results are complete
  int64_t copies = 0;                             // of query, key and value
};

// Throws std::invalid_argument, naming the argument, unless the kernels can serve the call.
host::Call checked_call(const Inputs& inputs, const Options& options);

// Replaces in `inputs` the tensors that it copies. They must outlive the launches' enqueueing.
Buffers prepare(Inputs& inputs, host::Call call, bool with_lse, const host::Device& device);

// 0 for no tensor.
uint64_t address_of(const std::optional<Tensor>& tensor);

}  // namespace b200_attn::bindings
