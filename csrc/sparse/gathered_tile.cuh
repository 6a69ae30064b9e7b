// All that one half of a query tile's rows needs to know of a tile of its list.
#pragma once

#include "common/jobs.cuh"
#include "masks/key_bits.cuh"
#include "params.h"

namespace b200_attn {

// The keys that the rows see, a bit for each.
struct alignas(16) SeenKeys {
  uint2 of_block[kHalves];

  // Masks the others among this lane's scores, in one block.
  template <class Layout>
  __device__ __forceinline__ void drop_others(float (&s)[Layout::kValues], int half,
                                              int lane) const {
    constexpr int kHalfValues = Layout::kValues / kHalves;
    const uint2 bits = of_block[half];
    const uint32_t words[] = {bits.x >> Layout::first_col(lane), bits.y >> Layout::first_col(lane)};
#pragma unroll
    for (int i = 0; i < kHalfValues; ++i) {
      const int col = Layout::col(i);
      if ((words[col / 32] >> col % 32 & 1) == 0) s[half * kHalfValues + i] = -ptx::kInfinity;
    }
  }
};

struct GatheredTile {
  // In the low bits of keys[0].
  static constexpr uint32_t kHasBits = 1;  // the first block may drop keys; next bit, the second
  static constexpr uint32_t kAltered = ListedTile::kAltered;  // by more than the bits can say
  static constexpr uint32_t kPooled = ListedTile::kPooled;
  static constexpr uint32_t kMixed = kHasBits | kHasBits << 1;  // set with either of the last two
  static constexpr uint32_t kFirstFreeFlag = 16;

  SeenKeys seen;
  float scales[kHalves];  // of quantised K, or 0 for a dropped block, whose own may be NaN
  uint32_t keys[kHalves];

  // `rows` is 0 or 1. It fills itself where it lies, to spare a loader's few registers.
  template <class Config>
  __device__ __forceinline__ void look_up(const AttentionParams& params, const Item& item, int rows,
                                          ListedTile tile, uint32_t flags = 0) {
    const uint32_t dropped = ListedTile::kDropped << rows;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const uint32_t word = tile.blocks[half];
      const bool is_kept = (word & dropped) == 0;
      if constexpr (Config::kIsEightBit)
        scales[half] = is_kept ? scale_of(params, item, word) : 0.0F;
      uint2 bits{~0U, ~0U};
      if ((word & (dropped | kAltered | kPooled)) != 0) {
        flags |= kHasBits << half | (word & (bits_say_all(params) ? kPooled : kAltered | kPooled));
        bits = is_kept ? bits_of(params, item, rows, word) : uint2{};
      }
      seen.of_block[half] = bits;
    }
    keys[0] = ListedTile::key_of(tile.blocks[0]) | flags;
    keys[1] = tile.blocks[1];
  }

 private:
  // Whether the call has no entries to read and no diagonal.
  static __device__ __forceinline__ bool bits_say_all(const AttentionParams& params) {
    return params.mask.type == MaskType::kNone && params.schedule.edge.sloped_rows == 0;
  }

  static __device__ __forceinline__ uint2 bits_of(const AttentionParams& params, const Item& item,
                                                  int rows, uint32_t word) {
    const Gathering& gathering = params.gathering;
    const bool is_pooled = (word & kPooled) != 0;
    if (!is_pooled && gathering.key_bits.address == 0) {
      const int count = params.kv_len - ListedTile::key_of(word);
      return {first_bits(count), first_bits(count - 32)};
    }
    const TileTable& table = is_pooled ? gathering.tail.bits : gathering.key_bits;
    const uint32_t first = table.row_offset(item.batch, item.head, item.first_row / kQueryTile) +
                           (is_pooled ? rows * kHalves * gathering.tail.tiles : 0);
    return ptx::global_pointer<const uint2>(table.address)[first + word / kBlockUnit];
  }

  static __device__ __forceinline__ float scale_of(const AttentionParams& params, const Item& item,
                                                   uint32_t word) {
    const Tail& tail = params.gathering.tail;
    const bool is_pooled = (word & kPooled) != 0;
    const uint32_t head = item.batch * params.scales.k_heads + params.k_group.divide(item.head);
    const uint32_t tiles = is_pooled ? tail.tiles : params.schedule.key_tiles.value;
    const uint64_t address = is_pooled ? tail.k_scales_address : params.scales.k_address;
    return ptx::global_pointer<const float>(address)[head * tiles * kHalves + word / kBlockUnit];
  }
};

}  // namespace b200_attn
