// A consumer warpgroup of the 8-bit kernel: both products and the softmax for 64 query rows.
//
// S, P, a tile's PV and O each have registers of their own, which leaves none for Q. A warpgroup
// can then do most of its arithmetic under its own products:
//
//   tensor cores  |      QK(j)       |        PV(j-1)         |           |
//   warpgroup     | add PV(j-2) to O | maximum and bytes of j | pack P(j) |
//
// The other warpgroup's products fill the gaps, with no baton between the two.
//
// Each slot of the ring ends in eight constant rows. After V they are ones, so that PV gives the
// row sums too. After K they are for a first wgmma, which fills the accumulators with kSeed.
// A gathered tile of V has such ones after each of its blocks.
#pragma once

#include "common/tile_walk.cuh"
#include "eight_bit/bytes.cuh"
#include "eight_bit/sm90_rows.cuh"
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
  constexpr int kWords = 8 * kPanelRowBytes / sizeof(uint32_t);
  if (threadIdx.x >= kWords) return;
  const auto fill = [&](int slot, int offset, uint32_t word) {
    auto* bytes = reinterpret_cast<uint8_t*>(&storage.kv[slot]);
    reinterpret_cast<uint32_t*>(bytes + offset)[threadIdx.x] = word;
  };
  constexpr int kTileBytes = Storage<Config>::KeyTile::kBytes;
#pragma unroll
  for (int slot = 0; slot < Config::kRingSlots; slot += 2) {
    fill(slot, kTileBytes, kSeedConstants);
    if constexpr (Config::kGathers) {
      fill(slot + 1, kTileBytes / 2, kOnes);
      fill(slot + 1, kTileBytes / 2 + Config::kValueHalfBytes, kOnes);
    } else {
      fill(slot + 1, kTileBytes, kOnes);
    }
  }
  ptx::fence_proxy_async();
}

// Where a tile of K lies in the ring. Its V is in the next slot, and has the next full barrier.
template <class Config>
struct SlotPair {
  using Position = ReaderPosition<Config, /*kSlotsAtOnce=*/2>;

  __device__ __forceinline__ uint32_t k_slot() const { return 2 * position.slot(); }
  __device__ __forceinline__ uint32_t v_slot() const { return k_slot() + 1; }
  __device__ __forceinline__ uint32_t k_barrier() const { return 2 * position.barrier(); }
  __device__ __forceinline__ uint32_t v_barrier() const { return k_barrier() + 1; }

  Position position;
};

template <class Config>
class EightBitConsumer {
  using Layout = typename Config::Scores;
  using Walk = ReaderWalk<Config>;
  using Slots = SlotPair<Config>;
  using Queries = Operand<typename Storage<Config>::QueryTile>;
  using Bits = uint32_t[Layout::kValues];  // of S, as QK leaves it
  using Scores = float[Layout::kValues];
  using Fragments = uint32_t[4][4];  // of P: four steps of 32 keys
  using Product = WeightedRows::Product;

 public:
  __device__ __forceinline__ EightBitConsumer(const AttentionParams& params,
                                              Storage<Config>& storage, int warp)
      : params_(params),
        storage_(storage),
        warp_(warp),
        entries_(storage, warp / 4),
        slots_(params, storage) {}

  __device__ __forceinline__ void run() {
    WorkReader works(storage_.queue);
    for (Work work; works.take(work);) compute(work);
    if constexpr (Config::kOutputRows > 0) WarpStore::wait_until_written();
  }

