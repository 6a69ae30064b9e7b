#include "host/call.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

namespace b200_attn::host {
namespace {

enum Dimension { kBatch, kHead, kRow, kFeature };

std::string to_string(const Extents& sizes) {
  return "[" + std::to_string(sizes[0]) + ", " + std::to_string(sizes[1]) + ", " +
         std::to_string(sizes[2]) + ", " + std::to_string(sizes[3]) + "]";
}

DataType data_type(ScalarType dtype) {
  if (dtype == ScalarType::kBf16) {
    return DataType::kBf16;
  }
  if (dtype == ScalarType::kFp16) {
    return DataType::kFp16;
  }
  throw std::invalid_argument("query must be bfloat16 or float16");
}

void check_query(const TensorInfo& query) {
  const DataType dtype = data_type(query.dtype);
  std::set<int> head_dims;
  for (const Kernel& kernel : kernels()) {
    if (kernel.features && kernel.features->dtype == dtype) {
      if (kernel.features->head_dim == query.sizes[kFeature]) {
        return;
      }
      head_dims.insert(kernel.features->head_dim);
    }
  }
  std::string choices;
  for (const int head_dim : head_dims) {
    choices += (choices.empty() ? "" : " or ") + std::to_string(head_dim);
  }
  throw std::invalid_argument("query " + to_string(query.sizes) + " must have a head size of " +
                              choices);
}

void check_key_or_value(const char* name, const TensorInfo& tensor, const TensorInfo& query) {
  if (tensor.dtype != query.dtype) {
    throw std::invalid_argument(std::string(name) + " must have the dtype of query");
  }
  const auto require = [&](bool holds, const char* rule) {
    if (!holds) {
      throw std::invalid_argument(std::string(name) + " " + to_string(tensor.sizes) + " must " +
                                  rule + " query " + to_string(query.sizes));
    }
  };
  const int64_t heads = tensor.sizes[kHead];
  require(tensor.sizes[kBatch] == query.sizes[kBatch], "have the batch size of");
  require(heads == query.sizes[kHead] || (heads > 0 && query.sizes[kHead] % heads == 0),
          "have a head count that divides that of");
  require(tensor.sizes[kFeature] == query.sizes[kFeature], "have the head size of");
}

MaskType mask_type(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::kBool:
      return MaskType::kBool;
    case ScalarType::kBf16:
      return MaskType::kBf16;
    case ScalarType::kFp16:
      return MaskType::kFp16;
    default:
      return MaskType::kFp32;
  }
}

bool broadcasts(const Extents& sizes, const Extents& target) {
  return std::equal(sizes.begin(), sizes.end(), target.begin(),
                    [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; });
}

bool is_grouped(const Call& call) {
  return std::min(call.key.sizes[kHead], call.value.sizes[kHead]) < call.query.sizes[kHead];
}

void check_mask(const TensorInfo& mask, const Call& call) {
  if (mask.dtype != ScalarType::kBool && mask.dtype != ScalarType::kFp32 &&
      mask.dtype != call.query.dtype) {
    throw std::invalid_argument("attn_mask must be bool, float32 or of the dtype of query");
  }
  Extents scores = call.query.sizes;
  scores.back() = call.key.sizes[kRow];
  if (!broadcasts(mask.sizes, scores)) {
    throw std::invalid_argument("attn_mask " + to_string(mask.sizes) + " does not broadcast to " +
                                to_string(scores));
  }
  if (mask.address % entry_bytes(mask_type(mask.dtype)) != 0) {
    throw std::invalid_argument("attn_mask must be aligned to its dtype");
  }
}

void check_block_mask(const BlockMask& blocks, const Call& call) {
  for (const int64_t size : {blocks.rows, blocks.keys}) {
    if (size <= 0 || size % kBlockUnit != 0 || size > kMaxBlockSize) {
      throw std::invalid_argument("block_size must be a multiple of 64 from 64 to 2^30, not " +
                                  std::to_string(size));
    }
  }
  const Extents& sizes = call.query.sizes;
  const Extents expected = {sizes[kBatch], sizes[kHead], ceil_div(sizes[kRow], blocks.rows),
                            ceil_div(call.key.sizes[kRow], blocks.keys)};
  if (blocks.mask.dtype != ScalarType::kBool || !broadcasts(blocks.mask.sizes, expected)) {
    throw std::invalid_argument("block_mask " + to_string(blocks.mask.sizes) +
                                " must be bool, and broadcast to " + to_string(expected));
  }
}

void check_offsets(const PackedOffsets& offsets, const Call& call) {
  for (const auto& [name, info] : {std::pair{"cu_seq_q", offsets.q}, {"cu_seq_k", offsets.kv}}) {
    if (info.dtype != ScalarType::kInt32 || info.sizes.back() == 0 ||
        info.address % sizeof(int32_t) != 0) {
      throw std::invalid_argument(std::string(name) + " must be int32, with at least one offset");
    }
  }
  const int64_t count = offsets.q.sizes.back();
  if (offsets.kv.sizes.back() != count) {
    throw std::invalid_argument("cu_seq_k must have as many offsets as cu_seq_q, which has " +
                                std::to_string(count));
  }
  if (call.causality == Causality::kUpperLeft) {
    throw std::invalid_argument("cu_seq_q allows only the lower right causal diagonal");
  }
  const Extents& sizes = call.query.sizes;
  if (sizes[kRow] > kWindowRows || call.key.sizes[kRow] > kWindowRows) {
    throw std::overflow_error("there are more than 2^30 packed rows");
  }
  // Each sequence may end in a part of a tile.
  if (sizes[kRow] / kQueryTile + count + 1 > kMaxQueryTiles / std::max<int64_t>(sizes[kHead], 1)) {
    throw std::overflow_error("the sequences may have more than 2^30 tiles of 128 rows");
  }
}

TensorView view_of(uint64_t address, const Extents& strides) {
  return {address, strides[kBatch], strides[kHead], strides[kRow]};
}

MaskView mask_view(const TensorInfo& mask) {
  const auto stride = [&](size_t dim) { return mask.sizes[dim] == 1 ? 0 : mask.strides[dim]; };
  return {mask.address, stride(0), stride(1), stride(2), stride(3), mask_type(mask.dtype)};
}

void check_sol(const Sol& sol, const Call& call) {
  const Extents& sizes = call.query.sizes;
  const MaskView mask = call.mask ? mask_view(*call.mask) : MaskView{};
  if (call.key.sizes[kRow] != sizes[kRow] || call.causality != Causality::kNone || call.packed) {
    throw std::invalid_argument("sparse needs equal lengths, and is not causal or packed");
  }
  if (call.mask && (mask.type != MaskType::kBool || mask.row_stride != 0)) {
    throw std::invalid_argument("sparse takes no attn_mask but a bool mask of keys");
  }
  if (!std::isfinite(static_cast<float>(sol.tau)) || sol.first_sink < 0 ||
      sol.end_sink < sol.first_sink || sol.end_sink > sizes[kRow]) {
    throw std::invalid_argument("sparse needs a finite tau, and sinks within the sequence");
  }
  if (const std::optional<BlockMask>& blocks = call.blocks) {
    const Extents wanted = routing_sizes(call);
    if (blocks->rows != kBlockUnit || blocks->keys != kBlockUnit || blocks->mask.sizes != wanted ||
        blocks->mask.strides != packed_strides(wanted)) {
      throw std::invalid_argument("with sparse, block_mask must be contiguous " +
                                  to_string(wanted));
    }
  }
  if (sizes[kFeature] != kSolHeadDim) {
    throw std::overflow_error("the sparse kernels need a head size of 128");
  }
  if (mask.head_stride != 0 && is_grouped(call)) {  // the heads of a group share their means
    throw std::overflow_error("attn_mask varies within a group of heads");
  }
}

BlockMaskView block_mask_view(const BlockMask& blocks, const Problem& problem) {
  const MaskView entries = mask_view(blocks.mask);
  BlockMaskView view;
  view.address = entries.address;
  view.batch_stride = entries.batch_stride;
  view.head_stride = entries.head_stride;
  view.row_stride = entries.row_stride;
  view.key_stride = entries.key_stride;
  view.rows = Divisor(static_cast<int32_t>(blocks.rows));
  view.keys = Divisor(static_cast<int32_t>(blocks.keys));
  view.last_row = static_cast<int32_t>(problem.q_len - 1);
  view.last_key = static_cast<int32_t>(problem.kv_len - 1);
  return view;
}

Offsets offsets_into(int64_t total, const TensorInfo& offsets) {
  return {offsets.address, offsets.strides.back(), static_cast<int32_t>(total)};
}

// Whether `inner` steps through memory in smaller strides than `outer`. A dimension of size 1
// shares its stride with the one outside it.
bool lies_inside(const TensorInfo& tensor, size_t inner, size_t outer) {
  if (tensor.strides[inner] != tensor.strides[outer]) {
    return tensor.strides[inner] < tensor.strides[outer];
  }
  return tensor.sizes[inner] == 1 && tensor.sizes[outer] != 1;
}

Extents dense_strides(const Extents& sizes, const std::array<size_t, 3>& outermost_first) {
  Extents strides{};
  strides[kFeature] = 1;
  int64_t stride = sizes[kFeature];
  for (auto dim = outermost_first.rbegin(); dim != outermost_first.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= std::max<int64_t>(sizes[*dim], 1);
  }
  return strides;
}

}  // namespace

