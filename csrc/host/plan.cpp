#include "host/plan.h"

#include <algorithm>

#include "host/schedule.h"

namespace b200_attn::host {
namespace {

// How many bits a redo's largest P lies below 1: room for a sum over every key, and for rounding.
float redo_headroom(int64_t kv_len) { return static_cast<float>(ceil_log2(kv_len) + 1); }

TensorMapArgs tensor_map(size_t param_offset, const Problem& problem, const Operand& tensor,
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

AttentionParams attention_params(const Plan& plan, const Setting& setting, const Kernel& kernel) {
  const Problem& p = setting.problem;
  AttentionParams params{};
  params.schedule = setting.schedule;
  params.k_group = Divisor(to_int32(p.q_heads / p.k_heads));
  params.v_group = Divisor(to_int32(p.q_heads / p.v_heads));
  params.cluster_size = setting.cluster_size;
  params.q_len = to_int32(p.q_len);
  params.kv_len = to_int32(p.kv_len);
  params.log_scale = log_scale_of(p.scale);
  params.scales_first = p.scale > kSmallestDeferredScale ? 0 : 1;
  params.redo_headroom = redo_headroom(p.kv_len);
  params.lse = lse_view(p);
  if (plan.masks) {
    plan.masks->describe(setting, kernel.geometry, params);
  }
  if (plan.packed) {
    plan.packed->describe(setting, params);
  }
  if (plan.splits) {
    params.partials = plan.splits->partials(setting);
  }
  return params;
}

std::optional<Pooled> pooled_of(const Plan& plan, const Setting& setting) {
  return plan.masks ? plan.masks->pooled(setting) : std::nullopt;
}

Launch attention(const Plan& plan, const Setting& setting, const Kernel& kernel,
                 const Buffer& tickets) {
  const Problem& p = setting.problem;
  const Geometry& geometry = kernel.geometry;
  AttentionParams params = attention_params(plan, setting, kernel);
  params.dealing.tickets_address = setting.address_of(tickets);
  Operands inputs = p.operands();
  std::optional<Pooled> pooled = pooled_of(plan, setting);
  if (plan.eight_bit && kernel.is_eight_bit()) {
    plan.eight_bit->describe(setting, params);
    inputs = plan.eight_bit->operands(setting);
    if (pooled) {
      pooled = plan.eight_bit->quantised(setting, *pooled);
    }
  }
  const auto& [q, k, v] = inputs;

  const int ctas = setting.schedule.workers * setting.cluster_size;
  Launch launch = make_launch(kernel, ctas, geometry.threads, params);
  launch.cluster = setting.cluster_size;
  // The CTAs of a pair each fetch half of the keys, but a paired MMA halves V by its features.
  const int key_rows = kernel.is_sparse() ? kBlockUnit : kKeyTile / setting.cluster_size;
  const int value_rows = geometry.pairs_mmas ? kKeyTile : key_rows;
  launch.tensor_maps = {tensor_map(offsetof(AttentionParams, q_map), p, q, geometry.tile_rows),
                        tensor_map(offsetof(AttentionParams, k_map), p, k, key_rows),
                        tensor_map(offsetof(AttentionParams, v_map), p, v, value_rows),
                        tensor_map(offsetof(AttentionParams, out_map), p,
                                   {p.out, p.q_heads, p.q_len}, geometry.store_rows)};
  if (params.entry_route == EntryRoute::kTiles) {
    launch.tensor_maps.push_back(mask_map(p, geometry.entry_rows));
  }
  if (pooled) {
    constexpr size_t kTail = offsetof(AttentionParams, gathering) + offsetof(Gathering, tail);
    launch.tensor_maps.push_back(tensor_map(kTail + offsetof(Tail, k_map), p, pooled->k, key_rows));
    launch.tensor_maps.push_back(tensor_map(kTail + offsetof(Tail, v_map), p, pooled->v, key_rows));
  }
  return launch;
}

}  // namespace

Plan make_plan(const Problem& problem, const Choice& choice, int sm_count) {
  const Geometry& geometry = choice.attention->geometry;
  const int cluster_size = choose_cluster_size(problem, geometry, sm_count);
  const int workers = std::max(sm_count / cluster_size, 1);
  Plan plan;
  Setting& setting = plan.setting;
  setting = {problem, choice.attention, sm_count, cluster_size,
             make_schedule(problem, workers, cluster_size * geometry.cta_rows,
                           /*may_split=*/!choice.attention->is_sparse())};
  if (setting.schedule.jobs > setting.schedule.workers || choice.dual) {
    setting.tickets = plan.workspace.add(1, sizeof(int32_t));
  }
  if (problem.is_masked()) {
    plan.masks.emplace(setting, choice.dual.has_value(), plan.workspace);
  }
  if (problem.packing) {
    plan.packed.emplace(setting, plan.workspace);
  }
  if (choice.attention->is_eight_bit()) {
    const Buffer kept_tiles = plan.masks ? plan.masks->kept_tiles() : std::nullopt;
    plan.eight_bit.emplace(setting, choice.dual, kept_tiles, plan.workspace);
  }
  if (setting.schedule.split_items > 0) {
    plan.splits.emplace(setting, plan.workspace);
  }
  return plan;
}

Launches launches_of(const Plan& plan, uint64_t workspace_address) {
  Setting setting = plan.setting;
  setting.workspace_address = workspace_address;
  Launches launches;
  if (plan.masks) {
    plan.masks->add_launches(setting, launches);
  } else if (plan.packed) {
    launches.push_back(plan.packed->list_sequences(setting));
  } else if (setting.tickets) {
    const ResetParams params{setting.address_of(setting.tickets)};
    launches.push_back(make_launch(setting.helper("reset_tickets"), 1, kWarpSize, params));
  }
  if (plan.eight_bit) {
    plan.eight_bit->add_launches(setting, pooled_of(plan, setting), launches);
  }
  launches.push_back(attention(plan, setting, *setting.attention, setting.tickets));
  if (plan.eight_bit && plan.eight_bit->exact_kernel() != nullptr) {
    launches.push_back(
        attention(plan, setting, *plan.eight_bit->exact_kernel(), plan.eight_bit->exact_tickets()));
  }
  if (plan.splits) {
    launches.push_back(plan.splits->merge_splits(setting));
  }
  return launches;
}

}  // namespace b200_attn::host
