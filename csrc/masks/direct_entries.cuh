// A tile's entries of attn_mask, for threads that read their own from global memory. How they read
// them depends on where their scores lie: see sm90_entries.cuh and sm100_entries.cuh.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/edge.cuh"
#include "masks/entries.cuh"

namespace b200_attn {

template <class Config>
class DirectEntries {
 public:
  __device__ __forceinline__ DirectEntries(const AttentionParams& params, const Item& item,
                                           const TileEdge<Config>& tile)
      : params_(params), item_(item), tile_(tile) {}

 protected:
  // Where this thread's row r of attn_mask begins.
  template <class Entry>
  __device__ __forceinline__ const Entry* row_entries(int r) const {
    return ptx::global_pointer<const Entry>(params_.mask.address) +
           mask_row_offset(params_, item_, tile_.query_row(r));
  }

  // The scaled score under an entry of attn_mask.
  template <class Entry>
  __device__ __forceinline__ float combine(float score, Entry entry) const {
    if constexpr (std::is_same_v<Entry, uint8_t>) {
      return entry != 0 ? score * params_.log_scale.base_e : -ptx::kInfinity;
    } else if constexpr (std::is_same_v<Entry, float>) {
      return fmaf(score, params_.log_scale.base_e, entry);
    } else {
      return fmaf(score, params_.log_scale.base_e, ptx::widen<Config::kBiasType>(entry));
    }
  }

  const AttentionParams& params_;
  const Item& item_;
  const TileEdge<Config>& tile_;
};

}  // namespace b200_attn
