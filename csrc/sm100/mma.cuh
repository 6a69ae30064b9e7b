// The MMA warp. The whole warp waits, and one lane issues every MMA and commit. Where a pair of
// CTAs shares each MMA, only the first one's warp does this.
#pragma once

#include "sm100/stage_walk.cuh"
#include "sm100/storage.cuh"

namespace b200_attn::sm100 {

// The key tiles of successive items as one stream, so that the pipeline never drains between.
template <class Config>
class TileStream {
 public:
  __device__ __forceinline__ TileStream(const AttentionParams& params, WorkQueue& queue)
      : params_(params), works_(queue) {}

  // Moves to the first tile, or to the first after a pause. Returns false at the end of the work.
  __device__ __forceinline__ bool resume() {
    Work work;
    if (!works_.take(work)) return false;
    start_item(work);
    return true;
  }

  // Returns false at a pause.
  __device__ __forceinline__ bool next() {
    if (!ends_item_) {
      starts_item_ = false;
      ends_item_ = !walk_.next();
      return true;
    }
    Work work;
    if (!works_.take_unless_paused(work)) return false;
    start_item(work);
    return true;
  }

  __device__ __forceinline__ bool starts_item() const { return starts_item_; }
  __device__ __forceinline__ bool ends_item() const { return ends_item_; }

 private:
  __device__ __forceinline__ void start_item(const Work& work) {
    walk_.start(params_, work, 0);
    starts_item_ = true;
    ends_item_ = !walk_.next();
  }

  const AttentionParams& params_;
  WorkReader works_;
  StageWalk<Config> walk_;  // a tile ahead
  bool starts_item_, ends_item_;
};

template <class Config>
class MmaIssuer {
  using Stream = TileStream<Config>;
  using Position = RingPosition<Config::kRingSlots>;
  static constexpr int kLastStage = Config::kStages - 1;
  static constexpr int kStep =
      32 / Element<Config::kKeyType>::kBytes;  // of the reduction, in one MMA
  static constexpr int kCtas = Config::kMaxCluster;
  static constexpr int kRows = kCtas * kQueryTile;  // of one MMA

  // The stages share either their query tile or their key tiles.
  static constexpr bool kSharesQuery = Config::kSharesQuery;
  static constexpr bool kSharesKeys = !kSharesQuery;

  // Where each stage finds its tiles of K and V.
  struct Slots {
    Position k[Config::kStages], v[Config::kStages];
  };

 public:
  __device__ __forceinline__ MmaIssuer(const AttentionParams& params, Storage<Config>& storage,
                                       TensorMemory tmem)
      : params_(params), storage_(storage), tmem_(tmem) {}

  __device__ __forceinline__ void run() {
    Stream tiles(params_, storage_.queue);
    while (tiles.resume()) run_until_pause(tiles);
  }

 private:
  // A prologue of QKs, then PV(i) and QK(i + 1) for one stage and then the other. The last tile
  // drains.
  __device__ __forceinline__ void run_until_pause(Stream& tiles) {
    Slots next = take_slots();
#pragma unroll
    for (int stage = 0; stage <= kLastStage; ++stage) issue_qk(stage, next.k[stage], tiles);

    for (bool has_next = true; has_next; tile_parity_ ^= 1) {
      const Slots current = next;
      const bool starts_item = tiles.starts_item();
      const bool ends_item = tiles.ends_item();
      has_next = tiles.next();
      if (has_next) next = take_slots();
#pragma unroll
      for (int stage = 0; stage <= kLastStage; ++stage) {
        issue_pv(stage, current.v[stage], starts_item, ends_item);
        if (has_next) issue_qk(stage, next.k[stage], tiles);
      }
    }
  }

  // In the loader's order.
  __device__ __forceinline__ Slots take_slots() {
    Slots slots;
#pragma unroll
    for (int stage = 0; stage <= kLastStage; ++stage) {
      slots.k[stage] = is_first_user(stage, kSharesKeys) ? kv_position_.take() : slots.k[0];
      slots.v[stage] = is_first_user(stage, kSharesKeys) ? kv_position_.take() : slots.v[0];
    }
    return slots;
  }

