// Brings the entries of attn_mask's mixed tiles through shared memory, ahead of their scores.
//
// Each of the two warpgroups that take a softmax has a ring of Config::kEntrySlots slots. A slot
// holds what EntryRoute says: the entries of the group's Config::kEntryRows rows as TMA leaves
// them, or one row of floats. An 8-bit kernel takes only the latter, of bools.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/cluster.cuh"
#include "common/pipeline.cuh"
#include "common/tile_walk.cuh"
#include "common/tiles.cuh"
#include "masks/entries.cuh"
#include "ptx/shared.cuh"

namespace b200_attn {

inline constexpr int kEntryRings = 2;

// A base of each family's Storage, which takes no room in a kernel that buffers nothing.
template <class Config, bool kHasSlots = (Config::kEntrySlots > 0)>
struct EntrySlots {};

template <class Config>
struct EntrySlots<Config, true> {
  // Bools fill only the first panel.
  using EntryTile = Tile<Config::kBiasType, Config::kEntryRows, kKeyTile>;
  EntryTile entries[kEntryRings][Config::kEntrySlots];
};

// The loader arrives on `full`. Each warp of the group arrives on `empty` once it has read its
// rows.
template <class Config>
using EntryBarriers = RingBarriers<(Config::kEntrySlots > 0 ? Config::kEntrySlots : 1)>;

// In a row of floats, a bool is a ceiling for the score. The minimum with a NaN changes nothing.
__device__ __forceinline__ float ceiling_of(bool is_kept) {
  return is_kept ? __builtin_nanf("") : -ptx::kInfinity;
}

// A part of the warp that loads Q. Storage::GroupWalk visits the tiles of one warpgroup.
template <class Config, class Storage>
class EntryLoader {
  using Position = typename EntryBarriers<Config>::Position;
  // Where the two groups lie in one query tile, they have the same walk.
  static constexpr int kWalks = Config::kGroupRows < kQueryTile ? 1 : kEntryRings;

 public:
  __device__ __forceinline__ EntryLoader(const AttentionParams& params, Storage& storage)
      : params_(params), storage_(storage) {}

  __device__ __forceinline__ void load(const Piece& piece) {
    if (params_.entry_route == EntryRoute::kDirect) return;
    typename Storage::GroupWalk walks[kWalks];
#pragma unroll
    for (int w = 0; w < kWalks; ++w) walks[w].start(params_, piece, w);
    for (bool has_next = true; has_next;) {
#pragma unroll
      for (int w = 0; w < kWalks; ++w) {
        if (walks[w].kind() == TileKind::kMixed) load_tile(piece, walks[w].key(), w);
        has_next = walks[w].next();
      }
    }
  }

 private:
  __device__ __forceinline__ void load_tile(const Item& item, int key, int walk) {
    constexpr int kRingsOfWalk = kEntryRings / kWalks;
    const Position at = positions_[walk].take();
    if (Config::kIsEightBit || params_.entry_route == EntryRoute::kKeyRow) {
      uint32_t row[kKeyTile / kWarpSize];
      read_key_row(row, item, key);
#pragma unroll 1
      for (int ring = walk; ring < walk + kRingsOfWalk; ++ring) store_key_row(ring, at, row);
    } else {
#pragma unroll 1
      for (int ring = walk; ring < walk + kRingsOfWalk; ++ring) copy_rows(ring, at, item, key);
    }
  }

  // Keys past the end repeat the last entry. TileMask::apply removes their scores.
  __device__ __forceinline__ void read_key_row(uint32_t (&row)[4], const Item& item,
                                               int first_key) const {
    const MaskView& mask = params_.mask;
    const auto offset = [&](int i) {
      const int key = min(first_key + 4 * ptx::fresh_lane_index() + i, params_.kv_len - 1);
      return mask_row_offset(params_, item, 0) + key * mask.key_stride;
    };
    if (Config::kIsEightBit || mask.type == MaskType::kBool) {
      const auto* bools = ptx::global_pointer<const uint8_t>(mask.address);
#pragma unroll
      for (int i = 0; i < 4; ++i) row[i] = __float_as_uint(ceiling_of(bools[offset(i)] != 0));
    } else if (mask.type == MaskType::kFp32) {
      const auto* floats = ptx::global_pointer<const uint32_t>(mask.address);
#pragma unroll
      for (int i = 0; i < 4; ++i) row[i] = floats[offset(i)];
    } else {
      const auto* halves = ptx::global_pointer<const uint16_t>(mask.address);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        row[i] = __float_as_uint(ptx::widen<Config::kBiasType>(halves[offset(i)]));
      }
    }
  }

  __device__ __forceinline__ void store_key_row(int ring, Position at,
                                                const uint32_t (&row)[4]) const {
    storage_.entry_rings[ring].wait_empty(at);
    const uint32_t slot = ptx::shared_address(&storage_.entries[ring][at.slot()]);
    ptx::st_shared_v4(slot + ptx::fresh_lane_index() * sizeof(row), row);
    storage_.entry_rings[ring].full[at.slot()].arrive_for_warp();
    __syncwarp();
  }

