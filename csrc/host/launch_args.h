// One kernel launch, described with no CUDA call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "host/kernels.h"

namespace b200_attn::host {

// The arguments of cuTensorMapEncodeTiled for a rank-5 map, innermost dimension first. Every map
// has element strides of 1, no interleave, the 128-byte swizzle and 256-byte L2 promotion, and
// fills what lies out of bounds with zeros.
struct TensorMapArgs {
  size_t param_offset = 0;            // where the 128 encoded bytes belong in Launch::params
  int element_bytes = kElementBytes;  // 1 or 2; TMA only moves the bits
  uint64_t address = 0;
  std::array<uint64_t, 5> sizes{};
  std::array<uint64_t, 4> stride_bytes{};  // of dimensions 1 to 4
  std::array<uint32_t, 5> box{};
  bool overhangs = false;  // it reaches beyond its memory, as the windows of packed sequences do
};

// Every kernel begins with griddepcontrol.wait, and is launched so that its set-up may overlap the
// end of the one before.
struct Launch {
  const Kernel* kernel = nullptr;
  uint32_t grid = 0;     // CTAs, along x
  uint32_t threads = 0;  // along x
  uint32_t cluster = 1;
  std::vector<std::byte> params;  // the kernel's only parameter, with its tensor maps left zero
  std::vector<TensorMapArgs> tensor_maps;
};

template <class Params>
Launch make_launch(const Kernel& kernel, int64_t grid, int threads, const Params& params) {
  Launch launch;
  launch.kernel = &kernel;
  launch.grid = static_cast<uint32_t>(grid);
  launch.threads = threads;
  launch.params.resize(sizeof(Params));
  std::memcpy(launch.params.data(), &params, sizeof(Params));
  return launch;
}

}  // namespace b200_attn::host
