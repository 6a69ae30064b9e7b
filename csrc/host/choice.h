// Which attention kernel a call gets.
#pragma once

#include <cstdint>
#include <optional>

#include "host/kernels.h"

namespace b200_attn::host {

// What the rules about speed look at.
struct Workload {
  int sm_count = 0;
  int64_t heads = 0;  // of the queries, in the whole batch
  int64_t kv_len = 0;
  int64_t group = 1;  // query heads for each head of K and V, or the fewer of the two
};

struct Demand {
  DataType dtype = DataType::kBf16;
  int head_dim = 0;
  bool has_attn_mask = false;
  int64_t block_rows = 0, block_keys = 0;  // the sides of block_mask's blocks, or 0 with none
  Tuning tuning = Tuning::kDefault;        // a preference, which the call may not suit
  bool is_causal_or_packed = false;
  int64_t q_len = 0;
  // Absent for packed sequences, whose lengths the host does not know, and for a pinned call.
  std::optional<Workload> workload = std::nullopt;
  // A preference too. It is exact for a call whose mask or scale the 8-bit kernels cannot take.
  Precision precision = Precision::kExact;
  // With it, a pinned call that is masked and gets 8 bits is a dual call at this density.
  std::optional<double> least_density = std::nullopt;
};

// Whether 8 bits pay under a mask depends on how much it keeps, which only the GPU can see without
// a wait. So such a call has a second attention kernel, and eight_bit/choose_precision.cu picks
// one.
struct Dual {
  const Kernel* exact = nullptr;  // it has the 8-bit kernel's tiles, so the two share a schedule
  double least_density = 0;       // the share of the tiles from which 8 bits are taken
};

struct Choice {
  const Kernel* attention = nullptr;  // of a dual call, the 8-bit one
  std::optional<Dual> dual = std::nullopt;
};

// How an attn_mask varies.
struct MaskKind {
  bool is_bool = true;
  bool varies_by_row = false;
  bool varies_by_head = false;
};

// `wanted`, unless the 8-bit kernels cannot take this mask or scale. `is_grouped` says that K or V
// has fewer heads than Q.
Precision precision_for(Precision wanted, MaskKind mask, bool is_grouped, double scale);

// The default stands in for a tuning that has no row. Throws std::invalid_argument if the build has
// no kernel for the call.
Choice choose_kernel(int arch, const Demand& demand);

}  // namespace b200_attn::host
