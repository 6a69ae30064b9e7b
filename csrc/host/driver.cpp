#include "host/driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace b200_attn::host {
namespace {

void* driver_library() {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  return library;
}

template <typename Function>
void look_up(Function& function, const char* name) {
  function = reinterpret_cast<Function>(dlsym(driver_library(), name));
  if (function == nullptr) {
    throw std::runtime_error(std::string("b200_attn: the NVIDIA driver lacks ") + name);
  }
}

Driver load_driver() {
  if (driver_version() < kMinDriverVersion) {
    throw std::runtime_error("b200_attn: this build needs an NVIDIA driver for CUDA " +
                             std::to_string(kMinDriverVersion / 1000));
  }
  Driver api{};
  look_up(api.get_error_string, "cuGetErrorString");
  look_up(api.device_get, "cuDeviceGet");
  look_up(api.device_get_attribute, "cuDeviceGetAttribute");
  look_up(api.primary_context_retain, "cuDevicePrimaryCtxRetain");
  look_up(api.context_get_device, "cuCtxGetDevice");
  look_up(api.context_set_current, "cuCtxSetCurrent");
  look_up(api.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  look_up(api.library_load_data, "cuLibraryLoadData");
  look_up(api.library_get_kernel, "cuLibraryGetKernel");
  look_up(api.kernel_get_function, "cuKernelGetFunction");
  look_up(api.kernel_set_attribute, "cuKernelSetAttribute");
  look_up(api.tensor_map_encode_tiled, "cuTensorMapEncodeTiled");
  look_up(api.launch_kernel, "cuLaunchKernelEx");
  return api;
}

}  // namespace

int driver_version() {
  if (driver_library() == nullptr) {
    return 0;
  }
  decltype(&cuDriverGetVersion) get_version = nullptr;
  look_up(get_version, "cuDriverGetVersion");
  int version = 0;
  return get_version(&version) == CUDA_SUCCESS ? version : 0;
}

const Driver& driver() {
  static const Driver api = load_driver();
  return api;
}

void check(CUresult result, std::string_view action, std::string_view subject) {
  if (result == CUDA_SUCCESS) {
    return;
  }
  const char* cause = nullptr;
  driver().get_error_string(result, &cause);
  throw std::runtime_error("b200_attn: could not " + std::string(action) + " " +
                           std::string(subject) + ": CUDA error " + std::to_string(result) + ": " +
                           (cause != nullptr ? cause : "unknown"));
}

}  // namespace b200_attn::host
