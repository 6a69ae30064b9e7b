// The kernels of this build, as variants.def lists them.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base.h"

namespace b200_attn::host {

// The calls that an attention kernel serves.
struct Features {
  DataType dtype = DataType::kBf16;  // of the caller's tensors
  int head_dim = 0;
  Masking masking = Masking::kNone;
  Tuning tuning = Tuning::kDefault;
  Precision precision = Precision::kExact;
};

// What the plan needs to know of an attention kernel's Config.
struct Geometry {
  int threads = 0;
  int shared_bytes = 0;
  int max_cluster = 0;
  bool pairs_mmas = false;  // it runs only in pairs, each CTA with half of every tile of K and V
  int tile_rows = 0;        // of Q, in one TMA load
  int cta_rows = 0;         // of Q, that one CTA computes at a time
  int group_rows = 0;       // of Q, in one product
  int store_rows = 0;       // of the output, in one TMA store
  int mask_run = 0;         // adjacent mask entries that a thread reads at once
  int entry_rows = 0;       // of the mask, in one TMA load; 0 if it buffers no entries
  bool interleaves_keys = false;  // of quantised V: see eight_bit/quantise_values.cuh
};

struct Kernel {
  int index = 0;          // in kernels()
  int arch = 0;           // compute capability, major * 10 + minor
  std::string_view name;  // of the cubin's one kernel
  std::string_view cubin;
  std::optional<Features> features;  // absent for a helper
  Geometry geometry;                 // zeros for a helper

  [[nodiscard]] bool is_sparse() const { return features && features->masking == Masking::kSparse; }
  [[nodiscard]] bool is_eight_bit() const {
    return features && features->precision == Precision::kEightBit;
  }
};

const std::vector<Kernel>& kernels();

bool is_built_for(int arch);

// Null if the build has no such row.
const Kernel* find_attention(int arch, const Features& wanted);

const Kernel& helper_kernel(int arch, std::string_view name);

// Empty if the build leaves that kernel out. setup.py generates the definition.
std::string_view embedded_cubin(int arch, std::string_view name);

}  // namespace b200_attn::host
