// A plain description of one attention call, which check_call() has passed, and of its GPU.
#pragma once

#include <cstdint>
#include <optional>

#include "helpers/params.h"
#include "helpers/row_tiles.h"
#include "params.h"

namespace b200_attn::host {

struct Device {
  int arch = 0;  // compute capability, major * 10 + minor
  int sm_count = 0;
};

// A tensor as an attention kernel reads it.
struct Operand {
  TensorView view;
  int64_t heads, rows;
  int element_bytes = kElementBytes;
};

struct Operands {
  Operand q, k, v;
};

// [batch, head, row, feature] at head size 128, with no gaps.
Operand dense_operand(uint64_t address, int64_t heads, int64_t rows, int element_bytes);

// Sol-Attn's settings. The sinks are a range of tokens, whose blocks every row keeps.
struct Sol {
  double tau = 1;
  int64_t first_sink = 0, end_sink = 0;
  bool sinks_run_dense = true;  // whether the blocks of queries that they touch keep every block
};

// Where the sequences begin and end that are packed along the rows.
struct Packing {
  int64_t sequences = 0;
  Offsets q, kv;
};

struct Problem {
  DataType dtype = DataType::kBf16;
  int64_t batch = 0;
  int64_t q_heads = 0;
  int64_t k_heads = 0;  // divides q_heads
  int64_t v_heads = 0;  // divides q_heads
  int64_t q_len = 0;
  int64_t kv_len = 0;
  int64_t head_dim = 0;
  float scale = 0.0F;
  // With it, query i sees keys 0 to i + diagonal. It may be combined with the masks.
  std::optional<int64_t> diagonal;
  TensorView q, k, v, out;
  uint64_t lse_address = 0;  // packed fp32 [batch, q_heads, q_len], or 0 to leave it out
  MaskView mask;
  BlockMaskView block_mask;
  // With it the batch size is 1, the lengths are totals, and there are no masks.
  std::optional<Packing> packing;
  std::optional<Sol> sol;  // with it, block_mask has blocks of 64 x 64 and is still to be written

  [[nodiscard]] Operands operands() const {
    return {{q, q_heads, q_len}, {k, k_heads, kv_len}, {v, v_heads, kv_len}};
  }
  [[nodiscard]] bool has_mask_of_keys() const {
    return mask.type == MaskType::kBool && mask.row_stride == 0;
  }
  [[nodiscard]] bool has_attn_mask() const { return mask.type != MaskType::kNone; }
  [[nodiscard]] bool is_masked() const { return has_attn_mask() || block_mask.address != 0; }
};

// A scale that is applied late must stay positive.
inline constexpr float kSmallestDeferredScale = 1e-30F;

// Limit on batch * q_heads * ceil(q_len / 128), so that work is indexed in 32 bits.
inline constexpr int64_t kMaxQueryTiles = int64_t{1} << 30;
inline constexpr int64_t kMaxMaskTiles = (int64_t{1} << 31) - 1;

constexpr int64_t ceil_div(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }

// For a count that is known to fit in 32 bits.
constexpr int32_t to_int32(int64_t value) { return static_cast<int32_t>(value); }

// The Sequences of a packed problem: the caller's, and those of the rows before and after them.
inline int64_t listed_sequences(const Problem& problem) {
  return problem.packing ? problem.packing->sequences + 2 : 0;
}

// The tiles of a tensor that has a row for each block of 64 keys.
inline int64_t pooled_tiles(const Problem& problem) {
  return ceil_div(problem.kv_len, int64_t{kBlockUnit} * kKeyTile);
}

// A mask's distinct 128 x 128 tiles: one along each dimension that it broadcasts, but for the keys.
struct MaskTiles {
  int64_t batch, heads, rows, keys;

  [[nodiscard]] int64_t all_rows() const { return batch * heads * rows; }
  [[nodiscard]] int64_t count() const { return all_rows() * keys; }
  [[nodiscard]] int64_t groups_in_row() const { return ceil_div(keys, TileGroup::kTiles); }
  // With `row_length` elements for each of its rows.
  [[nodiscard]] TileTable table(uint64_t address, int64_t row_length) const;
};

MaskTiles attn_mask_tiles(const Problem& problem);
MaskTiles indexed_tiles(const Problem& problem);  // of attn_mask and block_mask together

RowTiles row_tiles(const Problem& problem, const Operand& tensor);
LseView lse_view(const Problem& problem);

// Whether TMA can address the view in place. The stride of a dimension of size 1 is ignored.
bool tma_can_address(const TensorView& view, int64_t batch, int64_t heads, int64_t rows);
bool tma_can_address(const MaskView& mask);

}  // namespace b200_attn::host
