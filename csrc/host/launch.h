// Runs a plan's launches on a GPU. Any thread may call, also during graph capture.
#pragma once

#include <cuda.h>

#include <map>
#include <mutex>

#include "host/launch_args.h"
#include "host/problem.h"

namespace b200_attn::host {

class Gpu {
 public:
  // The GPU with this CUDA ordinal. Throws std::invalid_argument if the build has no kernels for
  // it. CUDA must have been initialised, as it has wherever a tensor lives on a GPU.
  static Gpu& get(int ordinal);

  explicit Gpu(int ordinal);

  [[nodiscard]] const Device& device() const { return device_; }

  // A thread that has made no CUDA call yet has no context, and launch() needs one.
  void make_current() const;

  // Encodes the launch's tensor maps into its parameters and enqueues it.
  void launch(Launch& launch, CUstream stream);

 private:
  CUkernel loaded(const Kernel& built);

  CUdevice handle_ = 0;
  CUcontext primary_context_ = nullptr;
  Device device_;
  std::mutex mutex_;                 // guards kernels_
  std::map<int, CUkernel> kernels_;  // by index in the table
};

}  // namespace b200_attn::host
