#include "host/problem.h"

#include <algorithm>

namespace b200_attn::host {
namespace {

// cuTensorMapEncodeTiled's limits on addresses and on strides in bytes.
constexpr int64_t kTmaAlignment = 16;
constexpr int64_t kTmaStrideLimit = int64_t{1} << 40;

bool tma_can_step(int64_t stride, int bytes_each) {
  return stride >= 0 && stride < kTmaStrideLimit / bytes_each &&
         stride * bytes_each % kTmaAlignment == 0;
}

template <class View>
MaskTiles distinct_tiles(const Problem& problem, const View& mask) {
  return {mask.batch_stride == 0 ? 1 : problem.batch, mask.head_stride == 0 ? 1 : problem.q_heads,
          mask.row_stride == 0 ? 1 : ceil_div(problem.q_len, kQueryTile),
          ceil_div(problem.kv_len, kKeyTile)};
}

}  // namespace

TileTable MaskTiles::table(uint64_t address, int64_t row_length) const {
  const auto stride = [](int64_t size, int64_t packed) { return to_int32(size == 1 ? 0 : packed); };
  return {address, stride(batch, heads * rows * row_length), stride(heads, rows * row_length),
          stride(rows, row_length)};
}

MaskTiles attn_mask_tiles(const Problem& problem) { return distinct_tiles(problem, problem.mask); }

MaskTiles indexed_tiles(const Problem& problem) {
  const MaskTiles of_entries = attn_mask_tiles(problem);
  const MaskTiles of_blocks = distinct_tiles(problem, problem.block_mask);
  return {std::max(of_entries.batch, of_blocks.batch), std::max(of_entries.heads, of_blocks.heads),
          std::max(of_entries.rows, of_blocks.rows), of_entries.keys};
}

Operand dense_operand(uint64_t address, int64_t heads, int64_t rows, int element_bytes) {
  constexpr int64_t kHeadDim = 128;
  static_assert(kHeadDim == kEightBitHeadDim && kHeadDim == kSolHeadDim);
  return {
      {address, heads * rows * kHeadDim, rows * kHeadDim, kHeadDim}, heads, rows, element_bytes};
}

RowTiles row_tiles(const Problem& problem, const Operand& tensor) {
  const auto& [view, heads, rows, element_bytes] = tensor;
  const int64_t tiles = ceil_div(rows, RowTiles::kRows);
  return {view.address,
          view.batch_stride,
          view.head_stride,
          view.row_stride,
          to_int32(rows),
          to_int32(problem.batch * heads * tiles),
          Divisor(to_int32(std::max<int64_t>(tiles, 1))),
          Divisor(to_int32(heads))};
}

LseView lse_view(const Problem& problem) {
  return {problem.lse_address, 0, problem.q_heads * problem.q_len, problem.q_len};
}

bool tma_can_address(const TensorView& view, int64_t batch, int64_t heads, int64_t rows) {
  const auto can_step = [](int64_t size, int64_t stride) {
    return size == 1 || tma_can_step(stride, kElementBytes);
  };
  return view.address % kTmaAlignment == 0 && can_step(batch, view.batch_stride) &&
         can_step(heads, view.head_stride) && can_step(rows, view.row_stride);
}

bool tma_can_address(const MaskView& mask) {
  const int size = entry_bytes(mask.type);
  return mask.address % kTmaAlignment == 0 && mask.key_stride == 1 &&
         tma_can_step(mask.batch_stride, size) && tma_can_step(mask.head_stride, size) &&
         tma_can_step(mask.row_stride, size);
}

}  // namespace b200_attn::host