  // Of a tile, the first user waits for it, and the last one frees it.
  static __device__ __forceinline__ bool is_first_user(int stage, bool is_shared) {
    return !is_shared || stage == 0;
  }
  static __device__ __forceinline__ bool is_last_user(int stage, bool is_shared) {
    return !is_shared || stage == kLastStage;
  }

  __device__ __forceinline__ void issue_qk(int stage, Position k, const Stream& tiles) {
    constexpr uint32_t kInstruction =
        ptx::kInstructionDescriptor<Config::kQueryType, Config::kKeyType, kRows, kKeyTile, false>;
    if (tiles.starts_item() && is_first_user(stage, kSharesQuery)) {
      storage_.q_ring.wait_full(q_position_.take());
    }
    if (is_first_user(stage, kSharesKeys)) storage_.kv_ring.wait_full(k);
    const int q_tile = Config::query_tile_of(stage);
    const Operand queries(storage_.q, q_tile);
    const Operand keys(storage_.kv, k.slot());
    in_one_lane([&] {
#pragma unroll
      for (int step = 0; step < Config::kHeadDim / kStep; ++step) {
        ptx::tcgen05_mma<kCtas, Config::kQueryType>(tmem_.s(stage, 0), queries.along_cols(step),
                                                    keys.along_cols(step), kInstruction, step > 0);
      }
      commit(storage_.stages[stage].s_full);
      if (tiles.ends_item() && is_last_user(stage, kSharesQuery)) {
        commit(storage_.q_ring.empty[q_tile]);
      }
      if (is_last_user(stage, kSharesKeys)) commit(storage_.kv_ring.empty[k.slot()]);
    });
  }

  __device__ __forceinline__ void issue_pv(int stage, Position v, bool starts_item,
                                           bool ends_item) {
    StageBarriers& barriers = storage_.stages[stage];
    if (is_first_user(stage, kSharesKeys)) storage_.kv_ring.wait_full(v);
    barriers.p_early.wait(tile_parity_);
    in_one_lane([&] { multiply_keys<0, Config::kEarlyKeys>(stage, v, !starts_item); });
    barriers.p_full.wait(tile_parity_);
    in_one_lane([&] {
      multiply_keys<Config::kEarlyKeys, kKeyTile>(stage, v, true);
      if (is_last_user(stage, kSharesKeys)) commit(storage_.kv_ring.empty[v.slot()]);
      if (ends_item) commit(barriers.o_full);
    });
  }

  template <int kBegin, int kEnd>
  __device__ __forceinline__ void multiply_keys(int stage, Position v, bool has_o) const {
    constexpr uint32_t kInstruction =
        ptx::kInstructionDescriptor<Config::kProbabilityType, Config::kValueType, kRows,
                                    Config::kHeadDim, !Config::kValuesAreTransposed>;
    const Operand values(storage_.values(), v.slot());
#pragma unroll
    for (int key = kBegin; key < kEnd; key += kStep) {
      const uint64_t b = values_at<Config>(values, key / kStep);
      ptx::tcgen05_mma_from_tmem<kCtas, Config::kProbabilityType>(
          tmem_.o(stage, 0), tmem_.p<Config::kProbabilityType>(stage, key), b, kInstruction,
          has_o || key > kBegin);
    }
  }

  static __device__ __forceinline__ void commit(ptx::Mbarrier& barrier) {
    ptx::tcgen05_commit<kCtas>(barrier);
  }

  // Orders the MMAs after the waits that came before.
  template <class Issue>
  static __device__ __forceinline__ void in_one_lane(Issue issue) {
    __syncwarp();
    ptx::tcgen05_fence_after_thread_sync();
    if (ptx::elect_one()) issue();
    __syncwarp();
  }

  const AttentionParams& params_;
  Storage<Config>& storage_;
  TensorMemory tmem_;
  RingPosition<Config::kQuerySlots> q_position_;
  Position kv_position_;
  uint32_t tile_parity_ = 0;
};

}  // namespace b200_attn::sm100
