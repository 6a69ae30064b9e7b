#include "bindings/forward.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include <cstdint>
#include <stdexcept>

#include "host/launch.h"
#include "host/plan.h"

namespace b200_attn::bindings {
namespace {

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

}  // namespace

pybind11::tuple forward(Inputs inputs, const Options& options, bool with_lse) {
  const host::Call call = checked_call(inputs, options);
  const int32_t device_index = cuda_ordinal(inputs.query);
  const torch::stable::accelerator::DeviceGuard guard(device_index);
  host::Gpu& gpu = host::Gpu::get(device_index);
  gpu.make_current();

  const Buffers buffers = prepare(inputs, call, with_lse, gpu.device());
  if (buffers.plan) {
    const uint64_t workspace_address = address_of(buffers.workspace);
    const pybind11::gil_scoped_release released;  // a launch waits if the driver's queue is full
    CUstream stream = current_stream(device_index);
    for (host::Launch& launch : host::launches_of(*buffers.plan, workspace_address)) {
      gpu.launch(launch, stream);
    }
  }
  return pybind11::make_tuple(buffers.out, buffers.lse, buffers.copies,
                              buffers.choice.attention->index);
}

}  // namespace b200_attn::bindings
