// A consumer warpgroup: both matrix products and the softmax for 64 query rows.
#pragma once

#include "common/baton.cuh"
#include "common/softmax.cuh"
#include "common/tile_walk.cuh"
#include "masks/sm90_entries.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/handover.cuh"
#include "sm90/storage.cuh"
#include "sparse/gathered_mask.cuh"

namespace b200_attn::sm90 {

template <class Config>
class Consumer {
  using Layout = typename Config::Scores;
  using Softmax = OnlineSoftmax<Config>;
  using Position = ReaderPosition<Config>;
  using Walk = ReaderWalk<Config>;
  static constexpr int kQkSteps = Config::kHeadDim / 16;
  static constexpr int kPvSteps = kKeyTile / 16;

  enum class WhichTile { kFirstOfRun, kFirstOfItem, kLater };

  struct Registers {
    uint32_t q[kQkSteps][4];
    float s[Layout::kValues];
    uint32_t p[kPvSteps][4];
    float o[Config::kHeadDim / 2];
  };

  // The slots that a step's two products read.
  struct Operands {
    Position k;
    Position previous_v;
  };

  // What exponentiate_tile() leaves to be settled.
  struct Outcome {
    typename Softmax::Step step;
    LogScale scale;
  };

 public:
  __device__ __forceinline__ Consumer(const AttentionParams& params, Storage<Config>& storage,
                                      int warp)
      : params_(params),
        storage_(storage),
        warp_(warp),
        works_(storage.queue),
        baton_(warp / 4),
        entries_(storage, warp / 4 % kEntryRings),
        slots_(params, storage) {}

  __device__ __forceinline__ void run() {
    baton_.open();
    for (Work work; works_.borrow(work);) run_until_pause(work);
    baton_.close();
    if constexpr (Config::kOutputRows > 0) WarpStore::wait_until_written();
  }

 private:
  // The pipeline does not drain between work items: an item's first QK goes out with the previous
  // item's last PV, whose O is stored in place of being rescaled.
  __device__ __forceinline__ void run_until_pause(Work& work) {
    Registers r;
    Softmax softmax(params_);
    Walk walk;

    start_item(r, work, walk);
    const Operands first = issue_products<WhichTile::kFirstOfRun>(r, walk, false);
    first_tile<WhichTile::kFirstOfRun>(r, first, work, walk, softmax);
    while (true) {
      const bool has_o = later_tiles(r, work, walk, softmax);
      const WorkReader::Receipt receipt = works_.receipt();
      // For drain(). Inside the branch, this wait makes ptxas take every loop here for divergent.
      storage_.kv_ring.wait_full(v_);
      if (!works_.borrow_unless_paused(work)) {
        const Epilogue<Config> finished(params_, warp_, works_.borrowed(receipt), softmax);
        drain(r, has_o);
        works_.give_back<Config>(receipt, finished.store(params_, storage_, warp_, r.o));
        return;
      }
      start_item(r, work, walk);
      const Operands operands = issue_products<WhichTile::kFirstOfItem>(r, walk, has_o);
      // Adding up the rows must not delay QK. Each order is 1% faster where it is used, on an H100.
      const Softmax previous = softmax;
      const auto tile = [&] {
        first_tile<WhichTile::kFirstOfItem>(r, operands, work, walk, softmax);
      };
      if constexpr (Config::kGroups == 2) tile();
      const Epilogue<Config> finished(params_, warp_, works_.borrowed(receipt), previous);
      if constexpr (Config::kGroups != 2) tile();
      works_.give_back<Config>(receipt, finished.store(params_, storage_, warp_, r.o));
    }
  }

  __device__ __forceinline__ void start_item(Registers& r, const Work& work, Walk& walk) {
    walk.start(params_, work, 0);
    storage_.q_ring.wait_full(q_position_);
    if constexpr (Config::kQueryInRegisters) {
#pragma unroll
      for (int step = 0; step < kQkSteps; ++step) {
        ptx::ldmatrix_x4(r.q[step], fragment_address(storage_.q[q_position_.slot()], warp_, step));
      }
    }
  }

  __device__ __forceinline__ void release_q() {
    if constexpr (Config::kQueryInRegisters) ptx::fence_proxy_async();
    storage_.q_ring.empty[q_position_.take().slot()].arrive_for_warp();
    __syncwarp();
  }

  // It is careful, so it is never tried again, and there is no O to rescale.
  template <WhichTile kWhich>
  __device__ __forceinline__ void first_tile(Registers& r, Operands operands, const Work& work,
                                             const Walk& walk, Softmax& softmax) {
    softmax.start_item(work.is_redo());
    softmax.end_tile(exponentiate_tile<kWhich>(r, operands, work, walk, softmax).step);
  }

