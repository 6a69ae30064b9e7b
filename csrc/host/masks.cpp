#include "host/masks.h"

#include <algorithm>

#include "host/schedule.h"

namespace b200_attn::host {
namespace {

// Of Q and K together.
int64_t all_row_tiles(const Problem& problem) {
  return problem.batch * (problem.q_heads * ceil_div(problem.q_len, RowTiles::kRows) +
                          problem.k_heads * ceil_div(problem.kv_len, RowTiles::kRows));
}

// Whether the call looks for tiles of finite padding to leave out: see masks/padding.cuh.
// A diagonal or a block mask might hide the keys that outweigh the padding. With few queries
// a call is bound by reading K, which the bound on the scores would do once more.
bool may_leave_out_padding(const Problem& problem) {
  return problem.has_attn_mask() && problem.mask.type != MaskType::kBool &&
         problem.kv_len > kKeyTile && problem.q_len > kQueryTile && !problem.diagonal &&
         problem.block_mask.address == 0 && all_row_tiles(problem) <= kMaxQueryTiles;
}

int64_t bounding_ctas(const Problem& problem, int sm_count) {
  return std::min(all_row_tiles(problem), int64_t{kBoundCtasPerSm} * sm_count);
}

bool mask_is_aligned(const MaskView& mask, int run) {
  const int64_t size = entry_bytes(mask.type);
  const int64_t strides = mask.batch_stride | mask.head_stride | mask.row_stride;
  const uint64_t offsets = mask.address | static_cast<uint64_t>(strides * size);
  return mask.key_stride == 1 && offsets % mask_load_bytes(run, static_cast<int>(size)) == 0;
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

Masks::Masks(const Setting& setting, bool counts_tiles, Workspace& workspace) {
  const MaskTiles tiles = indexed_tiles(setting.problem);
  if (setting.attention->is_sparse()) {
    sparse_.emplace(setting, workspace);
  } else {
    tile_index_ = workspace.add(tiles.all_rows() * tiles.groups_in_row(), sizeof(TileGroup));
  }
  if (counts_tiles) {
    kept_tiles_ = workspace.add(tiles.all_rows(), sizeof(int32_t));
  }
  if (setting.problem.has_attn_mask() && !(sparse_ && setting.problem.has_mask_of_keys())) {
    tile_states_ = workspace.add(attn_mask_tiles(setting.problem).count(), 1);
  }
  if (may_leave_out_padding(setting.problem)) {
    norms_ = workspace.add(bounding_ctas(setting.problem, setting.sm_count), sizeof(SquaredNorms));
  }
  if (ordering_pays(setting.problem, setting.schedule)) {
    order_ = workspace.add(setting.schedule.jobs, sizeof(int32_t));
  }
}

void Masks::add_launches(const Setting& setting, Launches& launches) const {
  if (tile_states_) {
    launches.push_back(classify_mask_tiles(setting));
  }
  if (norms_) {
    launches.push_back(bound_scores(setting));
  }
  if (sparse_) {
    sparse_->add_launches(setting, tile_states(setting), kept_tiles_, launches);
  } else {
    launches.push_back(index_tiles(setting));
  }
  if (order_) {
    launches.push_back(order_jobs(setting));
  }
}

void Masks::describe(const Setting& setting, const Geometry& geometry,
                     AttentionParams& params) const {
  params.mask = tile_states_ ? setting.problem.mask : MaskView{};
  params.mask_is_aligned = mask_is_aligned(setting.problem.mask, geometry.mask_run) ? 1 : 0;
  params.entry_route = entry_route(setting.problem, geometry);
  params.tile_index = tile_index(setting);
  if (sparse_) {
    sparse_->describe(setting, params.gathering);
  }
  params.dealing.order_address = setting.address_of(order_);
}

TileIndex Masks::tile_index(const Setting& setting) const {
  const MaskTiles tiles = indexed_tiles(setting.problem);
  return {tiles.table(setting.address_of(tile_index_), tiles.groups_in_row())};
}

TileStates Masks::tile_states(const Setting& setting) const {
  const MaskTiles tiles = attn_mask_tiles(setting.problem);
  return {tiles.table(setting.address_of(tile_states_), tiles.keys)};
}

Launch Masks::classify_mask_tiles(const Setting& setting) const {
  const MaskTiles tiles = attn_mask_tiles(setting.problem);
  ClassifyParams params;
  params.mask = setting.problem.mask;
  params.states_address = setting.address_of(tile_states_);
  params.rows = to_int32(setting.problem.mask.row_stride == 0 ? 1 : setting.problem.q_len);
  params.keys = to_int32(setting.problem.kv_len);
  params.key_tiles = Divisor(to_int32(tiles.keys));
  params.query_tiles = Divisor(to_int32(tiles.rows));
  params.heads = Divisor(to_int32(tiles.heads));
  // A CTA takes several tiles once there are more than the GPU can work on at once.
  constexpr int64_t kCtasPerSm = 8;
  params.tiles = to_int32(tiles.count());
  params.tiles_per_cta = to_int32(std::clamp<int64_t>(
      tiles.count() / (kCtasPerSm * setting.sm_count), 1, kHelperThreads / kWarpSize));
  const int64_t ctas = ceil_div(tiles.count(), params.tiles_per_cta);
  return make_launch(setting.helper("classify_mask_tiles"), ctas, kHelperThreads, params);
}

Launch Masks::bound_scores(const Setting& setting) const {
  const Problem& p = setting.problem;
  BoundParams params;
  params.q = row_tiles(p, p.operands().q);
  params.k = row_tiles(p, p.operands().k);
  params.dtype = p.dtype;
  params.head_dim = to_int32(p.head_dim);
  params.states_address = setting.address_of(tile_states_);
  params.tiles = to_int32(attn_mask_tiles(p).count());
  params.norms_address = setting.address_of(norms_);
  return make_launch(setting.helper("bound_scores"), bounding_ctas(p, setting.sm_count),
                     kHelperThreads, params);
}

Launch Masks::index_tiles(const Setting& setting) const {
  const MaskTiles tiles = indexed_tiles(setting.problem);
  IndexParams params;
  params.states = tile_states(setting);
  if (norms_) {
    params.padding = {setting.problem.mask,
                      setting.address_of(norms_),
                      to_int32(bounding_ctas(setting.problem, setting.sm_count)),
                      to_int32(setting.problem.q_len),
                      to_int32(setting.problem.kv_len),
                      setting.problem.scale};
  }
  params.block_mask = setting.problem.block_mask;
  params.index = tile_index(setting);
  params.tickets_address = setting.address_of(setting.tickets);
  params.kept_address = setting.address_of(kept_tiles_);
  params.rows = to_int32(tiles.all_rows());
  params.key_tiles = to_int32(tiles.keys);
  params.query_tiles = Divisor(to_int32(tiles.rows));
  params.heads = Divisor(to_int32(tiles.heads));
  const int64_t ctas = ceil_div(tiles.all_rows(), kHelperThreads / kWarpSize);
  return make_launch(setting.helper("index_tiles"), ctas, kHelperThreads, params);
}

Launch Masks::order_jobs(const Setting& setting) const {
  const OrderParams params{setting.schedule, tile_index(setting),
                           sparse_ ? sparse_->lists(setting) : BlockLists{},
                           setting.address_of(order_)};
  // A job may have two pieces, and may rank as if it were twice as long as a typical one.
  const int64_t most_tiles = int64_t{4} * setting.schedule.key_tiles.value;
  return make_launch(setting.helper("order_jobs"), octaves_up_to(most_tiles), kRankingThreads,
                     params);
}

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

}  // namespace b200_attn::host
