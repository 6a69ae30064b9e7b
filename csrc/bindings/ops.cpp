// The torch ops, on LibTorch's stable ABI. Python completes them.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "bindings/buffers.h"
#include "host/launch.h"
#include "host/plan.h"

namespace b200_attn::bindings {
namespace {

using OptionalTensor = std::optional<Tensor>;

CUstream current_stream(int32_t device_index) {
  // Looked up at run time, so that the extension also loads beside a CPU-only torch.
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol =
        library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) {
      throw std::runtime_error("b200_attn: this build of torch does not support CUDA");
    }
    return reinterpret_cast<GetStream>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get_stream(device_index, &stream));
  return static_cast<CUstream>(stream);
}

// Returns the output, the log-sum-exp if asked for, how many inputs had to be copied, and the
// attention kernel's index in the table. For a fork that is the 8-bit kernel's, and the GPU counts
// which one ran in the Tally whose index is `tally`.
std::tuple<Tensor, OptionalTensor, int64_t, int64_t> forward(
    Tensor query, Tensor key, Tensor value, OptionalTensor mask, bool is_causal,
    std::optional<double> scale, bool with_lse, bool is_lower_right, OptionalTensor block_mask,
    int64_t block_rows, int64_t block_keys, OptionalTensor cu_seq_q, OptionalTensor cu_seq_k,
    int64_t tuning, int64_t precision, bool is_pinned, std::optional<double> least_density,
    std::optional<int64_t> tally) {
  Inputs inputs{std::move(query),      std::move(key),      std::move(value),   std::move(mask),
                std::move(block_mask), std::move(cu_seq_q), std::move(cu_seq_k)};
  const host::Call call =
      checked_call(inputs, {is_causal, is_lower_right, scale, block_rows, block_keys, tuning,
                            precision, is_pinned, least_density});
  if (!inputs.query.is_cuda()) {
    throw std::invalid_argument("query must be on a CUDA device");
  }
  const int32_t device_index = inputs.query.get_device_index();
  const torch::stable::accelerator::DeviceGuard guard(device_index);
  host::Gpu& gpu = host::Gpu::get(device_index);
  gpu.make_current();

  Buffers buffers = prepare(inputs, call, with_lse, gpu.device());
  if (buffers.plan) {
    CUstream stream = current_stream(device_index);
    const uint64_t tally_address = buffers.choice.fork && tally ? gpu.tally_address(*tally) : 0;
    for (host::Launch& launch :
         host::launches_of(*buffers.plan, address_of(buffers.workspace), tally_address)) {
      gpu.launch(launch, stream);
    }
  }
  return {std::move(buffers.out), std::move(buffers.lse), buffers.copies,
          buffers.choice.attention->index};
}

}  // namespace

STABLE_TORCH_LIBRARY(b200_attn, library) {
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
      "bool is_causal=False, float? scale=None, bool with_lse=False) -> (Tensor, Tensor)");
  library.def(
      "_forward(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, "
      "float? scale, bool with_lse, bool lower_right=False, Tensor? block_mask=None, "
      "int block_rows=128, int block_keys=128, Tensor? cu_seq_q=None, Tensor? cu_seq_k=None, "
      "int tuning=0, int precision=0, bool pinned=False, float? least_density=None, "
      "int? tally=None) -> (Tensor, Tensor?, int, int)");
}

// Registered for every device, so that a tensor on the wrong one is named in the error.
STABLE_TORCH_LIBRARY_IMPL(b200_attn, CompositeExplicitAutograd, library) {
  library.impl("_forward", TORCH_BOX(&forward));
}

}  // namespace b200_attn::bindings
