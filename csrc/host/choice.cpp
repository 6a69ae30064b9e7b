#include "host/choice.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

#include "host/problem.h"
#include "host/schedule.h"

namespace b200_attn::host {
namespace {

bool is_masked(const Demand& demand) { return demand.has_attn_mask || demand.block_rows != 0; }

// Null if there is none.
const Kernel* default_kernel(int arch, const Demand& demand, Precision precision) {
  const auto find = [&](Masking masking) {
    return find_attention(arch,
                          {demand.dtype, demand.head_dim, masking, Tuning::kDefault, precision});
  };
  const Kernel* kernel = find(is_masked(demand) ? Masking::kMasked : Masking::kNone);
  const bool cuts_tiles =
      kernel != nullptr &&
      (demand.block_rows % kernel->geometry.cta_rows != 0 || demand.block_keys % kKeyTile != 0);
  return cuts_tiles ? find(Masking::kSparse) : kernel;
}

// The share of a call's scores that must be computed for 8 bits to pay. It is infinite, or above 1,
// where they never do.
double least_paying_density(const Demand& demand, const Workload& workload) {
  // What quantising and its launches cost, as the number of scores that save as much. They are set
  // from the calls of `python -m benchmarks eight_bit_sweep` on an H200, with a margin.
  constexpr double kForEachQuery = 1500;
  constexpr double kForEachKey = 3000;
  constexpr double kForTheCall = 1.2e8;
  const auto queries = static_cast<double>(workload.heads) * static_cast<double>(demand.q_len);
  const auto kv_len = static_cast<double>(workload.kv_len);
  const double keys =
      static_cast<double>(workload.heads) / static_cast<double>(workload.group) * kv_len;
  // The helpers count the tiles of Q, K and V in 32 bits.
  if (queries + 2 * keys >= double{kMaxQueryTiles} * kQueryTile / 2) {
    return std::numeric_limits<double>::infinity();
  }
  return (kForEachQuery * queries + kForEachKey * keys + kForTheCall) / (queries * kv_len);
}

// A dual call that comes out exact has made its other launches for nothing. So a masked call gets
// one only if 8 bits would pay at a density that is usual for its kind of mask.
double usual_density(const Demand& demand) {
  if (demand.block_rows != 0) {
    return 0.25;
  }
  return demand.has_attn_mask ? 0.5 : 1.0;
}

std::optional<Choice> choose_eight_bits(int arch, const Demand& demand) {
  // The first rows under a diagonal have too few keys for the errors to average out.
  if (demand.precision != Precision::kEightBit || demand.is_causal_or_packed) {
    return std::nullopt;
  }
  std::optional<double> least_density = demand.least_density;
  if (demand.workload) {
    least_density = least_paying_density(demand, *demand.workload);
    if (*least_density >= usual_density(demand)) {
      return std::nullopt;
    }
  }
  const Kernel* eight_bit = default_kernel(arch, demand, Precision::kEightBit);
  if (eight_bit == nullptr) {
    return std::nullopt;
  }
  if (!least_density || !is_masked(demand)) {
    return Choice{eight_bit};
  }
  return Choice{eight_bit, Dual{default_kernel(arch, demand, Precision::kExact), *least_density}};
}

// How many key tiles the busiest SM takes in turn, with one more for each item's start and end.
double estimate_steps(const Demand& demand, const Workload& workload, int64_t item_rows) {
  const int64_t items_per_head = ceil_div(demand.q_len, item_rows);
  const int64_t items = workload.heads * items_per_head;
  const double waves = static_cast<double>(items) / workload.sm_count;
  const auto steps_of = [&](int64_t place) {
    const int64_t keys = demand.is_causal_or_packed ? (place + 1) * item_rows : workload.kv_len;
    return static_cast<double>(ceil_div(std::min(keys, workload.kv_len), kKeyTile) + 1);
  };
  const double longest = steps_of(items_per_head - 1);
  if (!demand.is_causal_or_packed) {
    const auto whole_waves = static_cast<double>(ceil_div(items, workload.sm_count));
    return std::min(whole_waves * longest, waves * longest + kSplitCostTiles);
  }
  // Longest first: the first item that has to wait follows one that is at least as long.
  const double first_to_wait =
      waves > 1 ? 2 * steps_of(items_per_head - 1 - workload.sm_count / workload.heads) : 0;
  return std::max({longest, first_to_wait, waves * (longest + steps_of(0)) / 2});
}

bool narrow_is_faster(const Demand& demand, const Kernel& narrow, const Kernel& wide) {
  // A narrow CTA takes this much longer for each score. That is measured on an H200, and assumed
  // for Blackwell, where it reads K and V twice as often.
  constexpr double kNarrowCost = 1.23;
  const std::optional<Workload>& workload = demand.workload;
  if (!workload || workload->heads == 0) {
    return false;
  }
  const auto time = [&](const Kernel& kernel) {
    const int rows = kernel.geometry.cta_rows;
    return rows * estimate_steps(demand, *workload, rows);
  };
  return kNarrowCost * time(narrow) < time(wide);
}

bool suits(const Kernel& alternative, const Demand& demand) {
  return !alternative.geometry.pairs_mmas ||
         (!demand.is_causal_or_packed &&
          fills_pairs(ceil_div(demand.q_len, alternative.geometry.cta_rows)));
}

const Kernel& choose_exact(int arch, const Demand& demand) {
  const Kernel* usual = default_kernel(arch, demand, Precision::kExact);
  if (usual == nullptr) {
    throw std::invalid_argument("query has a dtype or head size for which this build has no sm_" +
                                std::to_string(arch) + " kernel");
  }
  if (is_masked(demand)) {  // those have no alternatives
    return *usual;
  }
  const auto with_tuning = [&](Tuning tuning) {
    return find_attention(arch, {demand.dtype, demand.head_dim, Masking::kNone, tuning});
  };
  if (demand.tuning != Tuning::kDefault) {
    const Kernel* preferred = with_tuning(demand.tuning);
    if (preferred != nullptr && suits(*preferred, demand)) {
      return *preferred;
    }
  }
  const Kernel* narrow = with_tuning(Tuning::kNarrow);
  return narrow != nullptr && narrow_is_faster(demand, *narrow, *usual) ? *narrow : *usual;
}

}  // namespace

// A key that is masked is left out of the quantised K and V, which the heads of a group share.
Precision precision_for(Precision wanted, MaskKind mask, bool is_grouped, double scale) {
  const bool takes_mask =
      mask.is_bool && !mask.varies_by_row && !(mask.varies_by_head && is_grouped);
  return takes_mask && static_cast<float>(scale) > kSmallestDeferredScale ? wanted
                                                                          : Precision::kExact;
}

Choice choose_kernel(int arch, const Demand& demand) {
  if (const std::optional<Choice> eight_bits = choose_eight_bits(arch, demand)) {
    return *eight_bits;
  }
  return {&choose_exact(arch, demand)};
}

}  // namespace b200_attn::host
