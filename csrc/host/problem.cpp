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

// Of Q and K together.
int64_t row_blocks(const Problem& problem) {
  return problem.batch * (problem.q_heads * ceil_div(problem.q_len, RowBlocks::kBlockRows) +
                          problem.k_heads * ceil_div(problem.kv_len, RowBlocks::kBlockRows));
}

}  // namespace

MaskTiles attn_mask_tiles(const Problem& problem) { return distinct_tiles(problem, problem.mask); }

MaskTiles indexed_tiles(const Problem& problem) {
  const MaskTiles of_entries = attn_mask_tiles(problem);
  const MaskTiles of_blocks = distinct_tiles(problem, problem.block_mask);
  return {std::max(of_entries.batch, of_blocks.batch), std::max(of_entries.heads, of_blocks.heads),
          std::max(of_entries.rows, of_blocks.rows), of_entries.keys};
}

// A diagonal or a block mask might hide the keys that outweigh the padding. With few queries
// a call is bound by reading K, which the bound on the scores would do once more.
bool may_leave_out_padding(const Problem& problem) {
  return problem.has_attn_mask() && problem.mask.type != MaskType::kBool &&
         problem.kv_len > kKeyTile && problem.q_len > kQueryTile && !problem.diagonal &&
         problem.block_mask.address == 0 && row_blocks(problem) <= kMaxQueryTiles;
}

int64_t bounding_ctas(const Problem& problem, int sm_count) {
  return std::min(row_blocks(problem), int64_t{kBoundCtasPerSm} * sm_count);
}

// The CTAs make about one wave. More runs than this would slow finish_channels.
int64_t measured_run_tiles(const Problem& problem, int sm_count) {
  constexpr int64_t kMostRuns = 64;
  const int64_t heads = problem.batch * (problem.k_heads + problem.v_heads);
  const int64_t runs =
      std::clamp<int64_t>(int64_t{kMeasureCtasPerSm} * sm_count / heads, 1, kMostRuns);
  return ceil_div(ceil_div(problem.kv_len, kKeyTile), runs);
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