  // An item's tiles after its first. Returns whether there were any, and so whether O has a value.
  __device__ __forceinline__ bool later_tiles(Registers& r, const Work& work, Walk& walk,
                                              Softmax& softmax) {
    bool has_o = false;
    for (bool has_next = walk.next(); has_next;) {
      if (!next_k_is_full_) storage_.kv_ring.wait_full(kv_position_);
      Outcome tile;
      float largest_sum;
      while (true) {
        const Operands operands = issue_products<WhichTile::kLater>(r, walk, has_o);
        tile = exponentiate_tile<WhichTile::kLater>(r, operands, work, walk, softmax);
        has_o = true;
        has_next = walk.next();
        const bool is_usual = has_next && next_k_is_full_ && !tile.step.rescales;
        if (is_exceptional(is_usual, tile.step, largest_sum)) break;
        softmax.end_tile(tile.step);
      }
      if (ptx::any_lane(largest_sum > Softmax::kLargestSum)) try_again(r, tile, softmax);
      if (tile.step.rescales) rescale_o(r, tile.step);
      softmax.end_tile(tile.step);
    }
    if constexpr (!Config::kQueryInRegisters) release_q();
    return has_o;
  }

  // Whether the tile is unusual, or out of range in some lane. Every cycle from a softmax to the
  // next QK counts, so one comparison decides both: an unusual tile gets a limit that no sum meets.
  __device__ __forceinline__ bool is_exceptional(bool is_usual, const typename Softmax::Step& step,
                                                 float& largest_sum) const {
    const float limit = is_usual ? Softmax::kLargestSum : -1.0F;
    largest_sum = Softmax::largest_sum(step);
    // With the vote in the same block, ptxas would leave all the packing until after the sums.
    ptx::hold_back(largest_sum, params_.kv_len);
    return ptx::any_lane(!(largest_sum <= limit));
  }

  static __device__ __forceinline__ void try_again(Registers& r, Outcome& tile, Softmax& softmax) {
    tile.step = softmax.careful_step(r.s, tile.scale, false);
    exponentiate_from<0>(r, tile.step);
    ptx::pin(r.p);
  }

  // This tile's QK, and the previous tile's PV.
  template <WhichTile kWhich>
  __device__ __forceinline__ Operands issue_products(Registers& r, Walk& walk, bool has_o) {
    const Position previous_v = v_;
    const Position k = kv_position_.take();
    v_ = kv_position_.take();

    if (kWhich != WhichTile::kLater && !next_k_is_full_) storage_.kv_ring.wait_full(k);
    baton_.take();
    issue_qk(r);
    if constexpr (Config::kQueryInRegisters && kWhich != WhichTile::kLater) release_q();
    if constexpr (kWhich != WhichTile::kFirstOfRun) {
      storage_.kv_ring.wait_full(previous_v);
      issue_pv(r, previous_v, has_o);
    }
    baton_.pass();
    read_note(storage_, k.barrier(), warp_, walk);
    return {k, previous_v};
  }

  // Turns the scores into P, beginning while PV runs.
  template <WhichTile kWhich>
  __device__ __forceinline__ Outcome exponentiate_tile(Registers& r, Operands operands,
                                                       const Work& work, const Walk& walk,
                                                       Softmax& softmax) {
    constexpr bool kHasPv = kWhich != WhichTile::kFirstOfRun;
    ptx::wgmma_wait_group<kHasPv ? 1 : 0>();
    ptx::pin(r.s);
    slots_.release(operands.k.slot());

    // The warps choose for themselves, so the wgmmas, which all four must share, stay outside.
    const bool is_careful = kWhich != WhichTile::kLater || softmax.is_careful();
    constexpr int kEarly =
        kWhich == WhichTile::kLater ? Config::kValuesUnderPv : Config::kFirstValuesUnderPv;
    float early[kEarly];  // PV is still reading P's registers
    auto [step, scale] = begin_tile(r, early, is_careful, work, walk, softmax);
    ptx::pin(early);
    if constexpr (kHasPv) {
      // Either is a loop that ends at once, which ptxas will not lift the wait for PV above.
      // Each is 1 to 2% faster than the other where it is used, on an H200.
      if constexpr (Config::kGroups == 2) {
        ptx::hold_back(step.multiplier, params_.kv_len);
      } else {
        storage_.kv_ring.wait_full(operands.previous_v);
      }
      finish_pv(r, operands.previous_v);
    }
    // They are free now, so the packing fills the gaps between the other exponentials.
#pragma unroll
    for (int i = 0; i < kEarly; i += 2) set_p(r, i, {early[i], early[i + 1]});
    exponentiate_from<kEarly>(r, step);
    if constexpr (Config::kGathers) kv_position_.skip(2 * walk.tiles_to_skip());
    next_k_is_full_ = storage_.kv_ring.is_full(kv_position_);
    next_keys_ = {storage_.kv, kv_position_.slot()};
    next_keys_.pin();
    ptx::pin(r.p);
    return {step, scale};
  }

