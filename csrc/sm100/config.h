// The Blackwell kernel's tiles, warp roles and budgets. Host code reads this too.
#pragma once

#include "base.h"
#include "common/traits.h"

namespace b200_attn::sm100 {

// A thread owns one whole row of the scores, so the softmax needs no shuffles.
struct ScoreLayout {
  static constexpr int kValues = kKeyTile;
  static constexpr int kRows = 1;
  static constexpr int kRowStep = 0;
  static constexpr int kLanesPerRow = 1;
  static constexpr int kRun = 8;

  static B200_ATTN_HOST_DEVICE constexpr int row(int /*i*/) { return 0; }
  static B200_ATTN_HOST_DEVICE constexpr int col(int i) { return i; }
  static B200_ATTN_HOST_DEVICE constexpr int first_row(int lane) { return lane; }
  static B200_ATTN_HOST_DEVICE constexpr int first_col(int /*lane*/) { return 0; }
};

// What does not depend on the variant.
struct Shape {
  using Scores = ScoreLayout;

  static constexpr int kStages = 2;  // tiles of scores under way, each with its own O
  static constexpr int kTileRows = kQueryTile;
  static constexpr int kWarpRows = kWarpSize;
  static constexpr int kGroupRows = kQueryTile;

  // A warpgroup of softmax warps for each stage, one of correction warps, and one for the rest.
  static constexpr int kGroupWarps = kWarpgroupSize / kWarpSize;
  static constexpr int kFirstCorrectionWarp = kStages * kGroupWarps;
  static constexpr int kMmaWarp = kFirstCorrectionWarp + kGroupWarps;
  static constexpr int kKeyValueLoaderWarp = kMmaWarp + 1;
  static constexpr int kQueryLoaderWarp = kMmaWarp + 2;
  static constexpr int kReaderWarps = kMmaWarp + 3;  // all but the scheduler, which is the last
  static constexpr int kThreads = kMmaWarp * kWarpSize + kWarpgroupSize;

  // The CTA starts with 128 registers a thread, and the four warpgroups may share out 4 x 128.
  static constexpr int kSoftmaxRegisters = 192;
  static constexpr int kCorrectionRegisters = 80;
  static constexpr int kOtherRegisters = 48;
  static_assert(2 * kSoftmaxRegisters + kCorrectionRegisters + kOtherRegisters <= 4 * 128);
};

// sm_103's exponential unit is twice as fast, and its loads from tensor memory can take a maximum.
template <class Variant, bool kIsSm103 = false>
struct Config : Variant, Shape {
  using Variant::kHeadDim;

  // The stages are two query tiles over the same key tiles, or one over alternate key tiles.
  static constexpr bool kSharesQuery =
      Variant::kGathers || includes(Variant::kTuning, Tuning::kNarrow);
  static constexpr int kQueryTiles = kSharesQuery ? 1 : kStages;  // for each CTA
  static constexpr int kQuerySlots = kQueryTiles;
  static B200_ATTN_HOST_DEVICE constexpr int query_tile_of(int stage) {
    return kSharesQuery ? 0 : stage;
  }
  static B200_ATTN_HOST_DEVICE constexpr int group_row(int stage) {
    return query_tile_of(stage) * kGroupRows;
  }

  // Two CTAs may share each MMA. Each then has its own query tiles, and half of each key tile.
  static constexpr bool kPairsMmas = includes(Variant::kTuning, Tuning::kPairs);
  static constexpr int kMaxCluster = kPairsMmas ? 2 : 1;
  static_assert(!kPairsMmas || (kHeadDim == 128 && !Variant::kMasked));

  // From one block of a gathered tile of V to the next.
  static constexpr int kValueHalfBytes = kBlockUnit * kPanelRowBytes;

  // PV starts once this many of a tile's keys have their P.
  static constexpr int kEarlyKeys = Variant::kIsEightBit ? 64 : 96;

  // For each stage: see buffered_entries.cuh. 16-bit operands at head size 128 leave no room.
  static constexpr int kEntrySlots =
      Variant::kMasking == Masking::kMasked && Variant::kKeyRowBytes == 128 ? 1 : 0;
  static constexpr int kEntryRows = Variant::kIsEightBit ? 8 : kGroupRows;

  // Stages with key tiles of their own use the ring out of order, and need a fourth slot for that.
  static constexpr int kRingSlots = Variant::kKeyRowBytes == 256
                                        ? kMaxCluster * (kSharesQuery ? 4 : 3)
                                        : (Variant::kMasked || Variant::kIsEightBit ? 6 : 10);

  // What a softmax warp hands over for each row at the end of an item: see Storage::totals.
  static constexpr int kTotalFloats = kSharesQuery ? 3 : 1;

  // Q and O; a factor and a total for each row of each stage; the ring; the mask's entries; and a
  // kilobyte for the rest.
  static constexpr int kSharedBytes =
      kQueryTiles * kTileRows * (Variant::kQueryRowBytes + Variant::kOutputRowBytes) +
      kStages * kTileRows * (1 + kTotalFloats) * int{sizeof(float)} +
      kRingSlots * (kKeyTile / kMaxCluster) * Variant::kKeyRowBytes +
      kEntrySlots * kStages * kEntryRows * kKeyTile * kElementBytes + 1024;
  static_assert(kSharedBytes <= kMaxSharedBytes);

  // See TileNote. Here every warp has time to follow a mask's index while it waits for an MMA.
  static constexpr bool kNotesTiles = false;

  static constexpr bool kLoadTakesMaximum = kIsSm103;

  // At head size 64 the tensor cores wait for the softmax in any case, so ptxas may order it
  // freely.
  static constexpr bool kKeepsOrder = kHeadDim == 128;

  // The stages' warps share the exponential units. Paced, they take turns, as cuDNN's do.
  static constexpr bool kIsPaced = includes(Variant::kTuning, Tuning::kPaced);

  // FlashAttention-4's shares by default: 24 of 128 columns, or 16 at head size 64, or none on
  // sm_103. None is in the first or last 32, whose latency the tensor cores wait for.
  static B200_ATTN_HOST_DEVICE constexpr bool uses_polynomial(int value) {
    if (includes(Variant::kTuning, Tuning::kPolynomial)) return value % 16 >= 12;  // as in cuDNN
    constexpr int kOfSixteen = kIsSm103 ? 0 : (kHeadDim == 128 ? 6 : 4);
    return value >= 32 && value < 96 && value % 16 >= 16 - kOfSixteen;
  }
};

}  // namespace b200_attn::sm100