void check_call(const Call& call) {
  const Extents& sizes = call.query.sizes;
  check_query(call.query);
  check_key_or_value("key", call.key, call.query);
  check_key_or_value("value", call.value, call.query);
  if (call.value.sizes[kRow] != call.key.sizes[kRow]) {
    throw std::invalid_argument("value " + to_string(call.value.sizes) +
                                " must have the length of key " + to_string(call.key.sizes));
  }
  if (call.mask) {
    check_mask(*call.mask, call);
  }
  if (call.blocks) {
    check_block_mask(*call.blocks, call);
  }
  if (call.packed) {
    check_offsets(*call.packed, call);
  }
  if (call.sol) {
    check_sol(*call.sol, call);
  }
  if (call.scale && !(std::abs(*call.scale) <= kMaxScale)) {
    throw std::invalid_argument("scale must be finite and at most 1e30 in size");
  }
  if (call.least_density && !(*call.least_density >= 0 && *call.least_density <= 1)) {
    throw std::invalid_argument("least_density must be from 0 to 1");
  }
  if (sizes[kRow] > kMaxLength || call.key.sizes[kRow] > kMaxLength) {
    throw std::overflow_error("a length is beyond 2^31 - 1024");
  }
  if (!is_empty(call) &&
      sizes[kBatch] * sizes[kHead] * ceil_div(sizes[kRow], kQueryTile) > kMaxQueryTiles) {
    throw std::overflow_error("query has more than 2^30 tiles of 128 rows");
  }
}

