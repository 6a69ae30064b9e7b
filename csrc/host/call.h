// From the sizes and strides of a call's tensors to a Problem. The op and the tests' planner
// both go through here, so the interpreter sees what the GPU sees.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "host/choice.h"
#include "host/problem.h"

namespace b200_attn::host {

enum class ScalarType { kBool, kBf16, kFp16, kFp32, kInt32, kOther };

using Extents = std::array<int64_t, 4>;  // [batch, head, row, feature or key]

struct TensorInfo {
  uint64_t address = 0;
  ScalarType dtype = ScalarType::kOther;
  Extents sizes{};
  Extents strides{};  // in elements
};

// Which corner of the scores the causal diagonal starts from.
enum class Causality { kNone, kUpperLeft, kLowerRight };

struct BlockMask {
  TensorInfo mask;   // with leading sizes of 1 if it has fewer dimensions
  int64_t rows = 0;  // of one block
  int64_t keys = 0;
};

// Each has leading sizes of 1.
struct PackedOffsets {
  TensorInfo q, kv;
};

struct Call {
  TensorInfo query, key, value;
  std::optional<TensorInfo> mask =
      std::nullopt;  // with leading sizes of 1 if it has fewer dimensions
  Causality causality = Causality::kNone;
  std::optional<double> scale = std::nullopt;
  std::optional<BlockMask> blocks = std::nullopt;
  // With it, query, key and value are [1, head, total row, feature], and there are no masks.
  std::optional<PackedOffsets> packed = std::nullopt;
  Tuning tuning = Tuning::kDefault;         // a preference, which the call may not suit
  Precision precision = Precision::kExact;  // another
  bool is_pinned = false;  // to its preferences: no rule about speed picks another kernel
  std::optional<double> least_density = std::nullopt;  // see Demand
  // With it, `blocks` is written and not read. It may be absent until make_problem().
  std::optional<Sol> sol = std::nullopt;
};

// Keeps the scale finite as a float in units of log2.
inline constexpr double kMaxScale = 1e30;
inline constexpr int64_t kMaxBlockSize = int64_t{1} << 30;

// Throws std::invalid_argument, naming the argument, unless the dtypes and sizes suit the kernels
// and each other, and std::overflow_error if a valid call is beyond the kernels' limits. Nothing
// later checks them again.
void check_call(const Call& call);

// Of a checked call.
Choice choose_kernel(const Device& device, const Call& call);

// Whether there is no score to compute. Such a call needs no launch and has no Problem.
bool is_empty(const Call& call);

// Whether the kernels can read query, key or value where it lies.
bool usable_in_place(const TensorInfo& tensor);

Extents packed_strides(const Extents& sizes);

// Of the block mask that Sol-Attn's router writes.
Extents routing_sizes(const Call& call);

// Dense strides that keep the features adjacent and order the other dimensions as the query does.
// The op's fake has the same rule for symbolic sizes.
Extents output_strides(const TensorInfo& query);

// The problem of a checked call whose tensors are usable in place. Throws std::overflow_error if
// its masks have too many tiles.
Problem make_problem(const Call& call, const TensorInfo& out, uint64_t lse_address);

}  // namespace b200_attn::host
