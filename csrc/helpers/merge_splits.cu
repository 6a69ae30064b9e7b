// Joins the pieces of the items that were split along the keys, always in the same order.
#include "common/results.cuh"
#include "helpers/params.h"

namespace b200_attn {
namespace {

// The rows of Partials that hold the pieces of one row of one split item.
class Pieces {
 public:
  __device__ __forceinline__ Pieces(const MergeParams& params, int split_item, int item_row)
      : schedule_(params.schedule),
        first_tile_(split_item * schedule_.key_tiles.value),
        item_row_(item_row),
        first_share_(params.share.divide(first_tile_)),
        last_share_(params.share.divide(first_tile_ + schedule_.key_tiles.value - 1)) {}

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll 4
    for (int share = first_share_; share <= last_share_; ++share) {
      const int piece = share * schedule_.split_share < first_tile_ ? 1 : 0;
      visit(partial_row(schedule_, 2 * share + piece, item_row_));
    }
  }

 private:
  const Schedule& schedule_;
  int first_tile_, item_row_, first_share_, last_share_;
};

template <DataType kType>
__device__ __forceinline__ uint2 pack(float4 x) {
  return {pack_output<kType>(x.x, x.y), pack_output<kType>(x.z, x.w)};
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kHelperThreads, 4)
    merge_splits(const __grid_constant__ MergeParams params) {
  static_assert(kMergeFeatures == 4);
  const Schedule& schedule = params.schedule;
  const int element = static_cast<int>(blockIdx.x * kHelperThreads + threadIdx.x) * kMergeFeatures;
  const int feature = element & (params.head_dim - 1);
  const int row = element >> (__ffs(params.head_dim) - 1);
  const int split_item = params.item_rows.divide(row);
  const int item_row = row - split_item * schedule.item_rows;
  const Item item = locate_item(schedule, schedule.whole_jobs + split_item);
  const Pieces pieces(params, split_item, item_row);

  ptx::follow_previous_kernel();
  if (item.first_row + item_row >= params.q_len) return;

  float reference = -ptx::kInfinity;
  pieces.for_each(
      [&](int at) { reference = fmaxf(reference, partial_stats(params.partials, at).x); });
  const auto weight_of = [&](int at) {
    return log2_weight(partial_stats(params.partials, at), reference);
  };
  float largest = -FLT_MAX;
  pieces.for_each([&](int at) { largest = fmaxf(largest, weight_of(at)); });
  float sum = 0.0F;
  pieces.for_each([&](int at) { sum += ptx::ex2(weight_of(at) - largest); });

  // Weights that add up to 1 cannot make the output overflow.
  const float inverse = inverse_of(sum);
  float4 out{};
  pieces.for_each([&](int at) {
    const float weight = ptx::ex2(weight_of(at) - largest) * inverse;
    const float4 piece = *reinterpret_cast<const float4*>(
        partial_out(params.partials, at, params.head_dim) + feature);
    out = {fmaf(weight, piece.x, out.x), fmaf(weight, piece.y, out.y), fmaf(weight, piece.z, out.z),
           fmaf(weight, piece.w, out.w)};
  });

  const int64_t offset = item.batch * params.out_batch_stride + item.head * params.out_head_stride +
                         (item.first_row + item_row) * params.out_row_stride + feature;
  *ptx::global_pointer<uint2>(params.out_address + offset * kElementBytes) =
      params.dtype == DataType::kBf16 ? pack<DataType::kBf16>(out) : pack<DataType::kFp16>(out);
  if (feature == 0) store_lse(params, item, item_row, reference, largest + ptx::lg2(sum));
}

}  // namespace b200_attn