Choice choose_kernel(const Device& device, const Call& call) {
  const Extents& sizes = call.query.sizes;
  Demand demand;
  demand.dtype = data_type(call.query.dtype);
  demand.head_dim = static_cast<int>(sizes[kFeature]);
  demand.has_attn_mask = call.mask.has_value();
  if (call.sol) {
    demand.block_rows = demand.block_keys = kBlockUnit;
  } else if (call.blocks) {
    demand.block_rows = call.blocks->rows;
    demand.block_keys = call.blocks->keys;
  }
  demand.tuning = call.tuning;
  demand.is_causal_or_packed = call.causality != Causality::kNone || call.packed.has_value();
  demand.q_len = sizes[kRow];
  demand.least_density = call.least_density;
  const int64_t k_heads = call.key.sizes[kHead];
  const int64_t v_heads = call.value.sizes[kHead];
  if (!call.is_pinned && !call.packed) {
    const int64_t group =
        std::max<int64_t>(sizes[kHead] / std::max({k_heads, v_heads, int64_t{1}}), 1);
    demand.workload = {device.sm_count, sizes[kBatch] * sizes[kHead], call.key.sizes[kRow], group};
  }
  MaskKind mask;
  if (call.mask) {
    const MaskView view = mask_view(*call.mask);
    mask = {view.type == MaskType::kBool, view.row_stride != 0, view.head_stride != 0};
  }
  demand.precision =
      precision_for(call.precision, mask, is_grouped(call), call.scale.value_or(1.0));
  return choose_kernel(device.arch, demand);
}

