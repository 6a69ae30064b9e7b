// How the kernels see a call's masks, and the index of their tiles.
#pragma once

#include <cstdint>

#include "base.h"

namespace b200_attn {

// kBool keeps the keys that are true. The others are added to the scaled scores.
enum class MaskType : int32_t { kNone, kBool, kBf16, kFp16, kFp32 };

B200_ATTN_HOST_DEVICE constexpr int entry_bytes(MaskType type) {
  if (type == MaskType::kBool) return 1;
  return type == MaskType::kFp32 ? 4 : 2;
}

// The width, and so the alignment, of the loads that fetch `run` adjacent mask entries.
B200_ATTN_HOST_DEVICE constexpr int mask_load_bytes(int run, int bytes_each) {
  return run * bytes_each < 16 ? run * bytes_each : 16;
}

// A mask seen as [batch, q head, query, key]. Strides count elements and are 0 along every
// dimension that is broadcast or has size 1. A 16-bit mask has the type of Q.
struct MaskView {
  uint64_t address = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t key_stride = 0;
  MaskType type = MaskType::kNone;
};

// A table with a row for each query tile of each head. Its strides count its own elements, and are
// 0 along every dimension in which the masks do not vary.
struct TileTable {
  uint64_t address = 0;
  int32_t batch_stride = 0;
  int32_t head_stride = 0;
  int32_t row_stride = 0;

  [[nodiscard]] B200_ATTN_HOST_DEVICE int32_t row_offset(int batch, int head, int q_tile) const {
    return batch * batch_stride + head * head_stride + q_tile * row_stride;
  }
};

// One byte for each 128 x 128 tile of attn_mask. A full tile keeps keys and alters nothing, an
// empty one only alters, and a mixed one does both.
struct TileStates : TileTable {
  static constexpr uint8_t kKeeps = 1;   // some key takes part
  static constexpr uint8_t kAlters = 2;  // some score is changed
  static constexpr uint8_t kCounts = 4;  // some key is neither removed nor padded

  // An entry of at most this is finite padding, and a mixed tile in which no key counts is padded.
  static constexpr float kPadding = -8192.0F;
  static constexpr uint8_t kPadded = kKeeps | kAlters;
};

// The states of 32 adjacent key tiles under all of a call's masks, a bit for each.
struct alignas(16) TileGroup {
  static constexpr int kTiles = 32;

  // The bits of the tiles in its group up to and including `tile`.
  static B200_ATTN_HOST_DEVICE constexpr uint32_t bits_up_to(uint32_t tile) {
    return (2U << (tile % kTiles)) - 1;
  }

  uint32_t keeps;
  uint32_t alters;
  int32_t previous;     // the nearest earlier group of the row that keeps a tile, or -1
  int32_t kept_before;  // tiles, in all the earlier groups of the row
};

// Of TileGroups. It is what the attention kernel walks.
struct TileIndex : TileTable {};

// A 64-bit word for each block of 64 keys, with a bit for each key. A row is padded with zeros to a
// multiple of kKeyTile words, and the table has one row for all the queries of a head.
struct KeyBits : TileTable {};

// block_mask seen as [batch, q head, block of queries, block of keys], with strides as MaskView's.
struct BlockMaskView {
  uint64_t address = 0;  // 0 if there is none
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t key_stride = 0;
  Divisor rows, keys;  // of one block
  int32_t last_row = 0;
  int32_t last_key = 0;
};

// How the entries of attn_mask's mixed tiles reach the warps that need them.
enum class EntryRoute : int32_t {
  kDirect,  // each thread loads its own from global memory
  kKeyRow,  // the rows are all alike, and a loader puts one in shared memory, as floats
  kTiles,   // TMA brings them to shared memory
};

}  // namespace b200_attn