 private:
  __device__ __forceinline__ void compute(const Work& work) {
    const int warp_row = work.first_row + cta_row<Config>(params_) + warp_ * Config::kWarpRows;
    WeightedRows rows(params_, work, warp_row + Layout::first_row(ptx::fresh_lane_index()));
    const KeyScales<Config> key_scales(params_, work);
    const auto row_scale = [&](int r) { return rows.scale(r); };
    const auto q_position = q_position_.take();
    storage_.q_ring.wait_full(q_position);
    const Queries q(storage_.q, q_position.slot(), Config::group_row(warp_ / 4));
    Bits bits;
    Scores s;
    ByteTile<Config> tile;
    Fragments p;

    Walk walk;
    walk.start(params_, work, 0);
    Slots slots = wait_for_keys(walk);
    const ScalesOf<Config> first_scales = key_scales.at(params_, walk);
    issue_qk(bits, q, slots);
    finish_qk<0>(s, bits, slots);
    if (const MaskOf<Config> mask(params_, work, warp_row, walk); !mask.changes_nothing()) {
      apply_mask<Config>(s, mask, entries_, row_scale, first_scales);
    }
    to_bytes(s, tile, rows, first_scales);
    pack(p, s);

    Product pv = {};
    while (walk.next()) {
      const Slots previous = slots;
      slots = wait_for_keys(walk);
      issue_qk(bits, q, slots);
      ScalesOf<Config> scales = key_scales.at(params_, walk);
      // This passes at once. Without it, ptxas takes `pv` to be in flight, and waits for QK
      // (C7517).
      ptx::wgmma_wait_group<1>();
      ptx::pin(pv);
      rows.add(pv);
      ptx::pin(rows.o);
      issue_pv(pv, p, previous);
      rows.weigh(tile);

      finish_qk<1>(s, bits, slots);
      // No 8-bit call has a diagonal, so a walk meets the edge first, or a list marks it.
      if (const MaskOf<Config> mask(params_, work, warp_row, walk); !mask.is_full()) {
        apply_mask<Config>(s, mask, entries_, row_scale, scales);
      }
      to_bytes(s, tile, rows, scales);
      ptx::pin(s);
      ptx::hold_back(scales.of_parts[0],
                     params_.cluster_size);  // or ptxas lifts the wait above the bytes
      finish_pv(pv, previous);
      pack(p, s);
    }
    storage_.q_ring.empty[q_position.slot()].arrive_for_warp();
    __syncwarp();
    rows.add(pv);
    issue_pv(pv, p, slots);
    rows.weigh(tile);
    finish_pv(pv, slots);
    rows.add(pv);

    const Epilogue<Config> finished(params_, warp_, work, rows);
    rows.dequantise(params_, work);
    finished.template store</*kDivides=*/false>(params_, storage_, warp_, rows.o);
  }

  __device__ __forceinline__ Slots wait_for_keys(Walk& walk) {
    const Slots slots{kv_position_.take()};
    storage_.kv_ring.full[slots.k_barrier()].wait(slots.position.parity());
    read_note(storage_, slots.k_barrier(), warp_, walk);
    if constexpr (Config::kGathers) kv_position_.skip(walk.tiles_to_skip());
    return slots;
  }

  __device__ __forceinline__ void issue_qk(Bits& bits, const Queries& q, Slots slots) const {
    const Operand keys(storage_.kv, slots.k_slot());
    uint32_t seed[] = {kSeedFactor, kSeedFactor, 0, 0};
    ptx::pin(seed);
    ptx::discard(bits);
    ptx::wgmma_fence();
    // It has the shape of the others, and so needs no fence before them.
    ptx::wgmma_e5m2(bits, seed, Operand(storage_.kv, 0, kKeyTile).first_rows_repeated(), false);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      ptx::wgmma_int8(bits, q.along_cols(step), keys.along_cols(step), true);
    }
    ptx::wgmma_commit_group();
  }

  // `kLaterProducts` have been issued since, and may go on.
  template <int kLaterProducts>
  __device__ __forceinline__ void finish_qk(Scores& s, Bits& bits, Slots slots) const {
    ptx::wgmma_wait_group<kLaterProducts>();
    ptx::pin(bits);
    slots_.release(slots.k_slot());
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) s[i] = __uint_as_float(bits[i]);
  }

  static __device__ __forceinline__ void to_bytes(Scores& s, ByteTile<Config>& tile,
                                                  const WeightedRows& rows,
                                                  ScalesOf<Config> scales) {
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) tile.measure(s, r, rows.scale(r), scales);
#pragma unroll
    for (int r = 0; r < Layout::kRows; ++r) tile.to_bytes(s, r);
  }

  // A word of an A operand holds four adjacent keys of a row, but a thread's scores come in pairs
  // that are eight apart. quantise_values.cuh orders the keys of V to match.
  static __device__ __forceinline__ void pack(Fragments& p, const Scores& bytes) {
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      p[word / 4][word % 4] =
          ptx::pack_bytes<false>(bytes[i], bytes[i + 1], bytes[i + 4], bytes[i + 5]);
    }
    ptx::pin(p);
  }

  __device__ __forceinline__ void issue_pv(Product& pv, const Fragments& p, Slots slots) const {
    storage_.kv_ring.full[slots.v_barrier()].wait(slots.position.parity());
    const Operand values(storage_.kv, slots.v_slot());
    ptx::discard(pv);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      ptx::wgmma_e4m3(pv, p[step], values_at<Config>(values, step), step > 0);
    }
    ptx::wgmma_commit_group();
  }

  __device__ __forceinline__ void finish_pv(Product& pv, Slots slots) const {
    ptx::wgmma_wait_group<0>();
    ptx::pin(pv);
    slots_.release(slots.v_slot());
  }

  const AttentionParams& params_;
  Storage<Config>& storage_;
  int warp_;
  EntryReader<Config> entries_;
  SlotReleaser<Config> slots_;
  RingPosition<Config::kQuerySlots> q_position_;
  typename Slots::Position kv_position_;
};

}  // namespace b200_attn::sm90
