// The scheduler warp, which decides at run time what its CTA does next.
//
// Workers draw tickets from one counter, and a ticket names a job (jobs.cuh). A worker that
// starts late or runs slowly therefore simply draws fewer. It draws only when it is about to run
// out, so that no job waits behind a long one while another worker is idle.
//
// What is computed for a piece never depends on who computes it, or when: the cut into pieces is
// fixed, and a piece is redone exactly if it has itself overflowed.
#pragma once

#include "common/cluster.cuh"
#include "common/jobs.cuh"
#include "common/work_queue.cuh"
#include "ptx/mbarrier.cuh"

namespace b200_attn {

// A worker's way from tickets to pieces.
class Dealer {
 public:
  __device__ __forceinline__ explicit Dealer(const AttentionParams& params) : params_(params) {}

  __device__ __forceinline__ bool needs_ticket() const { return state_ == State::kNeedsTicket; }

  __device__ __forceinline__ int draw_ticket(int worker) const {
    const uint64_t address = params_.dealing.tickets_address;
    if (address == 0) return has_drawn_ ? params_.schedule.jobs : worker;
    int ticket = 0;
    if (ptx::lane_index() == 0) ticket = atomicAdd(ptx::global_pointer<int>(address), 1);
    return __shfl_sync(ptx::kAllLanes, ticket, 0);
  }

  __device__ __forceinline__ void accept_ticket(int ticket) {
    const Dealing& dealing = params_.dealing;
    has_drawn_ = true;
    job_ = ticket;
    bool is_job = ticket < params_.schedule.jobs;
    if (dealing.sequences_address != 0) {
      is_job = find_sequence();
    } else if (is_job && dealing.order_address != 0) {
      job_ = ptx::global_pointer<const int>(dealing.order_address)[ticket];
    }
    state_ = is_job ? State::kHasFirstPiece : State::kSpent;
  }

  __device__ __forceinline__ bool has_piece() const { return state_ != State::kSpent; }

  __device__ __forceinline__ Piece take_piece() {
    if (params_.dealing.sequences_address != 0) {
      state_ = State::kNeedsTicket;
      return find_in_sequence(params_, sequences()[sequence_], job_);
    }
    const FoundPiece found =
        find_piece(params_.schedule, job_, state_ == State::kHasFirstPiece ? 0 : 1);
    state_ = found.has_second ? State::kHasSecondPiece : State::kNeedsTicket;
    return found.piece;
  }

 private:
  enum class State { kNeedsTicket, kHasFirstPiece, kHasSecondPiece, kSpent };

  __device__ __forceinline__ const Sequence* sequences() const {
    return ptx::global_pointer<const Sequence>(params_.dealing.sequences_address);
  }

  // Tickets only grow, so the search goes on from where it last ended, a sequence to a lane.
  // Returns false if the job lies beyond the last sequence.
  __device__ __forceinline__ bool find_sequence() {
    const int count = params_.dealing.sequence_count;
#pragma unroll 1
    for (; sequence_ < count; sequence_ += kWarpSize) {
      const int candidate = sequence_ + ptx::fresh_lane_index();
      const bool ends_later = candidate < count && job_ < sequences()[candidate].end_job;
      if (const uint32_t lanes = __ballot_sync(ptx::kAllLanes, ends_later); lanes != 0) {
        sequence_ += __ffs(static_cast<int>(lanes)) - 1;
        return true;
      }
    }
    return false;
  }

  const AttentionParams& params_;
  State state_ = State::kNeedsTicket;
  bool has_drawn_ = false;
  int job_ = 0;
  int sequence_ = 0;
};

template <class Config>
class Scheduler {
  // Any slot may still come back overflowed, so with a redo each is seen once more before the end.
  static constexpr int kPausesBeforeStop = Config::kHasRedo ? WorkQueue::kSlots - 1 : 1;

 public:
  __device__ __forceinline__ Scheduler(const AttentionParams& params, WorkQueue& queue)
      : params_(params), queue_(queue), dealer_(params) {}

  __device__ __forceinline__ void run() {
    WorkQueue::Position position;
    uint32_t piece_parity = 0;
#pragma unroll 1
    for (int pauses = 0; pauses <= kPausesBeforeStop;) {
      const WorkQueue::Position at = position.take();
      queue_.ring.wait_empty(at);
      const Work work =
          choose_work(at, pauses == kPausesBeforeStop ? Command::kStop : Command::kPause);
      publish(at, work);
      pauses = work.has_piece() ? 0 : pauses + 1;
      if (work.has_piece()) {
        queue_.wants_work.wait(piece_parity);
        piece_parity ^= 1;
      }
    }
  }

 private:
  // What the schedulers of a pair must agree on. It fits the one word that they exchange.
  struct Facts {
    int ticket;  // drawn by the first CTA alone, if one is needed
    bool overflowed;
  };

  // What is to go in a slot that every warp has freed.
  __device__ __forceinline__ Work choose_work(WorkQueue::Position at, Command when_idle) {
    const Place place = find_place<Config>(params_);
    Facts facts{0, has_overflowed(at)};
    if (dealer_.needs_ticket() && place.rank == 0) facts.ticket = dealer_.draw_ticket(place.worker);
    if (place.cluster_size == 2) facts = share_with_peer(facts, at, place.rank ^ 1);
    if (dealer_.needs_ticket()) dealer_.accept_ticket(facts.ticket);

    if (facts.overflowed) return {static_cast<Piece>(queue_.works[at.slot()]), Command::kRedo};
    if (dealer_.has_piece()) return {dealer_.take_piece(), Command::kCompute};
    return {{}, when_idle};
  }

  __device__ __forceinline__ void publish(WorkQueue::Position at, const Work& work) const {
    __syncwarp();
    if (ptx::elect_one()) {
      queue_.works[at.slot()] = work;
      queue_.overflowed[at.slot()] = 0;
      queue_.ring.full[at.slot()].arrive();
    }
    __syncwarp();
  }

  // The result of a redo stands, even if it is not finite.
  __device__ __forceinline__ bool has_overflowed(WorkQueue::Position at) const {
    return Config::kHasRedo && queue_.overflowed[at.slot()] != 0 &&
           !queue_.works[at.slot()].is_redo();
  }

  __device__ __forceinline__ Facts share_with_peer(Facts own, WorkQueue::Position at, int peer) {
    constexpr uint32_t kOverflowedBit = 1U << 31;
    const uint32_t word = static_cast<uint32_t>(own.ticket) | (own.overflowed ? kOverflowedBit : 0);
    ptx::Mbarrier& full = queue_.mail_full[at.slot()];
    const uint32_t peers_full = ptx::mapa(full.address(), peer);
    __syncwarp();
    if (ptx::elect_one()) {
      ptx::Mbarrier::arrive_expect_tx_at(peers_full, sizeof(word));
      ptx::st_async(ptx::mapa(ptx::shared_address(&queue_.mail[at.slot()]), peer), word,
                    peers_full);
    }
    __syncwarp();
    full.wait<ptx::Scope::kCluster>(at.parity());
    __syncwarp();
    const uint32_t both = word | queue_.mail[at.slot()];
    return {static_cast<int>(both & ~kOverflowedBit), (both & kOverflowedBit) != 0};
  }

  const AttentionParams& params_;
  WorkQueue& queue_;
  Dealer dealer_;
};

}  // namespace b200_attn
