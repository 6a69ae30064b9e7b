// A consumer warpgroup of the 8-bit kernel: both products and the softmax for 64 query rows.
//
// The FP8 tensor cores keep only 13 bits of a sum, so each tile's PV starts from zero, and is then
// added to O in fp32. That addition takes a weight for nothing. Each tile's P can therefore use all
// of e4m3's range, whatever the other tiles of its row hold.
//
// S and PV share registers, so a warpgroup does one thing at a time, under the other's products:
//
//   tensor cores  | QK0(j) | PV1(j-1) |       | PV0(j) | QK1(j) |
//   warpgroup 0            | maximum and P    |        | add to O
//
// Each slot of the ring ends in eight constant rows. After V they are ones, so that PV gives the
// row sums too. After K they are for a first wgmma, which fills the accumulators with kSeed.
#pragma once

#include "common/eight_bit.cuh"
#include "common/mask.cuh"
#include "common/tile_walk.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/handover.cuh"
#include "sm90/storage.cuh"

namespace b200_attn::sm90 {

// In e5m2, four products of 768 and 4,096 make kSeed.
inline constexpr uint32_t kSeedFactor = 0x62;
inline constexpr uint32_t kSeedConstants = 0x6c6c6c6c;
inline constexpr uint32_t kOnes = 0x38383838;  // in e4m3

// Called by the whole CTA, before it first meets. K and V take the slots in turn.
template <class Config>
__device__ __forceinline__ void write_constants(Storage<Config>& storage) {
  if constexpr (Config::kIsEightBit) {
    constexpr int kWords = sizeof(storage.kv[0].constants) / sizeof(uint32_t);
    if (threadIdx.x >= kWords) return;
#pragma unroll
    for (int slot = 0; slot < Config::kRingSlots; ++slot) {
      auto* words = reinterpret_cast<uint32_t*>(storage.kv[slot].constants.bytes);
      words[threadIdx.x] = slot % 2 == 0 ? kSeedConstants : kOnes;
    }
    ptx::fence_proxy_async();
  }
}

// A thread's two rows of O, as sums of weighted tiles.
class WeightedRows {
  using Layout = ScoreLayout;

 public:
  static constexpr int kValues = kEightBitHeadDim / 2;
  using Product = float[kValues + 4];  // the last four come from the ones

  // `row` is the first of the two.
  __device__ __forceinline__ WeightedRows(const AttentionParams& params, const Item& item, int row)
      : scales_{query_scale(params, item, row), query_scale(params, item, row + Layout::kRowStep)} {
  }

  __device__ __forceinline__ float scale(int r) const { return scales_[r].base2; }

  // The weights have a float's range, so the reference hardly ever moves after the first tile.
  __device__ __forceinline__ void weigh(const ByteTile<Layout>& tile) {
    const float lead = fmaxf(tile.top(0) - references_[0], tile.top(1) - references_[1]);
    if (ptx::any_lane(lead > kLazyBits)) {
#pragma unroll
      for (int r = 0; r < Layout::kRows; ++r) move_reference(r, tile.top(r));
    }
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) weights_[r] = ptx::ex2(tile.top(r) - references_[r]);
  }

  __device__ __forceinline__ void add(const Product& pv) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) o[i] = fmaf(pv[i], weights_[Layout::row(i)], o[i]);
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r)
      sums_[r] = fmaf(pv[kValues + 2 * r], weights_[r], sums_[r]);
  }

  __device__ __forceinline__ RowTotal total(int r) const {
    return eight_bit_total(references_[r], sums_[r], scales_[r]);
  }

  float o[kValues] = {};

 private:
  static constexpr float kLazyBits = 48.0F;

  // A row moves only for its own sake, so that no other row can change its bits.
  __device__ __forceinline__ void move_reference(int r, float top) {
    const float wanted = top - references_[r] > kLazyBits ? top : references_[r];
    const float factor = ptx::ex2(references_[r] - wanted);
    references_[r] = wanted;
    sums_[r] *= factor;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (Layout::row(i) == r) o[i] *= factor;
    }
  }

  QueryScale scales_[Layout::kRows];
  float references_[Layout::kRows] = {-FLT_MAX, -FLT_MAX};
  float sums_[Layout::kRows] = {};
  float weights_[Layout::kRows];  // of the tile whose PV is running
};

template <class Config>
class EightBitConsumer {
  using Layout = typename Config::Scores;
  using Position = RingPosition<Config::kRingSlots>;
  using Walk = std::conditional_t<Config::kNotesTiles, NotedWalk, DenseWalk>;
  using Fragments = uint32_t[4][4];  // of Q or P: four steps of 32

