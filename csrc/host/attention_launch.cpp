#include "host/launch_builder.h"

namespace b200_attn::host {
namespace {

// How many bits a redo's largest P lies below 1: room for a sum over every key, and for rounding.
float redo_headroom(int64_t kv_len) { return static_cast<float>(ceil_log2(kv_len) + 1); }

// Turns the batch of a packed tensor's map into the windows that `Sequence` describes.
TensorMapArgs in_windows(TensorMapArgs map) {
  enum Dimension { kFeature, kRow, kHead, kWindow, kWrap };
  constexpr uint64_t kVanishingStride = uint64_t{1} << 34;  // times kWindowRows, it is 2^64
  const uint64_t row_bytes = map.stride_bytes[kRow - 1];
  map.sizes[kWindow] = map.sizes[kRow] + 1;
  map.stride_bytes[kWindow - 1] = row_bytes;
  map.sizes[kRow] = kWindowRows;
  map.sizes[kWrap] = kWindowRows + 1;
  map.stride_bytes[kWrap - 1] = kVanishingStride - row_bytes % kVanishingStride;
  map.overhangs = true;
  return map;
}

// One of the attention kernel's tensors.
struct Mapped {
  TensorView view;
  int64_t heads, rows;
  int element_bytes = kElementBytes;
};

Mapped quantised(uint64_t address, int64_t heads, int64_t rows) {
  const int64_t head_stride = rows * kEightBitHeadDim;
  return {{address, heads * head_stride, head_stride, kEightBitHeadDim}, heads, rows, 1};
}

TensorMapArgs tensor_map(size_t param_offset, const Problem& problem, const Mapped& tensor,
                         int box_rows) {
  const auto [view, heads, rows, element_bytes] = tensor;
  // A dimension of size 1 may have any stride, but TMA checks it all the same.
  const auto stride_bytes = [&](int64_t size, int64_t stride) {
    return static_cast<uint64_t>(size == 1 ? problem.head_dim : stride) * tensor.element_bytes;
  };
  TensorMapArgs map;
  map.param_offset = param_offset;
  map.element_bytes = element_bytes;
  map.address = view.address;
  map.sizes = {static_cast<uint64_t>(problem.head_dim), static_cast<uint64_t>(rows),
               static_cast<uint64_t>(heads), static_cast<uint64_t>(problem.batch), 1};
  map.stride_bytes = {stride_bytes(rows, view.row_stride), stride_bytes(heads, view.head_stride),
                      stride_bytes(problem.batch, view.batch_stride), stride_bytes(1, 0)};
  map.box = {static_cast<uint32_t>(kPanelRowBytes / element_bytes), static_cast<uint32_t>(box_rows),
             1, 1, 1};
  return problem.packing ? in_windows(map) : map;
}

bool mask_is_aligned(const MaskView& mask, int run) {
  const int64_t size = entry_bytes(mask.type);
  const int64_t strides = mask.batch_stride | mask.head_stride | mask.row_stride;
  const uint64_t offsets = mask.address | static_cast<uint64_t>(strides * size);
  return mask.key_stride == 1 && offsets % mask_load_bytes(run, static_cast<int>(size)) == 0;
}

// The mask as [batch, q head, query, key], in boxes of one panel.
TensorMapArgs mask_map(const Problem& problem, int box_rows) {
  const MaskView& mask = problem.mask;
  const int size = entry_bytes(mask.type);
  const auto wide = [](int64_t value) { return static_cast<uint64_t>(value); };
  TensorMapArgs map;
  map.param_offset = offsetof(AttentionParams, mask_map);
  map.element_bytes = size;
  map.address = mask.address;
  map.sizes = {wide(problem.kv_len), wide(problem.q_len), wide(problem.q_heads),
               wide(problem.batch), 1};
  map.stride_bytes = {wide(mask.row_stride * size), wide(mask.head_stride * size),
                      wide(mask.batch_stride * size), 0};
  map.box = {static_cast<uint32_t>(kPanelRowBytes / size), static_cast<uint32_t>(box_rows), 1, 1,
             1};
  return map;
}

EntryRoute entry_route(const Problem& problem, const Geometry& geometry) {
  const MaskView& mask = problem.mask;
  if (!problem.has_attn_mask() || geometry.entry_rows == 0) {
    return EntryRoute::kDirect;
  }
  if (mask.row_stride == 0) {
    return EntryRoute::kKeyRow;
  }
  // A tile of floats would not fit in a slot.
  return mask.type != MaskType::kFp32 && tma_can_address(mask) ? EntryRoute::kTiles
                                                               : EntryRoute::kDirect;
}

}  // namespace

LseView LaunchBuilder::lse() const {
  const Problem& p = problem_;
  if (p.packing) {  // in windows, as the tensor maps are
    return {p.lse_address, -kWindowRows, 1, p.q_len};
  }
  return {p.lse_address, 0, p.q_heads * p.q_len, p.q_len};
}

Launch LaunchBuilder::attention(const Kernel& kernel, const Workspace::Part& tickets) const {
  const Problem& p = problem_;
  const Geometry& geometry = kernel.geometry;
  const Workspace& workspace = plan_.workspace;
  AttentionParams params{};
  params.schedule = plan_.schedule;
  params.dealing = {address_of(tickets), address_of(workspace.order),
                    address_of(workspace.sequences), static_cast<int32_t>(listed_sequences(p))};
  params.k_group = Divisor(static_cast<int32_t>(p.q_heads / p.k_heads));
  params.v_group = Divisor(static_cast<int32_t>(p.q_heads / p.v_heads));
  params.cluster_size = plan_.cluster_size;
  params.q_len = p.packing ? kWindowRows : static_cast<int32_t>(p.q_len);
  params.kv_len = p.packing ? kWindowRows : static_cast<int32_t>(p.kv_len);
  params.wrap = p.packing ? kWindowRows : 0;
  params.log_scale = log_scale_of(p.scale);
  params.scales_first = p.scale > kSmallestDeferredScale ? 0 : 1;
  params.redo_headroom = redo_headroom(p.kv_len);
  params.lse = lse();
  params.partials = partials();
  if (p.is_masked()) {
    params.mask = p.mask;
    params.mask_is_aligned = mask_is_aligned(p.mask, geometry.mask_run) ? 1 : 0;
    params.entry_route = entry_route(p, geometry);
    params.block_mask = p.block_mask;
    params.tile_index = tile_index();
  }

  Mapped q{p.q, p.q_heads, p.q_len};
  Mapped k{p.k, p.k_heads, p.kv_len};
  Mapped v{p.v, p.v_heads, p.kv_len};
  if (kernel.is_eight_bit()) {
    params.scales = scales();
    q = quantised(address_of(workspace.quantised_q), p.q_heads, p.q_len);
    k = quantised(address_of(workspace.quantised_k), p.k_heads, p.kv_len);
    // A transposed tile has as many rows as it has keys, so the loader finds it at its first key.
    static_assert(kEightBitHeadDim == kKeyTile);
    v = quantised(address_of(workspace.quantised_v), p.v_heads,
                  ceil_div(p.kv_len, kKeyTile) * kKeyTile);
  }

  const int ctas = plan_.schedule.workers * plan_.cluster_size;
  Launch launch = make_launch(kernel, ctas, geometry.threads, params);
  launch.cluster = plan_.cluster_size;
  // The CTAs of a pair each fetch half of the keys, but a paired MMA halves V by its features.
  const int key_rows = kKeyTile / plan_.cluster_size;
  const int value_rows = geometry.pairs_mmas ? kKeyTile : key_rows;
  launch.tensor_maps = {tensor_map(offsetof(AttentionParams, q_map), p, q, geometry.tile_rows),
                        tensor_map(offsetof(AttentionParams, k_map), p, k, key_rows),
                        tensor_map(offsetof(AttentionParams, v_map), p, v, value_rows),
                        tensor_map(offsetof(AttentionParams, out_map), p,
                                   {p.out, p.q_heads, p.q_len}, geometry.store_rows)};
  if (params.entry_route == EntryRoute::kTiles) {
    launch.tensor_maps.push_back(mask_map(p, geometry.entry_rows));
  }
  return launch;
}

}  // namespace b200_attn::host
