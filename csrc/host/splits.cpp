#include "host/splits.h"

#include "helpers/params.h"

namespace b200_attn::host {

Splits::Splits(const Setting& setting, Workspace& workspace) {
  const int64_t shares = setting.schedule.jobs - setting.schedule.whole_jobs;
  const int64_t rows = 2 * shares * setting.schedule.item_rows;
  out_ = workspace.add(rows * setting.problem.head_dim, sizeof(float));
  stats_ = workspace.add(rows, 2 * sizeof(float));
}

Launch Splits::merge_splits(const Setting& setting) const {
  const Schedule& schedule = setting.schedule;
  MergeParams params;
  params.schedule = schedule;
  params.partials = partials(setting);
  params.share = Divisor(schedule.split_share);
  params.item_rows = Divisor(schedule.item_rows);
  params.dtype = setting.problem.dtype;
  params.head_dim = to_int32(setting.problem.head_dim);
  params.q_len = to_int32(setting.problem.q_len);
  params.lse = lse_view(setting.problem);
  params.out_address = setting.problem.out.address;
  params.out_batch_stride = setting.problem.out.batch_stride;
  params.out_head_stride = setting.problem.out.head_stride;
  params.out_row_stride = setting.problem.out.row_stride;
  const int64_t rows = int64_t{schedule.split_items} * schedule.item_rows;
  const int64_t threads = rows * setting.problem.head_dim / kMergeFeatures;
  return make_launch(setting.helper("merge_splits"), threads / kHelperThreads, kHelperThreads,
                     params);
}

}  // namespace b200_attn::host
