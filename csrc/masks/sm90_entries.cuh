// Combines a Hopper thread's scores, which are in registers, with direct entries of attn_mask.
#pragma once

#include "masks/direct_entries.cuh"

namespace b200_attn::sm90 {

template <class Config>
class EntryAdder : DirectEntries<Config> {
  using Base = DirectEntries<Config>;
  using Base::params_, Base::tile_, Base::combine;
  using Layout = typename Config::Scores;
  using Values = float[Layout::kValues];

 public:
  using Base::Base;

  __device__ __forceinline__ void apply(Values& s) const {
    if (params_.mask.type == MaskType::kBool) {
      apply_as<uint8_t>(s);
    } else if (params_.mask.type == MaskType::kFp32) {
      apply_as<float>(s);
    } else {
      apply_as<uint16_t>(s);
    }
  }

  // For a sparse kernel, in which each half of a tile has keys of its own.
  __device__ __forceinline__ void apply_to_half(Values& s, int half) const {
    constexpr int kHalf = Layout::kValues / 2;
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) {
      if (params_.mask.type == MaskType::kBool) {
        apply_one_by_one<uint8_t, kHalf>(s, half * kHalf, r);
      } else if (params_.mask.type == MaskType::kFp32) {
        apply_one_by_one<float, kHalf>(s, half * kHalf, r);
      } else {
        apply_one_by_one<uint16_t, kHalf>(s, half * kHalf, r);
      }
    }
  }

 private:
  // Each branch takes a group of values whose entries fill at most 32 registers. ptxas would
  // otherwise start more loads than it has room for.
  template <class Entry>
  __device__ __forceinline__ void apply_as(Values& s) const {
    constexpr int kFit = 32 * sizeof(uint32_t) / sizeof(Entry);
    constexpr int kGroup = kFit < Layout::kValues ? kFit : Layout::kValues;
#pragma unroll
    for (int group = 0; group < Layout::kValues; group += kGroup) {
      const int end_key = tile_.tile_key() + (group + kGroup) * kKeyTile / Layout::kValues;
      const bool runs_are_whole = end_key <= params_.kv_len || params_.kv_len % Layout::kRun == 0;
      if (params_.mask_is_aligned != 0 && runs_are_whole) {
        apply_runs<Entry, kGroup>(s, group);
      } else {
#pragma unroll
        for (int part = group; part < group + kGroup; part += 32) {
          if (tile_.tile_key() + Layout::col(part) >= params_.kv_len) break;
#pragma unroll
          for (int r = 0; r < Layout::kRows; ++r) apply_one_by_one<Entry, 32>(s, part, r);
        }
      }
    }
  }

  // Here and below, keys past the end are not read. TileEdge removes their scores.
  template <class Entry, int kCount>
  __device__ __forceinline__ void apply_runs(Values& s, int begin) const {
    static_assert(Layout::kRun == 2);
    using Pair = std::conditional_t<sizeof(Entry) == 1, uint16_t,
                                    std::conditional_t<sizeof(Entry) == 2, uint32_t, float2>>;
    const int first = tile_.first_key();
    const int cols = params_.kv_len - first;
    const Entry* rows[Layout::kRows];
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) rows[r] = Base::template row_entries<Entry>(r) + first;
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
    const int first = tile_.first_key();
    const int cols = params_.kv_len - first;
    int col = Layout::col(begin);
    const Entry* entry =
        Base::template row_entries<Entry>(r) + (first + col) * params_.mask.key_stride;
#pragma unroll
    for (int i = begin; i < begin + kCount; ++i) {
      if (Layout::row(i) != r) continue;
      entry += (Layout::col(i) - col) * params_.mask.key_stride;
      col = Layout::col(i);
      s[i] = combine(s[i], col < cols ? *entry : Entry{});
    }
  }
};

}  // namespace b200_attn::sm90