bool is_empty(const Call& call) {
  const Extents& sizes = call.query.sizes;
  return sizes[kBatch] == 0 || sizes[kHead] == 0 || sizes[kRow] == 0 || call.key.sizes[kRow] == 0;
}

bool usable_in_place(const TensorInfo& tensor) {
  return tensor.strides[kFeature] == 1 &&
         tma_can_address(view_of(tensor.address, tensor.strides), tensor.sizes[kBatch],
                         tensor.sizes[kHead], tensor.sizes[kRow]);
}

Extents packed_strides(const Extents& sizes) { return dense_strides(sizes, {kBatch, kHead, kRow}); }

Extents routing_sizes(const Call& call) {
  const Extents& sizes = call.query.sizes;
  const int64_t blocks = ceil_div(sizes[kRow], kBlockUnit);
  return {sizes[kBatch], sizes[kHead], blocks, blocks};
}

Extents output_strides(const TensorInfo& query) {
  // An expanded dimension says nothing about order, and keeps its place.
  std::array<size_t, 3> order = {kBatch, kHead, kRow};
  for (size_t first = 0; first < order.size(); ++first) {
    for (size_t second = first + 1; second < order.size(); ++second) {
      if (query.strides[order[first]] != 0 && query.strides[order[second]] != 0 &&
          lies_inside(query, order[first], order[second])) {
        std::swap(order[first], order[second]);
      }
    }
  }
  return dense_strides(query.sizes, order);
}

Problem make_problem(const Call& call, const TensorInfo& out, uint64_t lse_address) {
  Problem problem;
  problem.dtype = data_type(call.query.dtype);
  problem.batch = call.query.sizes[kBatch];
  problem.q_heads = call.query.sizes[kHead];
  problem.k_heads = call.key.sizes[kHead];
  problem.v_heads = call.value.sizes[kHead];
  problem.q_len = call.query.sizes[kRow];
  problem.kv_len = call.key.sizes[kRow];
  problem.head_dim = call.query.sizes[kFeature];
  problem.scale = static_cast<float>(
      call.scale.value_or(1.0 / std::sqrt(static_cast<double>(problem.head_dim))));
  if (call.causality != Causality::kNone) {
    problem.diagonal = call.causality == Causality::kUpperLeft ? 0 : problem.kv_len - problem.q_len;
  }
  problem.q = view_of(call.query.address, call.query.strides);
  problem.k = view_of(call.key.address, call.key.strides);
  problem.v = view_of(call.value.address, call.value.strides);
  problem.out = view_of(out.address, out.strides);
  problem.lse_address = lse_address;
  problem.sol = call.sol;
  if (call.mask) {
    problem.mask = mask_view(*call.mask);
  }
  if (call.blocks) {
    problem.block_mask = block_mask_view(*call.blocks, problem);
  }
  if (problem.is_masked() && indexed_tiles(problem).count() > kMaxMaskTiles) {
    throw std::overflow_error("the masks cover 2^31 or more distinct tiles of 128 x 128");
  }
  if (call.packed) {
    problem.packing = {call.packed->q.sizes.back() - 1, offsets_into(problem.q_len, call.packed->q),
                       offsets_into(problem.kv_len, call.packed->kv)};
  }
  return problem;
}

}  // namespace b200_attn::host