  // Masks the scores, and exponentiates the first few.
  template <int kEarly>
  __device__ __forceinline__ Outcome begin_tile(Registers& r, float (&early)[kEarly],
                                                bool is_careful, const Work& work, const Walk& walk,
                                                Softmax& softmax) {
    LogScale scale = params_.log_scale;
    auto step = softmax.plain_step(scale);
    if constexpr (Config::kGathers) {
      // A mask of keys makes many such tiles. Their own copy of the exponentials hides the masking.
      if (!is_careful & walk.only_drops_keys()) {
        walk.drop_keys(r.s);
        exponentiate_early(r, early, step);
        ptx::pin(r.s);
        return {step, scale};
      }
    }
    if (is_careful || walk.kind() != TileKind::kFull) {
      const MaskOf<Config> mask = mask_of(work, walk);
      // apply() is long, and one jump over it misses the instruction cache least.
      if (!mask.changes_nothing()) {
        scale = mask.template apply<EntryAdder<Config>>(r.s, entries_);
      }
      step = is_careful ? softmax.careful_step(r.s, scale, mask.next_may_cross_edge())
                        : softmax.plain_step(scale);
    }
    exponentiate_early(r, early, step);
    return {step, scale};
  }

  __device__ __forceinline__ void drain(Registers& r, bool has_o) {
    baton_.take();
    issue_pv(r, v_, has_o);
    baton_.pass();
    finish_pv(r, v_);
  }

  __device__ __forceinline__ void issue_qk(Registers& r) const {
    ptx::discard(r.s);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kQkSteps; ++step) {
      if constexpr (Config::kQueryInRegisters) {
        ptx::wgmma<Config::kQueryType, Config::kKeyType, false>(
            r.s, r.q[step], next_keys_.along_cols(step), step > 0);
      } else {
        const Operand queries(storage_.q, q_position_.slot(), warp_ / 4 * Config::kGroupRows);
        ptx::wgmma<Config::kQueryType, Config::kKeyType>(r.s, queries.along_cols(step),
                                                         next_keys_.along_cols(step), step > 0);
      }
    }
    ptx::wgmma_commit_group();
  }

  __device__ __forceinline__ void issue_pv(Registers& r, Position v, bool has_o) const {
    const Operand values(storage_.kv, v.slot());
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPvSteps; ++step) {
      ptx::wgmma<Config::kProbabilityType, Config::kValueType, true>(
          r.o, r.p[step], values.along_rows(step), has_o || step > 0);
    }
    ptx::wgmma_commit_group();
  }

  __device__ __forceinline__ void finish_pv(Registers& r, Position v) const {
    ptx::wgmma_wait_group<0>();
    ptx::pin(r.o);
    slots_.release(v.slot());
  }

  __device__ __forceinline__ MaskOf<Config> mask_of(const Work& work, const Walk& walk) const {
    const int first_row = work.first_row + cta_row<Config>(params_);
    return {params_, work, first_row + warp_ * Config::kWarpRows, walk};
  }

  template <int kEarly>
  static __device__ __forceinline__ void exponentiate_early(const Registers& r,
                                                            float (&early)[kEarly],
                                                            typename Softmax::Step& step) {
#pragma unroll
    for (int i = 0; i < kEarly; i += 2) {
      const float2 p = Softmax::exponentiate(r.s, i, step);
      early[i] = p.x;
      early[i + 1] = p.y;
    }
  }

  // It leaves the scores as they are, for a second try.
  template <int kBegin>
  static __device__ __forceinline__ void exponentiate_from(Registers& r,
                                                           typename Softmax::Step& step) {
#pragma unroll
    for (int i = kBegin; i < Layout::kValues; i += 2) {
      set_p(r, i, Softmax::exponentiate(r.s, i, step));
    }
  }

  static __device__ __forceinline__ void rescale_o(Registers& r,
                                                   const typename Softmax::Step& step) {
#pragma unroll
    for (int i = 0; i < Config::kHeadDim / 2; ++i) r.o[i] *= step.factor[Layout::row(i)];
    ptx::pin(r.o);
  }

  // An accumulator's layout, packed in pairs, is the layout of an A operand.
  static __device__ __forceinline__ void set_p(Registers& r, int i, float2 pair) {
    r.p[i / 8][i / 2 % 4] = ptx::pack<Config::kProbabilityType>(pair.x, pair.y);
  }

  const AttentionParams& params_;
  Storage<Config>& storage_;
  int warp_;
  WorkReader works_;
  Baton<Config::kGroups> baton_;
  EntryReader<Config> entries_;
  SlotReleaser<Config> slots_;
  // Both are found between a tile's exponentials, where they delay nothing.
  Operand<typename Storage<Config>::KeyTile> next_keys_{storage_.kv, 0};
  bool next_k_is_full_ = false;
  RingPosition<Config::kQuerySlots> q_position_;  // moves on when Q is released
  Position kv_position_;
  Position v_;  // of the tile whose P is in registers
};

}  // namespace b200_attn::sm90
