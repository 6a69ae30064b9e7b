#include "host/launch.h"

#include <array>
#include <stdexcept>
#include <string>

#include "host/driver.h"
#include "host/tensor_maps.h"

namespace b200_attn::host {
namespace {

// Lets this thread load code while some stream is being captured into a graph.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { exchange_(&mode_); }
  ~RelaxedCaptureMode() { exchange_(&mode_); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;

 private:
  decltype(Driver::exchange_capture_mode) exchange_ = driver().exchange_capture_mode;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  check(driver().device_get_attribute(&value, which, device), "query", "the GPU");
  return value;
}

int architecture(CUdevice device) {
  const int major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (!is_built_for(major * 10 + minor)) {
    throw std::invalid_argument("query is on a GPU of compute capability " + std::to_string(major) +
                                "." + std::to_string(minor) + ", for which there is no kernel");
  }
  return major * 10 + minor;
}

}  // namespace

Gpu& Gpu::get(int ordinal) {
  static std::mutex mutex;
  // Never destroyed: another thread may still be launching while the process exits.
  static auto& gpus = *new std::map<int, Gpu>;
  const std::lock_guard lock(mutex);
  return gpus.try_emplace(ordinal, ordinal).first->second;
}

Gpu::Gpu(int ordinal) {
  const RelaxedCaptureMode relaxed;
  check(driver().device_get(&handle_, ordinal), "find", "the GPU");
  device_.arch = architecture(handle_);
  device_.sm_count = attribute(handle_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  check(driver().primary_context_retain(&primary_context_, handle_), "retain", "the CUDA context");
}

void Gpu::make_current() const {
  CUdevice current = 0;
  if (driver().context_get_device(&current) != CUDA_SUCCESS || current != handle_) {
    check(driver().context_set_current(primary_context_), "bind", "the CUDA context");
  }
}

CUkernel Gpu::loaded(const Kernel& built) {
  const std::lock_guard lock(mutex_);
  if (const auto found = kernels_.find(built.index); found != kernels_.end()) {
    return found->second;
  }
  const Driver& api = driver();
  const RelaxedCaptureMode relaxed;
  const char* const cubin = built.cubin.data();
  const std::string name(built.name);
  CUlibrary library = nullptr;
  check(api.library_load_data(&library, cubin, nullptr, nullptr, 0, nullptr, nullptr, 0), "load",
        name);
  CUkernel kernel = nullptr;
  check(api.library_get_kernel(&kernel, library, name.c_str()), "find", name);
  check(api.kernel_set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                 built.geometry.shared_bytes, kernel, handle_),
        "reserve shared memory for", name);
  // The driver loads lazily. Asking for the function makes it load now, in relaxed mode.
  CUfunction function = nullptr;
  check(api.kernel_get_function(&function, kernel), "load", name);
  return kernels_[built.index] = kernel;
}

void Gpu::launch(Launch& launch, CUstream stream) {
  CUkernel kernel = loaded(*launch.kernel);
  encode_tensor_maps(launch, driver().tensor_map_encode_tiled);

  std::array<CUlaunchAttribute, 2> attributes{};
  CUlaunchConfig config{};
  config.gridDimX = launch.grid;
  config.blockDimX = launch.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = launch.kernel->geometry.shared_bytes;
  config.hStream = stream;
  config.attrs = attributes.data();
  if (launch.cluster > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {launch.cluster, 1, 1};
  }
  CUlaunchAttribute& overlap = attributes[config.numAttrs++];
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  void* params = launch.params.data();
  // cuLaunchKernelEx takes a CUkernel in place of a CUfunction, and uses the stream's context.
  check(driver().launch_kernel(&config, reinterpret_cast<CUfunction>(kernel), &params, nullptr),
        "launch", launch.kernel->name);
}

}  // namespace b200_attn::host
