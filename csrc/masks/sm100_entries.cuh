// Combines a Blackwell thread's scores with direct entries of attn_mask, as it loads them.
#pragma once

#include "masks/direct_entries.cuh"
#include "sm100/scores.cuh"
#include "sparse/gathered_mask.cuh"

namespace b200_attn::sm100 {

template <class Config>
class EntryAdder : DirectEntries<Config> {
  using Base = DirectEntries<Config>;
  using Base::params_, Base::tile_, Base::combine;
  using Scores = ScoreLoader::Scores;
  static constexpr int kChunk = ScoreLoader::kChunk;

 public:
  using Base::Base;

  __device__ __forceinline__ void load(Scores& s, ScoreLoader& loader) const {
    // A kernel that buffers entries takes aligned halves that way, and needs no fetch for them.
    constexpr bool kFetchesHalves = Config::kEntrySlots == 0;
    const MaskType type = params_.mask.type;
    const bool can_fetch = kFetchesHalves || type == MaskType::kBool || type == MaskType::kFp32;
    if (!can_fetch || params_.mask_is_aligned == 0 ||
        tile_.first_key() + kKeyTile > params_.kv_len) {
      loader.wait();
      combine_in_place(loader.address(), 0, kKeyTile);
      loader.load_all(s);
    } else if (type == MaskType::kBool) {
      fetch_then_combine<uint8_t>(s, loader);
    } else if (!kFetchesHalves || type == MaskType::kFp32) {
      fetch_then_combine<float>(s, loader);
    } else {
      fetch_then_combine<uint16_t>(s, loader);
    }
  }

  // For TileMask and GatheredMask, which ask when the entries have been added already.
  __device__ __forceinline__ void apply(Scores& /*s*/) const {}
  __device__ __forceinline__ void apply_to_half(Scores& /*s*/, int /*half*/) const {}

  // For entries that must be read one by one. Going through tensor memory keeps this a short loop.
  __device__ __forceinline__ void combine_in_place(uint32_t address, int begin, int end) const {
#pragma unroll 1
    for (int first = begin; first < end; first += 16) {
      float scores[16];
      ptx::tcgen05_ld_x16(scores, address + first);
      uint32_t combined[16];
      if (params_.mask.type == MaskType::kBool) {
        combine_one_by_one<uint8_t>(scores, combined, first);
      } else if (params_.mask.type == MaskType::kFp32) {
        combine_one_by_one<float>(scores, combined, first);
      } else {
        combine_one_by_one<uint16_t>(scores, combined, first);
      }
      ptx::tcgen05_wait_ld();
      ptx::tcgen05_st_x16(address + first, combined);
      ptx::tcgen05_wait_st();
    }
  }

 private:
  // The registers are free until the scores exist, so the entries travel while the warp waits.
  template <class Entry>
  __device__ __forceinline__ void fetch_then_combine(Scores& s, ScoreLoader& loader) const {
    constexpr int kRun = ScoreLayout::kRun;
    constexpr int kInWord = sizeof(uint32_t) / sizeof(Entry);
    struct alignas(mask_load_bytes(kRun, sizeof(Entry))) Run {
      uint32_t words[kRun / kInWord];
    };
    const auto* row =
        reinterpret_cast<const Run*>(Base::template row_entries<Entry>(0) + tile_.first_key());
    Run runs[kKeyTile / kRun];
    const auto fetch = [&](int first, int count) {
#pragma unroll
      for (int i = first / kRun; i < (first + count) / kRun; ++i) runs[i] = row[i];
    };

    // 64 registers hold all the entries, or half of those in fp32. More would spill.
    constexpr int kAhead = kInWord == 1 ? kKeyTile / 2 : kKeyTile;
    fetch(0, kAhead);
    loader.wait();
#pragma unroll
    for (int first = 0; first < kKeyTile; first += 16) {
      if (first > 0 && first % kChunk == 0) {
        ptx::hold_back(s[first - 1], params_.kv_len);  // or ptxas starts too many loads, and spills
        if (first >= kAhead) fetch(first, kChunk);
      }
      float scores[16];
      ptx::tcgen05_ld_x16(scores, loader.address() + first);
#pragma unroll
      for (int key = first; key < first + 16; ++key) {
        const uint32_t word = runs[key / kRun].words[key % kRun / kInWord];
        s[key] = combine(scores[key - first], entry_in<Entry>(word, key % kInWord));
      }
    }
  }

  template <class Entry>
  static __device__ __forceinline__ Entry entry_in(uint32_t word, int index) {
    if constexpr (std::is_same_v<Entry, float>) {
      return __uint_as_float(word);
    } else {
      return static_cast<Entry>(word >> (8 * sizeof(Entry) * index));
    }
  }

  // Keys past the end repeat the last entry. TileEdge removes their scores.
  template <class Entry>
  __device__ __forceinline__ void combine_one_by_one(const float (&scores)[16],
                                                     uint32_t (&combined)[16], int first) const {
    const Entry* row = Base::template row_entries<Entry>(0);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int key = min(tile_.first_key() + first + i, params_.kv_len - 1);
      combined[i] = __float_as_uint(combine(scores[i], row[key * params_.mask.key_stride]));
    }
  }
};

// In place of ScoreLoader::load, for a tile that has direct entries.
template <class Config>
__device__ __forceinline__ void load_with_entries(const AttentionParams& params,
                                                  const TileMask<Config>& mask,
                                                  ScoreLoader::Scores& s, ScoreLoader& loader) {
  EntryAdder<Config>(params, mask.item(), mask).load(s, loader);
}

template <class Config>
__device__ __forceinline__ void load_with_entries(const AttentionParams& params,
                                                  const GatheredMask<Config>& mask,
                                                  ScoreLoader::Scores& s, ScoreLoader& loader) {
  loader.wait();
#pragma unroll 1
  for (int half = 0; half < kHalves; ++half) {
    EntryAdder<Config>(params, mask.item(), mask.edge_of(half))
        .combine_in_place(loader.address(), half * kBlockUnit, (half + 1) * kBlockUnit);
  }
  loader.load_all(s);
}

}  // namespace b200_attn::sm100
