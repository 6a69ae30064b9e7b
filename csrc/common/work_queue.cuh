// The ring in shared memory through which a CTA's scheduler warp hands work to its other warps.
#pragma once

#include "common/jobs.cuh"
#include "common/pipeline.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/sync.cuh"

namespace b200_attn {

enum class Command : int {
  kCompute,
  kRedo,   // the piece has overflowed: compute it again, with careful tiles alone
  kPause,  // there is no piece for now, so finish those under way
  kStop,   // always follows a pause
};

struct alignas(16) Work : Piece {
  Command command;

  __device__ __forceinline__ bool has_piece() const { return command <= Command::kRedo; }
  __device__ __forceinline__ bool is_redo() const { return command == Command::kRedo; }
};

struct WorkQueue {
  static constexpr int kSlots = 4;
  using Position = RingPosition<kSlots>;

  __device__ __forceinline__ void init(int reader_warps) {
    ring.init(reader_warps);
    wants_work.init(1);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      overflowed[slot] = 0;
      mail_full[slot].init(1);
    }
  }

  Work works[kSlots];
  // The scheduler fills a slot. Every other warp frees it: at once, or, if it can notice an
  // overflow, when it has finished the piece and has said so in `overflowed`.
  RingBarriers<kSlots> ring;
  uint32_t overflowed[kSlots];
  // K's loader -> scheduler, once for each piece: its last tiles are being loaded.
  ptx::Mbarrier wants_work;

  // In a pair, a word from the other CTA's scheduler for each Work. The sender arrives, and its
  // store credits the bytes. That arrival also shows that it has read the mail sent to it before.
  uint32_t mail[kSlots];
  ptx::Mbarrier mail_full[kSlots];
};

// One warp's place in the queue. The whole warp makes every call.
class WorkReader {
 public:
  // Names the slot of a borrowed piece.
  using Receipt = uint32_t;

  __device__ __forceinline__ explicit WorkReader(WorkQueue& queue) : queue_(queue) {}

  // These return false when there is no more work. A borrowed piece must be given back.
  __device__ __forceinline__ bool borrow(Work& work) {
    while (!borrow_unless_paused(work)) {
      if (work.command == Command::kStop) return false;
    }
    return true;
  }
  __device__ __forceinline__ bool take(Work& work) { return borrow(work) && free_last(); }

  // These return false at a pause too. They are for a warp that overlaps a piece's end with the
  // next one's start, which must then finish what it has before it asks again.
  __device__ __forceinline__ bool borrow_unless_paused(Work& work) {
    const WorkQueue::Position at = position_.take();
    queue_.ring.wait_full(at);
    __syncwarp();
    work = queue_.works[at.slot()];
    if (work.has_piece()) return true;
    free_last();
    return false;
  }
  __device__ __forceinline__ bool take_unless_paused(Work& work) {
    return borrow_unless_paused(work) && free_last();
  }

  // For the piece that was borrowed last.
  __device__ __forceinline__ Receipt receipt() const { return position_.previous_slot(); }

  // Reads it again, so that it need not stay in registers until it is given back.
  __device__ __forceinline__ Work borrowed(Receipt receipt) const { return queue_.works[receipt]; }

  // The piece is redone if any lane of any warp has seen it overflow.
  template <class Config>
  __device__ __forceinline__ void give_back(Receipt receipt, bool overflowed) const {
    if (Config::kHasRedo && overflowed) atomicOr(&queue_.overflowed[receipt], 1U);
    free(receipt);
  }

 private:
  __device__ __forceinline__ void free(Receipt receipt) const {
    queue_.ring.empty[receipt].arrive_for_warp();
    __syncwarp();
  }

  __device__ __forceinline__ bool free_last() const {
    free(receipt());
    return true;
  }

  WorkQueue& queue_;
  WorkQueue::Position position_;
};

}  // namespace b200_attn
