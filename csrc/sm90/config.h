// The Hopper kernel's tiles, warp roles and budgets. Host code reads this too.
#pragma once

#include "base.h"
#include "common/traits.h"

namespace b200_attn::sm90 {

// Where wgmma puts a warp's 16 rows of scores: each thread has two rows, eight apart, and of each
// two adjacent columns in every eight.
struct ScoreLayout {
  static constexpr int kValues = kKeyTile / 2;
  static constexpr int kRows = 2;
  static constexpr int kRowStep = 8;
  static constexpr int kLanesPerRow = 4;
  static constexpr int kRun = 2;

  static B200_ATTN_HOST_DEVICE constexpr int row(int i) { return i / 2 % 2; }
  static B200_ATTN_HOST_DEVICE constexpr int col(int i) { return i / 4 * 8 + i % 2; }
  static B200_ATTN_HOST_DEVICE constexpr int first_row(int lane) { return lane / 4; }
  static B200_ATTN_HOST_DEVICE constexpr int first_col(int lane) { return lane % 4 * 2; }
};

// At head size 64 a tile's softmax takes longer than its products, and a third warpgroup fills the
// gap. It leaves no registers for a mask's entries, and some lengths fit its 192 rows badly.
constexpr int consumer_groups(int head_dim, bool masked, Tuning tuning) {
  return head_dim == 64 && !masked && tuning != Tuning::kNarrow ? 3 : 2;
}

// What depends on the number of consumer warpgroups alone.
template <int kGroups_>
struct Shape {
  using Scores = ScoreLayout;

  static constexpr int kGroups = kGroups_;
  static constexpr int kWarpRows = 16;
  static constexpr int kGroupRows = 64;
  static constexpr int kTileRows = kGroups * kGroupRows;
  static constexpr int kQueryTiles = 1;  // for each CTA
  static constexpr bool kSharesQuery = false;
  static B200_ATTN_HOST_DEVICE constexpr int group_row(int group) { return group * kGroupRows; }

  // The consumer warpgroups, then one with the three loader warps and the scheduler.
  static constexpr int kConsumerWarps = kTileRows / kWarpRows;
  static constexpr int kKeyLoaderWarp = kConsumerWarps;
  static constexpr int kValueLoaderWarp = kConsumerWarps + 1;
  static constexpr int kQueryLoaderWarp = kConsumerWarps + 2;
  static constexpr int kReaderWarps = kConsumerWarps + 3;  // all but the scheduler
  static constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;

  // The warpgroups may share out the registers that the CTA starts with.
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 240 : 160;
  static constexpr int kLoaderRegisters = kGroups == 2 ? 24 : 32;
  static_assert(kGroups * kConsumerRegisters + kLoaderRegisters <=
                (kGroups + 1) * kLaunchRegisters);
};

template <class Variant>
struct Config : Variant,
                Shape<consumer_groups(Variant::kHeadDim, Variant::kMasked, Variant::kTuning)> {
  using Variant::kGathers;
  using Variant::kHeadDim;
  using Variant::kMasked;

  // Q that stays in shared memory needs a second slot, for the next item's.
  static constexpr bool kQueryInRegisters = Config::kGroups == 2 && !Variant::kIsEightBit;
  static constexpr int kQuerySlots = kQueryInRegisters ? 1 : 2;

  // The plan may pair CTAs, which then share each tile of K and V.
  static constexpr int kMaxCluster = Variant::kTuning == Tuning::kSingle || kGathers ? 1 : 2;
  static constexpr bool kPairsMmas = false;

  // A sparse kernel's private steps need a deeper ring. To make room, it stores O from registers.
  static constexpr int kRingSlots = (Variant::kKeyRowBytes == 256 ? 4 : 8) + (kGathers ? 2 : 0);
  static constexpr int kOutputRows = kGathers ? 0 : Config::kTileRows;
  // How many tiles pass before a full barrier and a note are used again: see SkippingPosition.
  static constexpr int kTilesInTurn = kGathers ? 16 : kRingSlots / 2;

  // An 8-bit kernel keeps eight constant rows after each tile, or after each block of a gathered
  // one: see eight_bit/sm90_consumer.cuh.
  static constexpr int kConstantRows = Variant::kIsEightBit ? 8 : 0;
  static constexpr int kSlotRows = kKeyTile + (kGathers ? 2 : 1) * kConstantRows;
  static constexpr int kValueHalfBytes = (kBlockUnit + kConstantRows) * kPanelRowBytes;

  // For each warpgroup: see buffered_entries.cuh.
  static constexpr int kEntrySlots = kMasked && !kGathers ? 256 / Variant::kKeyRowBytes : 0;
  static constexpr int kEntryRows = Variant::kIsEightBit ? 8 : Config::kGroupRows;

  // Q, O, the ring, the mask's entries, and a kilobyte or two for the barriers and the notes.
  static constexpr int kSharedBytes =
      kQuerySlots * Config::kTileRows * Variant::kQueryRowBytes +
      kOutputRows * Variant::kOutputRowBytes + kRingSlots * kSlotRows * Variant::kKeyRowBytes +
      kEntrySlots * Config::kGroups * kEntryRows * kKeyTile * kElementBytes +
      (kGathers ? 2048 : 1024);
  static_assert(kSharedBytes <= kMaxSharedBytes);
  static_assert(!kMasked || Config::kTileRows == kQueryTile, "masks are indexed by such tiles");

  // A consumer that followed a mask's index itself would do so while the tensor cores wait for it.
  static constexpr bool kNotesTiles = kMasked;

  // This many of a thread's exponentials come before the wait for PV, each in a register of its
  // own. With 16 at head size 128, the next QK is late and an H200 needs 4% more cycles.
  static constexpr int kValuesUnderPv = kHeadDim == 128 ? 24 : (Config::kGroups == 2 ? 12 : 4);
  // An item's first tile spends most of PV's time on its maximum.
  static constexpr int kFirstValuesUnderPv = Config::kGroups == 2 ? 8 : 4;

  static B200_ATTN_HOST_DEVICE constexpr bool uses_polynomial(int /*value*/) { return false; }
};

}  // namespace b200_attn::sm90
