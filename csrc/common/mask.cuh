// Applies the ragged end, the causal diagonal and the masks to one tile of scores in registers.
//
// Config::Scores says how a thread's scores lie in the tile: value i belongs to its row row(i), of
// kRows rows kRowStep apart, and to the column col(i) past its first. kRun adjacent values are
// adjacent keys.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/block_mask.cuh"
#include "common/entries.cuh"
#include "common/mask_entries.cuh"
#include "common/staged_entries.cuh"
#include "common/tile_walk.cuh"
#include "params.h"
#include "ptx/math.cuh"

namespace b200_attn {

template <class Config>
class TileMask {
  using Layout = typename Config::Scores;
  using Values = float[Layout::kValues];

 public:
  // `warp_row` is the first query row of the calling warp.
  template <class Walk>
  __device__ __forceinline__ TileMask(const AttentionParams& params, const Item& item, int warp_row,
                                      const Walk& walk)
      : params_(params),
        item_(item),
        warp_row_(warp_row),
        first_key_(walk.key()),
        kind_(walk.kind()) {}

  // These three are the same in every lane. The walk runs backwards, so once it is clear of the
  // ragged end and the diagonal it stays clear.
  __device__ __forceinline__ bool is_full() const { return kind_ == TileKind::kFull; }
  __device__ __forceinline__ bool is_mixed() const { return kind_ == TileKind::kMixed; }
  __device__ __forceinline__ bool next_may_cross_edge() const {
    return first_key_ > visible_keys(warp_row_);
  }

  // Whether the tile needs attn_mask's entries, and has to read them from global memory.
  __device__ __forceinline__ bool has_direct_entries() const {
    return has_entries() && !entries_are_staged();
  }

  // Whether the masks and the edge leave every score as the tensor cores gave it.
  __device__ __forceinline__ bool changes_nothing() const {
    return is_full() && params_.scales_first == 0 && !crosses_edge();
  }

  // Returns the positive scale that still has to be applied to the scores. With kAddsEntriesOnLoad,
  // they are already combined with any direct entries.
  __device__ __forceinline__ LogScale apply(Values& s, EntryReader<Config>& staged) const {
    const bool is_staged = has_entries() && entries_are_staged();
    const bool entries_scale = is_staged ? params_.mask.type != MaskType::kBool : has_entries();
    if (!entries_scale && params_.scales_first != 0) {
#pragma unroll
      for (int i = 0; i < Layout::kValues; ++i) s[i] *= params_.log_scale.base_e;
    }
    if (is_staged) {
      staged.apply(params_, s, warp_row_);
    } else if (!Config::kAddsEntriesOnLoad && has_entries()) {
      apply_entries(s);
    }
    apply_blocks_and_edge(s);
    return entries_scale || params_.scales_first != 0 ? log_scale_of(1.0F) : params_.log_scale;
  }

  // For an 8-bit kernel, whose attn_mask can only be a row of bools, and whose scale is positive.
  __device__ __forceinline__ void drop_keys(Values& s, EntryReader<Config>& staged) const {
    if (has_entries()) staged.apply(params_, s, warp_row_);
    apply_blocks_and_edge(s);
  }

  // Of this thread's scores.
  __device__ __forceinline__ int first_key() const {
    return first_key_ + Layout::first_col(ptx::fresh_lane_index());
  }

  // Where this thread's row r of attn_mask begins.
  template <class Entry>
  __device__ __forceinline__ const Entry* row_entries(int r) const {
    return ptx::global_pointer<const Entry>(params_.mask.address) +
           mask_row_offset(params_, item_, query_row(r));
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

 private:
  __device__ __forceinline__ bool has_entries() const {
    return Config::kMasked && is_mixed() && params_.mask.type != MaskType::kNone;
  }

  __device__ __forceinline__ bool entries_are_staged() const {
    return Config::kEntrySlots > 0 && params_.entry_route != EntryRoute::kDirect;
  }

  __device__ __forceinline__ int visible_keys(int row) const {
    return params_.schedule.edge.visible_keys(row);
  }

  __device__ __forceinline__ bool crosses_edge() const {
    return first_key_ + kKeyTile > visible_keys(warp_row_);
  }

  __device__ __forceinline__ int query_row(int r) const {
    return warp_row_ + Layout::first_row(ptx::fresh_lane_index()) + r * Layout::kRowStep;
  }

  __device__ __forceinline__ void apply_blocks_and_edge(Values& s) const {
    if (is_mixed() && params_.block_mask.cuts_tiles != 0) apply_blocks(s);
    if (kind_ == TileKind::kEmpty || crosses_edge()) apply_edge(s);
  }

  __device__ __forceinline__ void apply_edge(Values& s) const {
    int cols[Layout::kRows];
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) {
      cols[r] = kind_ == TileKind::kEmpty ? 0 : visible_keys(query_row(r)) - first_key();
    }
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) {
      if (Layout::col(i) >= cols[Layout::row(i)]) s[i] = -ptx::kInfinity;
    }
  }

