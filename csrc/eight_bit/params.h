// The parameters of the helper kernels that come before an 8-bit kernel.
#pragma once

#include <cstdint>

#include "eight_bit/scales.h"
#include "helpers/row_tiles.h"
#include "masks/views.h"

namespace b200_attn {

struct DualParams {
  uint64_t kept_address = 0;  // see IndexParams
  int32_t rows = 0;           // of the index
  int32_t least_tiles = 0;    // that the index must keep, for 8 bits to pay
  int32_t jobs = 0;           // of the schedule: a counter that starts here is spent
  uint64_t eight_bit_tickets_address = 0;
  uint64_t exact_tickets_address = 0;
};

// Of one channel, over the used keys in a run of tiles.
struct alignas(16) ChannelRange {
  float sum;  // times kSumScale, so that it cannot overflow
  float lowest, highest;
  float keys;

  static constexpr float kSumScale = 0x1p-32F;
};

inline constexpr int kMeasureCtasPerSm = 3;

// For measure_channels and finish_channels. The heads of K come first, and then those of V.
struct ChannelParams {
  RowTiles k, v;
  KeyBits used_in_k, used_in_v;  // see used_keys.cuh
  DataType dtype = DataType::kBf16;
  int32_t k_heads = 0;  // in the whole batch
  int32_t run_tiles = 0;
  Divisor runs;                       // per head
  uint64_t ranges_address = 0;        // ChannelRange [head, run, feature]
  uint64_t channels_address = 0;      // Channel [head, feature]
  uint64_t dual_tickets_address = 0;  // see eight_bits_lost()
};

// Blackwell's code would spill with the registers that three leave it.
B200_ATTN_HOST_DEVICE constexpr int quantise_ctas_per_sm(int arch) { return arch >= 100 ? 2 : 3; }

struct QuantiseParams {
  RowTiles q, k, v;
  KeyBits used_in_k, used_in_v;  // see used_keys.cuh
  DataType dtype = DataType::kBf16;
  LogScale log_scale;
  Divisor k_group;               // query heads per K head
  int32_t interleaves_keys = 0;  // see quantise_values.cuh
  int32_t by_blocks = 0;         // for a sparse kernel: each block of 64 keys stands by itself
  uint64_t k_channels_address = 0;
  Scales scales;
  // Bytes [batch, head, row, feature] for Q and K, and [batch, head, key tile, feature, key] for V.
  // The rows of Q and K are not padded to whole tiles.
  uint64_t q_address = 0, k_address = 0, v_address = 0;
  uint64_t dual_tickets_address = 0;  // see eight_bits_lost()
};

}  // namespace b200_attn
