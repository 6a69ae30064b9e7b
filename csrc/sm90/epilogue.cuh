// Normalises a consumer warp's 16 rows of O and stores them.
#pragma once

#include "common/cluster.cuh"
#include "common/results.cuh"
#include "ptx/shared.cuh"
#include "sm90/storage.cuh"

namespace b200_attn::sm90 {

// What ldmatrix and stmatrix need from this lane to move the warp's rows of columns
// [16 * step, 16 * step + 16) in the order of a wgmma fragment.
template <class TileType>
__device__ __forceinline__ uint32_t fragment_address(const TileType& tile, int warp, int step) {
  const int lane = ptx::fresh_lane_index();
  return tile.chunk_address(warp * 16 + lane % 16, 2 * step + lane / 16);
}

// Writes a warp's fragments straight to the output. Neighbouring lanes swap words, so that each
// store fills whole sectors.
class RowWriter {
 public:
  __device__ __forceinline__ RowWriter(const AttentionParams& params, const Item& item, int warp)
      : lane_(ptx::fresh_lane_index()) {
    const TensorView& out = params.gathering.out;
#pragma unroll
    for (int r = 0; r < ScoreLayout::kRows; ++r) {
      const int row =
          item.first_row + warp * 16 + ScoreLayout::first_row(lane_) + r * ScoreLayout::kRowStep;
      const int64_t offset = item.batch * out.batch_stride + item.head * out.head_stride +
                             row * out.row_stride + (lane_ & 1) * 8 + (lane_ & 2) * 2;
      addresses_[r] = out.address + offset * kElementBytes;
      exists_[r] = row < params.q_len;
    }
  }

  // Columns [16 * step, 16 * step + 16).
  __device__ __forceinline__ void operator()(int step, const uint32_t (&fragment)[4]) const {
    const bool is_odd = (lane_ & 1) != 0;
#pragma unroll
    for (int r = 0; r < ScoreLayout::kRows; ++r) {
      const uint32_t left = fragment[r];
      const uint32_t right = fragment[r + 2];
      const uint32_t swapped = __shfl_xor_sync(ptx::kAllLanes, is_odd ? left : right, 1);
      const uint2 words{is_odd ? swapped : left, is_odd ? right : swapped};
      if (exists_[r]) ptx::global_pointer<uint2>(addresses_[r])[4 * step] = words;
    }
  }

 private:
  int lane_;
  uint64_t addresses_[ScoreLayout::kRows];
  bool exists_[ScoreLayout::kRows];
};

// A piece of work whose last PV may still be running.
template <class Config>
class Epilogue {
  using Layout = typename Config::Scores;  // O lies in the registers as S does
  static constexpr int kValues = Config::kHeadDim / 2;
  static constexpr bool kUsesTile = Config::kOutputRows > 0;

 public:
  // It stores the rows' totals at once.
  template <class Softmax>
  __device__ __forceinline__ Epilogue(const AttentionParams& params, int warp, const Work& work,
                                      const Softmax& softmax)
      : work_(work) {
    const RowTotal totals[] = {softmax.total(0), softmax.total(1)};
    divisors_[0] = totals[0].divisor;
    divisors_[1] = totals[1].divisor;
    if (params.lse.address == 0 && is_whole<Config>(work)) return;
    // The four lanes of a row agree on its total. The first stores one row, the second the other.
    const int lane = ptx::fresh_lane_index();
    if (const int r = lane % Layout::kLanesPerRow; r < Layout::kRows) {
      const int row = first_row(params, warp) + Layout::first_row(lane) + r * Layout::kRowStep;
      const RowTotal total = r == 0 ? totals[0] : totals[1];
      store_row_total<Config>(params, work, row, total.reference, total.log2_sum());
    }
    __syncwarp();
  }

