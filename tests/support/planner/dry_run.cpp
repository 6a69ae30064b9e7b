// An op that does all that b200_attn::_forward does short of launching, on any device.
#include <torch/csrc/stable/library.h>

#include <tuple>
#include <utility>

#include "bindings/buffers.h"

namespace b200_attn::bindings {
namespace {

using OptionalTensor = std::optional<Tensor>;

// Returns the query, key and value that the kernels would read, then the output, log-sum-exp and
// workspace, the number of copies, and the attention kernel's index.
std::tuple<Tensor, Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, int64_t, int64_t>
dry_run(int64_t arch, int64_t sm_count, Tensor query, Tensor key, Tensor value, OptionalTensor mask,
        bool is_causal, std::optional<double> scale, bool with_lse, bool is_lower_right,
        OptionalTensor block_mask, int64_t block_rows, int64_t block_keys, OptionalTensor cu_seq_q,
        OptionalTensor cu_seq_k, int64_t tuning, int64_t precision, bool is_pinned,
        std::optional<double> least_density) {
  Inputs inputs{std::move(query),      std::move(key),      std::move(value),   std::move(mask),
                std::move(block_mask), std::move(cu_seq_q), std::move(cu_seq_k)};
  const host::Call call =
      checked_call(inputs, {is_causal, is_lower_right, scale, block_rows, block_keys, tuning,
                            precision, is_pinned, least_density});
  const host::Device device{static_cast<int>(arch), static_cast<int>(sm_count)};
  const Buffers buffers = prepare(inputs, call, with_lse, device);
  return {inputs.query, inputs.key,        inputs.value,   buffers.out,
          buffers.lse,  buffers.workspace, buffers.copies, buffers.choice.attention->index};
}

}  // namespace

STABLE_TORCH_LIBRARY(b200_attn_planner, library) {
  library.def(
      "dry_run(int arch, int sm_count, Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
      "bool is_causal, float? scale, bool with_lse, bool lower_right, Tensor? block_mask, "
      "int block_rows, int block_keys, Tensor? cu_seq_q, Tensor? cu_seq_k, int tuning, "
      "int precision, bool pinned, float? least_density) -> "
      "(Tensor, Tensor, Tensor, Tensor, Tensor?, Tensor?, int, int)");
}

STABLE_TORCH_LIBRARY_IMPL(b200_attn_planner, CompositeExplicitAutograd, library) {
  library.impl("dry_run", TORCH_BOX(&dry_run));
}

}  // namespace b200_attn::bindings