  __device__ __forceinline__ void copy_rows(int ring, Position at, const Item& item,
                                            int key) const {
    using EntryTile = typename Storage::EntryTile;
    storage_.entry_rings[ring].wait_empty(at);
    __syncwarp();
    if (ptx::elect_one()) {
      const EntryTile& slot = storage_.entries[ring][at.slot()];
      ptx::Mbarrier& full = storage_.entry_rings[ring].full[at.slot()];
      const int panels = entry_bytes(params_.mask.type);
      const int row = item.first_row + cta_row<Config>(params_) + Config::group_row(ring);
      full.arrive_expect_tx(panels * EntryTile::kPanelBytes);
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        ptx::tma_load(slot.row_address(panel, 0), params_.mask_map,
                      {key + panel * EntryTile::kPanelCols, min(row, params_.q_len - 1), item.head,
                       item.batch, 0},
                      full);
      }
    }
    __syncwarp();
  }

  const AttentionParams& params_;
  Storage& storage_;
  Position positions_[kWalks];
};

// One warp's place in its group's ring. The whole warp takes each of the group's mixed tiles.
template <class Config>
class EntryReader {
  using Layout = typename Config::Scores;
  using Values = float[Layout::kValues];
  using Position = typename EntryBarriers<Config>::Position;
  static constexpr int kSlotBytes = Config::kEntryRows * kKeyTile * kElementBytes;

 public:
  template <class Storage>
  __device__ __forceinline__ EntryReader(Storage& storage, int ring)
      : barriers_(storage.entry_rings[ring]) {
    if constexpr (Config::kEntrySlots > 0) slots_ = ptx::shared_address(storage.entries[ring]);
  }

  // Scales the scores and adds an additive mask to them, or applies a bool mask without scaling.
  // `warp_row` is the warp's first query row.
  __device__ __forceinline__ void apply(const AttentionParams& params, Values& s, int warp_row) {
    const Position at = position_.take();
    barriers_.wait_full(at);
    const uint32_t slot = slots_ + at.slot() * kSlotBytes;
    const bool is_bool = Config::kIsEightBit || params.mask.type == MaskType::kBool;
    const float scale = params.log_scale.base_e;
    if (Config::kIsEightBit || params.entry_route == EntryRoute::kKeyRow) {
      if (is_bool) {
        read_key_row(s, slot, [](float score, float ceiling) { return fminf(score, ceiling); });
      } else {
        read_key_row(s, slot, [&](float score, float entry) { return fmaf(score, scale, entry); });
      }
    } else {
      // Rows past the end repeat the last one. The loader has moved a box that lies wholly there.
      const int row_in_group = warp_row % Config::kGroupRows;
      const Rows rows{slot, row_in_group, max(params.q_len - 1 - (warp_row - row_in_group), 0)};
      if (is_bool) {
        read_rows<1>(s, rows, [](float score, uint32_t word, int index) {
          return (word & 0xffU << 8 * index) != 0 ? score : -ptx::kInfinity;
        });
      } else {
        read_rows<2>(s, rows, [&](float score, uint32_t word, int index) {
          return fmaf(score, scale, ptx::widen_half<Config::kBiasType>(word, index));
        });
      }
      ptx::fence_proxy_async();
    }
    barriers_.empty[at.slot()].arrive_for_warp();
    __syncwarp();
  }

 private:
  struct Rows {
    uint32_t slot;
    int warps_first;
    int last;  // that holds entries
  };

  template <class Combine>
  static __device__ __forceinline__ void read_key_row(Values& s, uint32_t slot, Combine combine) {
    constexpr int kAtOnce = Layout::kRun < 4 ? Layout::kRun : 4;
    const uint32_t first = slot + Layout::first_col(ptx::fresh_lane_index()) * sizeof(float);
#pragma unroll
    for (int i = 0; i < Layout::kValues; i += kAtOnce * Layout::kRows) {
      uint32_t entries[kAtOnce];
      ptx::ld_shared<sizeof(entries)>(entries, first + Layout::col(i) * sizeof(float));
#pragma unroll
      for (int j = 0; j < kAtOnce * Layout::kRows; ++j) {
        s[i + j] = combine(s[i + j], __uint_as_float(entries[j % kAtOnce]));
      }
    }
  }

  // `combine(score, word, index)` gets the word that holds the score's entry, and its place there.
  template <int kEntryBytes, class Combine>
  static __device__ __forceinline__ void read_rows(Values& s, Rows rows, Combine combine) {
    constexpr int kRunBytes = Layout::kRun * kEntryBytes;
    constexpr int kInWord = sizeof(uint32_t) / kEntryBytes;
    const int lane = ptx::fresh_lane_index();
    uint32_t firsts[Layout::kRows];  // each row's first entry, swizzled
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) {
      const int row =
          min(rows.warps_first + Layout::first_row(lane) + r * Layout::kRowStep, rows.last);
      firsts[r] =
          rows.slot + row * kPanelRowBytes + row % 8 * 16 + Layout::first_col(lane) * kEntryBytes;
    }
#pragma unroll
    for (int i = 0; i < Layout::kValues; i += Layout::kRun) {
      const int byte = Layout::col(i) * kEntryBytes;
      const int panel = byte / kPanelRowBytes;
      const uint32_t chunk = firsts[Layout::row(i)] ^ (byte % kPanelRowBytes / 16 * 16);
      uint32_t words[(kRunBytes + 3) / 4];
      ptx::ld_shared<kRunBytes>(words,
                                chunk + byte % 16 + panel * Config::kGroupRows * kPanelRowBytes);
#pragma unroll
      for (int j = 0; j < Layout::kRun; ++j) {
        s[i + j] = combine(s[i + j], words[j / kInWord], j % kInWord);
      }
    }
  }

  EntryBarriers<Config>& barriers_;
  uint32_t slots_ = 0;
  Position position_;
};

}  // namespace b200_attn
