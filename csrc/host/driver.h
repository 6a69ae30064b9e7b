// The CUDA driver's entry points. They are looked up on first use, so the extension imports on a
// machine with no driver and shares no CUDA runtime with PyTorch.
#pragma once

#include <cuda.h>

#include <string_view>

namespace b200_attn::host {

struct Driver {
  decltype(&cuGetErrorString) get_error_string;
  decltype(&cuDeviceGet) device_get;
  decltype(&cuDeviceGetAttribute) device_get_attribute;
  decltype(&cuDevicePrimaryCtxRetain) primary_context_retain;
  decltype(&cuCtxGetDevice) context_get_device;
  decltype(&cuCtxSetCurrent) context_set_current;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode;
  decltype(&cuLibraryLoadData) library_load_data;
  decltype(&cuLibraryGetKernel) library_get_kernel;
  decltype(&cuKernelGetFunction) kernel_get_function;
  decltype(&cuKernelSetAttribute) kernel_set_attribute;
  decltype(&cuTensorMapEncodeTiled) tensor_map_encode_tiled;
  decltype(&cuLaunchKernelEx) launch_kernel;
};

// The CUDA version that the driver supports, as 1000 * major + 10 * minor, or 0 with no driver.
int driver_version();

// A cubin needs a driver of its toolkit's major version.
inline constexpr int kMinDriverVersion = CUDA_VERSION / 1000 * 1000;

// Throws std::runtime_error if the driver is missing or too old.
const Driver& driver();

// Throws std::runtime_error, saying "could not <action> <subject>", unless the call succeeded.
void check(CUresult result, std::string_view action, std::string_view subject);

}  // namespace b200_attn::host