  // Returns whether this lane has seen an overflow. With `kDivides` false, `o` is the output
  // already.
  template <bool kDivides = true>
  __device__ __forceinline__ bool store(const AttentionParams& params, Storage<Config>& storage,
                                        int warp, const float (&o)[kValues]) const {
    const int warp_row = first_row(params, warp);
    // Each branch normalises for itself, or all of the result would need registers at once.
    float out[kValues];
    bool overflowed;
    if (is_whole<Config>(work_)) {
      if constexpr (kUsesTile) WarpStore::wait_until_reusable(Config::kHasRedo && work_.is_redo());
      bool is_unusual = ptx::any_lane(divisors_[0] == 0.0F || divisors_[1] == 0.0F);
      if (!is_unusual) {
        overflowed = normalise<kDivides, false>(o, out);
        write<ptx::pack_finite<Config::kOutputType>>(params, storage, warp, out);
        is_unusual = ptx::any_lane(overflowed);
      }
      if (is_unusual) {
        overflowed = normalise<kDivides, true>(o, out);
        write<pack_output<Config::kOutputType>>(params, storage, warp, out);
      }
      if constexpr (kUsesTile) {
        WarpStore::send(params, work_, warp_row, storage.out, warp * Config::kWarpRows);
      }
    } else {
      overflowed = normalise<kDivides, true>(o, out);
      store_partial(params, warp_row + Layout::first_row(ptx::fresh_lane_index()), out);
    }
    return overflowed;
  }

 private:
  // Counted from the item's first row.
  static __device__ __forceinline__ int first_row(const AttentionParams& params, int warp) {
    return cta_row<Config>(params) + warp * Config::kWarpRows;
  }

  // Returns whether anything has overflowed.
  template <bool kDivides, bool kMayLackKeys>
  __device__ __forceinline__ bool normalise(const float (&o)[kValues],
                                            float (&out)[kValues]) const {
    const float inverse[] = {inverse_of(divisors_[0]), inverse_of(divisors_[1])};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      // A row with no keys gives zeros even if a tile that it shares with others has a NaN in V.
      const bool no_keys = kMayLackKeys && divisors_[Layout::row(i)] == 0.0F;
      out[i] = no_keys ? 0.0F : (kDivides ? o[i] * inverse[Layout::row(i)] : o[i]);
    }
    OverflowProbe probes[Layout::kRows];
#pragma unroll
    for (int i = 0; i < kValues; i += 2) probes[Layout::row(i)].show(out[i], out[i + 1]);
    return probes[0].overflowed() | probes[1].overflowed();
  }

  template <uint32_t kPack(float, float)>
  __device__ __forceinline__ void write(const AttentionParams& params, Storage<Config>& storage,
                                        int warp, const float (&out)[kValues]) const {
    if constexpr (kUsesTile) {
      pack<kPack>(out, [&](int step, const uint32_t(&fragment)[4]) {
        ptx::stmatrix_x4(fragment_address(storage.out, warp, step), fragment);
      });
    } else {
      pack<kPack>(out, RowWriter(params, work_, warp));
      __syncwarp();
    }
  }

  template <uint32_t kPack(float, float), class Write>
  static __device__ __forceinline__ void pack(const float (&out)[kValues], Write write_fragment) {
#pragma unroll
    for (int step = 0; step < kValues / 8; ++step) {
      uint32_t packed[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        packed[j] = kPack(out[8 * step + 2 * j], out[8 * step + 2 * j + 1]);
      }
      write_fragment(step, packed);
    }
  }

  __device__ __forceinline__ void store_partial(const AttentionParams& params, int lane_row,
                                                const float (&out)[kValues]) const {
    const int row = partial_row(params.schedule, work_.slot, lane_row);
    float* first = partial_out(params.partials, row, Config::kHeadDim) +
                   Layout::first_col(ptx::fresh_lane_index());
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const int offset = Layout::row(i) * Layout::kRowStep * Config::kHeadDim + Layout::col(i);
      *reinterpret_cast<float2*>(first + offset) = {out[i], out[i + 1]};
    }
  }

  Work work_;
  float divisors_[Layout::kRows];
};

}  // namespace b200_attn::sm90
