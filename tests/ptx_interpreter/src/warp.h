// A warp: its registers, where each lane is in the program, and what each lane knows.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "decoder.h"
#include "register_watch.h"
#include "warp_barrier.h"

namespace ptx {

class Launch;
struct Cluster;

// Why lanes are parked. `resume` finishes their instruction once `is_over` holds.
struct Wait {
  std::function<bool()> is_over;
  std::function<std::string()> describe;
  std::function<void()> resume;
};

// One thread's TMA stores.
struct BulkGroups {
  Agent reads_done = 0;
  Agent writes_done = 0;
  uint32_t committed = 0;
  std::deque<std::pair<uint32_t, AsyncHandle>> copies;  // with their group, counted from 1
};

// One thread's tcgen05.mma and tcgen05.commit operations, which complete in order.
struct MmaStream {
  // That a commit has arrived in one CTA says nothing of its arrival in another.
  struct Arrivals {
    Agent agent = 0;
    uint32_t issued = 0;
    Clock phases_ended;
  };

  Agent agent = 0;
  uint32_t issued = 0;
  AsyncHandle last;
  std::map<uint32_t, Arrivals> arrivals;  // by the rank of the barriers' CTA
};

class Warp {
 public:
  Warp(Launch& launch, Cluster& cluster, Cta& cta, uint32_t index, uint32_t* file);

  // Registers.
  uint32_t* file() const { return file_; }
  uint32_t* row(Reg reg) const { return file_ + size_t{reg.row} * kLanes; }
  uint64_t get(Reg reg, int lane) const {
    return reg.bits == 64 ? reinterpret_cast<uint64_t*>(row(reg))[lane] : row(reg)[lane];
  }
  void set(Reg reg, int lane, uint64_t value) const {
    if (reg.bits == 64) {
      reinterpret_cast<uint64_t*>(row(reg))[lane] = value;
    } else {
      row(reg)[lane] = low_bits(value, reg.bits);
    }
  }
  uint64_t get(const Address& address, int lane) const {
    return low_bits(get(address.base, lane) + address.offset, address.base.bits);
  }
  void fill(Reg reg, Mask lanes, uint64_t value) const;
  Mask lanes_with(Reg reg, uint64_t value) const;
  uint64_t get_uniform(Reg reg, Mask lanes) const;  // fails unless the lanes agree
  Mask true_lanes(Reg predicate) const;

  // Control. An instruction's lanes go on to the next one unless it calls one of the last three.
  bool can_run() const;
  void run();  // until it yields or no lane can move
  std::string describe_waits() const;
  Site site() const;
  Mask live_lanes() const { return live_; }
  void jump(Mask lanes, uint32_t statement);
  void wait(Mask lanes, Wait reason);  // resumes at once if the wait is already over
  void exit(Mask lanes);

  // Memory.
  Location locate(Space space, uint64_t address, uint32_t bytes, int lane, bool for_writing);
  void require_previous_grid_done(int lane) const;
  AccessId add_access(AccessKind kind, bool warp_wide = false);
  AccessId add_async_access(AccessKind kind, Agent agent, uint32_t end_time);
  Recorder recorder(AccessId access, Mask lanes);

  // Ordering.
  void release(Mask lanes, Clock& into);
  void release_relaxed(Mask lanes, Clock& into);
  Clock start_copy(int lane);
  void widen_to_cluster(Clock& released) const;
  void acquire(Mask lanes, const Clock& from);
  void learn(Mask lanes, Agent agent, uint32_t agent_time);

  Launch& launch;
  Cluster& cluster;
  Cta& cta;
  const uint32_t index;  // in the CTA
  const uint32_t id;     // in the cluster
  // The warp's time as far as any lane has got. It orders execution, though not memory.
  const Agent progress;
  uint32_t time = 1;
  LaneClocks clocks;
  LaneClocks at_release_fence;  // what a relaxed arrival publishes
  LaneClocks at_acquire_fence;  // what a fence at cluster scope would acquire
  LaneClocks at_tcgen05_fence;  // as of the last tcgen05.fence::after_thread_sync

  RegisterWatch register_watch;
  std::map<int, BulkGroups> bulk_groups;  // by lane
  std::map<int, MmaStream> mma_streams;
  std::deque<uint32_t> wgmma_groups;  // how many had been issued at each commit
  std::vector<AccessId> open_tmem_loads;
  std::vector<AccessId> open_tmem_stores;
  AsyncHandle last_tmem_store;
  Location allocation_result;  // of the tcgen05.alloc that it waits in
  uint32_t register_limit;
  uint32_t register_changes = 0;
  std::shared_ptr<WarpBarrier::Round> cluster_round;  // between its arrival and its wait

 private:
  // Lanes that are at the same instruction.
  struct Fragment {
    uint32_t pc;
    Mask lanes;
    bool awaits_other_lanes = false;
    std::optional<Wait> wait;
  };

  void fill_fixed_registers();
  void add_fragment(uint32_t pc, Mask lanes, bool awaits_other_lanes = false);
  void resume_fragments();
  bool run_fragment(uint32_t pc, Mask lanes);
  bool has_converged(const Instruction& instruction, Mask lanes, Mask active) const;

  uint32_t* const file_;
  std::vector<uint8_t> local_memory_;
  std::vector<Fragment> fragments_;
  Mask live_;
  uint32_t pc_ = 0;
  Mask advancing_ = 0;
};

}  // namespace ptx
