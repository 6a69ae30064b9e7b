#include <algorithm>

#include "host/launch_builder.h"

namespace b200_attn::host {
namespace {

TileTable tile_table(uint64_t address, const MaskTiles& tiles, int64_t row_length) {
  const auto stride = [](int64_t size, int64_t packed) { return narrow(size == 1 ? 0 : packed); };
  return {address, stride(tiles.batch, tiles.heads * tiles.rows * row_length),
          stride(tiles.heads, tiles.rows * row_length), stride(tiles.rows, row_length)};
}

// The grid of a kernel that ranks costs from 1 to `most_tiles`: a CTA for each octave.
int64_t octaves_up_to(int64_t most_tiles) { return ceil_log2(most_tiles + 1); }

}  // namespace

RowBlocks LaunchBuilder::row_blocks(const TensorView& view, int64_t heads, int64_t rows) const {
  const int64_t blocks = ceil_div(rows, RowBlocks::kBlockRows);
  return {view.address,
          view.batch_stride,
          view.head_stride,
          view.row_stride,
          narrow(rows),
          narrow(problem_.batch * heads * blocks),
          Divisor(narrow(blocks)),
          Divisor(narrow(heads))};
}

TileIndex LaunchBuilder::tile_index() const {
  const MaskTiles tiles = indexed_tiles(problem_);
  return {tile_table(address_of(plan_.workspace.tile_index), tiles, tiles.groups_in_row())};
}

Launch LaunchBuilder::reset_tickets() const {
  const ResetParams params{address_of(plan_.workspace.tickets)};
  return make_launch(helper("reset_tickets"), 1, kWarpSize, params);
}

Launch LaunchBuilder::classify_mask_tiles() const {
  const MaskTiles tiles = attn_mask_tiles(problem_);
  ClassifyParams params;
  params.mask = problem_.mask;
  params.states_address = address_of(plan_.workspace.tile_states);
  params.rows = narrow(problem_.mask.row_stride == 0 ? 1 : problem_.q_len);
  params.keys = narrow(problem_.kv_len);
  params.key_tiles = Divisor(narrow(tiles.keys));
  params.query_tiles = Divisor(narrow(tiles.rows));
  params.heads = Divisor(narrow(tiles.heads));
  // A CTA takes several tiles once there are more than the GPU can work on at once.
  constexpr int64_t kCtasPerSm = 8;
  params.tiles = narrow(tiles.count());
  params.tiles_per_cta = narrow(std::clamp<int64_t>(tiles.count() / (kCtasPerSm * plan_.sm_count),
                                                    1, kHelperThreads / kWarpSize));
  const int64_t ctas = ceil_div(tiles.count(), params.tiles_per_cta);
  return make_launch(helper("classify_mask_tiles"), ctas, kHelperThreads, params);
}

Launch LaunchBuilder::bound_scores() const {
  const Problem& p = problem_;
  BoundParams params;
  params.q = row_blocks(p.q, p.q_heads, p.q_len);
  params.k = row_blocks(p.k, p.k_heads, p.kv_len);
  params.dtype = p.dtype;
  params.head_dim = narrow(p.head_dim);
  params.states_address = address_of(plan_.workspace.tile_states);
  params.tiles = narrow(attn_mask_tiles(p).count());
  params.norms_address = address_of(plan_.workspace.norms);
  return make_launch(helper("bound_scores"), bounding_ctas(p, plan_.sm_count), kHelperThreads,
                     params);
}

Launch LaunchBuilder::index_tiles() const {
  const MaskTiles tiles = indexed_tiles(problem_);
  IndexParams params;
  params.states = {
      tile_table(address_of(plan_.workspace.tile_states), attn_mask_tiles(problem_), tiles.keys)};
  if (plan_.workspace.norms) {
    params.padding = {problem_.mask,
                      address_of(plan_.workspace.norms),
                      narrow(bounding_ctas(problem_, plan_.sm_count)),
                      narrow(problem_.q_len),
                      narrow(problem_.kv_len),
                      problem_.scale};
  }
  params.block_mask = problem_.block_mask;
  params.index = tile_index();
  params.tickets_address = address_of(plan_.workspace.tickets);
  params.kept_address = address_of(plan_.workspace.kept_tiles);
  params.rows = narrow(tiles.all_rows());
  params.key_tiles = narrow(tiles.keys);
  params.query_tiles = Divisor(narrow(tiles.rows));
  params.heads = Divisor(narrow(tiles.heads));
  const int64_t ctas = ceil_div(tiles.all_rows(), kHelperThreads / kWarpSize);
  return make_launch(helper("index_tiles"), ctas, kHelperThreads, params);
}

Launch LaunchBuilder::order_entries() const {
  const OrderParams params{plan_.schedule, tile_index(), address_of(plan_.workspace.order)};
  // An entry may have two pieces, and may rank as if it were twice as long as a typical one.
  const int64_t most_tiles = int64_t{4} * plan_.schedule.key_tiles.value;
  return make_launch(helper("order_entries"), octaves_up_to(most_tiles), kRankingThreads, params);
}

Launch LaunchBuilder::list_sequences() const {
  const Packing packing = problem_.packing.value_or(Packing{});
  ListParams params;
  params.q = packing.q;
  params.kv = packing.kv;
  params.sequences_address = address_of(plan_.workspace.sequences);
  params.tickets_address = address_of(plan_.workspace.tickets);
  params.count = narrow(listed_sequences(problem_));
  params.heads = narrow(problem_.q_heads);
  params.item_rows = Divisor(plan_.schedule.item_rows);
  const int64_t ctas = octaves_up_to(plan_.schedule.key_tiles.value);
  return make_launch(helper("list_sequences"), ctas, kRankingThreads, params);
}

Launch LaunchBuilder::merge_splits() const {
  const Schedule& schedule = plan_.schedule;
  MergeParams params;
  params.schedule = schedule;
  params.partials = partials();
  params.share = Divisor(schedule.split_share);
  params.item_rows = Divisor(schedule.item_rows);
  params.dtype = problem_.dtype;
  params.head_dim = narrow(problem_.head_dim);
  params.q_len = narrow(problem_.q_len);
  params.lse = lse();
  params.out_address = problem_.out.address;
  params.out_batch_stride = problem_.out.batch_stride;
  params.out_head_stride = problem_.out.head_stride;
  params.out_row_stride = problem_.out.row_stride;
  const int64_t rows = int64_t{schedule.split_items} * schedule.item_rows;
  const int64_t threads = rows * problem_.head_dim / kMergeFeatures;
  return make_launch(helper("merge_splits"), threads / kHelperThreads, kHelperThreads, params);
}

}  // namespace b200_attn::host