  // A warp's rows lie in one row of blocks, so each half of the keys stays or goes as a whole.
  __device__ __forceinline__ void apply_blocks(Values& s) const {
    static_assert(kBlockUnit % Config::kWarpRows == 0);
#pragma unroll
    for (int half = 0; half < kKeyTile / kBlockUnit; ++half) {
      const bool is_kept = block_is_kept(params_.block_mask, item_.batch, item_.head, warp_row_,
                                         first_key_ + half * kBlockUnit);
#pragma unroll
      for (int i = 0; i < Layout::kValues; ++i) {
        if (Layout::col(i) / kBlockUnit == half && !is_kept) s[i] = -ptx::kInfinity;
      }
    }
  }

  __device__ __forceinline__ void apply_entries(Values& s) const {
    if (params_.mask.type == MaskType::kBool) {
      apply_entries_of<uint8_t>(s);
    } else if (params_.mask.type == MaskType::kFp32) {
      apply_entries_of<float>(s);
    } else {
      apply_entries_of<uint16_t>(s);
    }
  }

  // Each branch takes a group of values whose entries fill at most 32 registers. ptxas would
  // otherwise start more loads than it has room for.
  template <class Entry>
  __device__ __forceinline__ void apply_entries_of(Values& s) const {
    constexpr int kFit = 32 * sizeof(uint32_t) / sizeof(Entry);
    constexpr int kGroup = kFit < Layout::kValues ? kFit : Layout::kValues;
#pragma unroll
    for (int group = 0; group < Layout::kValues; group += kGroup) {
      const int end_key = first_key_ + (group + kGroup) * kKeyTile / Layout::kValues;
      const bool runs_are_whole = end_key <= params_.kv_len || params_.kv_len % Layout::kRun == 0;
      if (params_.mask_is_aligned != 0 && runs_are_whole) {
        apply_runs<Entry, kGroup>(s, group);
      } else {
#pragma unroll
        for (int part = group; part < group + kGroup; part += 32) {
          if (first_key_ + Layout::col(part) >= params_.kv_len) break;
#pragma unroll
          for (int r = 0; r < Layout::kRows; ++r) apply_one_by_one<Entry, 32>(s, part, r);
        }
      }
    }
  }

  // Here and below, keys past the end are not read. apply_edge() removes their scores.
  template <class Entry, int kCount>
  __device__ __forceinline__ void apply_runs(Values& s, int begin) const {
    static_assert(Config::kAddsEntriesOnLoad || Layout::kRun == 2);
    using Pair = std::conditional_t<sizeof(Entry) == 1, uint16_t,
                                    std::conditional_t<sizeof(Entry) == 2, uint32_t, float2>>;
    const int first = first_key();
    const int cols = params_.kv_len - first;
    const Entry* rows[Layout::kRows];
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) rows[r] = row_entries<Entry>(r) + first;
#pragma unroll
    for (int i = begin; i < begin + kCount; i += 2) {
      const auto* at = reinterpret_cast<const Pair*>(rows[Layout::row(i)] + Layout::col(i));
      const Pair pair = Layout::col(i) < cols ? *at : Pair{};
      if constexpr (std::is_same_v<Entry, float>) {
        s[i] = combine(s[i], pair.x);
        s[i + 1] = combine(s[i + 1], pair.y);
      } else {
        s[i] = combine(s[i], static_cast<Entry>(pair));
        s[i + 1] = combine(s[i + 1], static_cast<Entry>(pair >> 8 * sizeof(Entry)));
      }
    }
  }

  template <class Entry, int kCount>
  __device__ __forceinline__ void apply_one_by_one(Values& s, int begin, int r) const {
    const int first = first_key();
    const int cols = params_.kv_len - first;
    int col = Layout::col(begin);
    const Entry* entry = row_entries<Entry>(r) + (first + col) * params_.mask.key_stride;
#pragma unroll
    for (int i = begin; i < begin + kCount; ++i) {
      if (Layout::row(i) != r) continue;
      entry += (Layout::col(i) - col) * params_.mask.key_stride;
      col = Layout::col(i);
      s[i] = combine(s[i], col < cols ? *entry : Entry{});
    }
  }

  const AttentionParams& params_;
  const Item& item_;
  int warp_row_;
  int first_key_;
  TileKind kind_;
};

}  // namespace b200_attn