 public:
  __device__ __forceinline__ EightBitConsumer(const AttentionParams& params,
                                              Storage<Config>& storage, int warp)
      : params_(params),
        storage_(storage),
        warp_(warp),
        baton_(warp / 4),
        entries_(storage, warp / 4),
        slots_(params, storage) {}

  __device__ __forceinline__ void run() {
    baton_.open();
    WorkReader works(storage_.queue);
    for (Work work; works.take(work);) compute(work);
    baton_.close();
    WarpStore::wait_until_written();
  }

 private:
  __device__ __forceinline__ void compute(const Work& work) {
    const int warp_row = work.first_row + cta_row<Config>(params_) + warp_ * Config::kWarpRows;
    WeightedRows rows(params_, work, warp_row + Layout::first_row(ptx::fresh_lane_index()));
    const KeyScales key_scales(params_, work);
    Fragments q;
    load_q(q);
    Walk walk;
    walk.start(params_, work, 0);
    do {
      const Position k = kv_position_.take();
      const Position v = kv_position_.take();
      storage_.kv_ring.wait_full(k);
      if constexpr (Config::kNotesTiles) walk.arrive_at(storage_.notes[k.slot()]);
      const float key_scale = key_scales.at(params_, walk);

      float s[Layout::kValues];
      multiply_qk(s, q, k, v);
      const TileMask<Config> mask(params_, work, warp_row, walk);
      if (!mask.changes_nothing()) mask.drop_keys(s, entries_);
      ByteTile<Layout> tile;
#pragma unroll
      for (int r = 0; r < Layout::kRows; ++r) tile.measure(s, r, rows.scale(r) * key_scale);
#pragma unroll
      for (int r = 0; r < Layout::kRows; ++r) tile.to_bytes(s, r);
      add_pv(rows, tile, s, v);
    } while (walk.next());

    Epilogue<Config> finished(params_, warp_, work, rows);
    finished.dequantise(params_, rows.o);
    finished.store(params_, storage_, warp_, rows.o);
  }

  __device__ __forceinline__ void load_q(Fragments& q) {
    const auto at = q_position_.take();
    storage_.q_ring.wait_full(at);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      ptx::ldmatrix_x4(q[step], fragment_address(storage_.q[at.slot()], warp_, step));
    }
    ptx::fence_proxy_async();
    storage_.q_ring.empty[at.slot()].arrive_for_warp();
    __syncwarp();
  }

  // It also waits for V, while it has nothing else to do.
  __device__ __forceinline__ void multiply_qk(float (&s)[Layout::kValues], const Fragments& q,
                                              Position k, Position v) {
    const Operand keys(storage_.kv, k.slot());
    uint32_t seed[] = {kSeedFactor, kSeedFactor, 0, 0};
    uint32_t bits[Layout::kValues];
    ptx::pin(seed);
    ptx::discard(bits);
    baton_.take();
    ptx::wgmma_fence();
    // It has the shape of the others, and so needs no fence before them.
    ptx::wgmma_e5m2(bits, seed, Operand(storage_.kv, 0, kKeyTile).first_rows_repeated(), false);
#pragma unroll
    for (int step = 0; step < 4; ++step)
      ptx::wgmma_int8(bits, q[step], keys.along_cols(step), true);
    ptx::wgmma_commit_group();
    baton_.pass();
    storage_.kv_ring.wait_full(v);
    ptx::wgmma_wait_group<0>();
    ptx::pin(bits);
    slots_.release(k);
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) s[i] = __uint_as_float(bits[i]);
  }

  __device__ __forceinline__ void add_pv(WeightedRows& rows, const ByteTile<Layout>& tile,
                                         const float (&bytes)[Layout::kValues], Position v) const {
    // A word of an A operand holds four adjacent keys of a row, but a thread's scores come in pairs
    // that are eight apart. quantise_values.cuh orders the keys of V to match.
    Fragments p;
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      p[word / 4][word % 4] =
          ptx::pack_bytes<false>(bytes[i], bytes[i + 1], bytes[i + 4], bytes[i + 5]);
    }
    const Operand values(storage_.kv, v.slot());
    WeightedRows::Product pv;
    ptx::discard(pv);
    ptx::pin(p);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      ptx::wgmma_e4m3(pv, p[step], values.along_cols(step), step > 0);
    ptx::wgmma_commit_group();
    rows.weigh(tile);
    ptx::wgmma_wait_group<0>();
    ptx::pin(pv);
    slots_.release(v);
    rows.add(pv);
  }

  const AttentionParams& params_;
  Storage<Config>& storage_;
  int warp_;
  Baton<Config::kGroups> baton_;
  EntryReader<Config> entries_;
  SlotReleaser<Config> slots_;
  RingPosition<Config::kQuerySlots> q_position_;
  Position kv_position_;
};

}  // namespace b200_attn::sm90
