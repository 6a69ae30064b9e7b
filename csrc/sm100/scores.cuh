// Brings one tile of a softmax thread's scores from tensor memory into its registers.
#pragma once

#include "common/mask.cuh"
#include "sm100/storage.cuh"

namespace b200_attn::sm100 {

template <class Config>
class ScoreLoader {
  using Scores = float[kKeyTile];
  static constexpr int kChunk = 32;  // keys in one load

 public:
  // `tmem` is the warp's own lanes.
  __device__ __forceinline__ ScoreLoader(const AttentionParams& params, TensorMemory tmem,
                                         int stage, ptx::Mbarrier& s_full)
      : params_(params), address_(tmem.s(stage, 0)), s_full_(s_full) {}

  // Each tile takes one call of these three.
  __device__ __forceinline__ void load(Scores& s) {
    wait();
    load_all(s);
  }

  __device__ __forceinline__ float load_with_maximum(Scores& s) {
    wait();
    float maximum = ptx::tcgen05_ld_max_x32(&s[0], address_);
#pragma unroll
    for (int key = kChunk; key < kKeyTile; key += kChunk) {
      maximum = fmaxf(maximum, ptx::tcgen05_ld_max_x32(&s[key], address_ + key));
    }
    return maximum;
  }

  __device__ __forceinline__ void load_with_entries(Scores& s, const TileMask<Config>& mask) {
    // A kernel that stages entries takes aligned halves that way, and needs no fetch for them.
    constexpr bool kFetchesHalves = Config::kEntrySlots == 0;
    const MaskType type = params_.mask.type;
    const bool can_fetch = kFetchesHalves || type == MaskType::kBool || type == MaskType::kFp32;
    if (!can_fetch || params_.mask_is_aligned == 0 ||
        mask.first_key() + kKeyTile > params_.kv_len) {
      wait();
      combine_in_place(mask);
      load_all(s);
    } else if (type == MaskType::kBool) {
      fetch_then_combine<uint8_t>(s, mask);
    } else if (!kFetchesHalves || type == MaskType::kFp32) {
      fetch_then_combine<float>(s, mask);
    } else {
      fetch_then_combine<uint16_t>(s, mask);
    }
  }

 private:
  __device__ __forceinline__ void wait() {
    acquire_tmem(s_full_, parity_);
    parity_ ^= 1;
    __syncwarp();
  }

  __device__ __forceinline__ void load_all(Scores& s) const {
#pragma unroll
    for (int key = 0; key < kKeyTile; key += kChunk) ptx::tcgen05_ld_x32(&s[key], address_ + key);
  }

  // The registers are free until the scores exist, so the entries travel while the warp waits.
  template <class Entry>
  __device__ __forceinline__ void fetch_then_combine(Scores& s, const TileMask<Config>& mask) {
    constexpr int kRun = ScoreLayout::kRun;
    constexpr int kInWord = sizeof(uint32_t) / sizeof(Entry);
    struct alignas(mask_load_bytes(kRun, sizeof(Entry))) Run {
      uint32_t words[kRun / kInWord];
    };
    const auto* row =
        reinterpret_cast<const Run*>(mask.template row_entries<Entry>(0) + mask.first_key());
    Run runs[kKeyTile / kRun];
    const auto fetch = [&](int first, int count) {
#pragma unroll
      for (int i = first / kRun; i < (first + count) / kRun; ++i) runs[i] = row[i];
    };

    // 64 registers hold all the entries, or half of those in fp32. More would spill.
    constexpr int kAhead = kInWord == 1 ? kKeyTile / 2 : kKeyTile;
    fetch(0, kAhead);
    wait();
#pragma unroll
    for (int first = 0; first < kKeyTile; first += 16) {
      if (first > 0 && first % kChunk == 0) {
        ptx::hold_back(s[first - 1], params_.kv_len);  // or ptxas starts too many loads, and spills
        if (first >= kAhead) fetch(first, kChunk);
      }
      float scores[16];
      ptx::tcgen05_ld_x16(scores, address_ + first);
#pragma unroll
      for (int key = first; key < first + 16; ++key) {
        const uint32_t word = runs[key / kRun].words[key % kRun / kInWord];
        s[key] = mask.combine(scores[key - first], entry_in<Entry>(word, key % kInWord));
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

  // For entries that must be read one by one. Going through tensor memory keeps this a short loop.
  __device__ __forceinline__ void combine_in_place(const TileMask<Config>& mask) const {
#pragma unroll 1
    for (int first = 0; first < kKeyTile; first += 16) {
      float scores[16];
      ptx::tcgen05_ld_x16(scores, address_ + first);
      uint32_t combined[16];
      if (params_.mask.type == MaskType::kBool) {
        combine_one_by_one<uint8_t>(scores, combined, mask, first);
      } else if (params_.mask.type == MaskType::kFp32) {
        combine_one_by_one<float>(scores, combined, mask, first);
      } else {
        combine_one_by_one<uint16_t>(scores, combined, mask, first);
      }
      ptx::tcgen05_wait_ld();
      ptx::tcgen05_st_x16(address_ + first, combined);
      ptx::tcgen05_wait_st();
    }
  }

  // Keys past the end repeat the last entry. TileMask::apply removes their scores.
  template <class Entry>
  __device__ __forceinline__ void combine_one_by_one(const float (&scores)[16],
                                                     uint32_t (&combined)[16],
                                                     const TileMask<Config>& mask,
                                                     int first) const {
    const Entry* row = mask.template row_entries<Entry>(0);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int key = min(mask.first_key() + first + i, params_.kv_len - 1);
      combined[i] = __float_as_uint(mask.combine(scores[i], row[key * params_.mask.key_stride]));
    }
  }

  const AttentionParams& params_;
  uint32_t address_;  // of S
  ptx::Mbarrier& s_full_;
  uint32_t parity_ = 0;
};

}  // namespace b200_attn::sm100
