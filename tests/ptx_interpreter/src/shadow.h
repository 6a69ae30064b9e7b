// The race detector. Each byte of shared and writable global memory, and each warp's share of a
// TMEM column, has a cell that names its last write and the reads since.
//
// An asynchronous access is recorded when it is issued and stays open until its completion has
// been observed. So a race is found on every schedule, whether or not it changes the result.
#pragma once

#include <string>
#include <vector>

#include "clock.h"
#include "kernel.h"
#include "options.h"

namespace ptx {

using Cell = uint32_t;  // the newest node of a history; cells with the same history share it
inline constexpr Cell kUnwritten = 0;
inline constexpr Cell kWrittenEarlier = 1;  // by the host or an earlier launch

struct Site {
  int line = 0;
  uint32_t cta = 0;
  uint32_t warp = 0;  // within the CTA
};

enum class AccessKind : uint8_t {
  kLoad,
  kNonCoherentLoad,
  kStrongLoad,  // volatile or relaxed
  kStore,
  kAtomic,  // also a volatile or relaxed store
  kAsyncStore,
  kBarrierInit,
  kBarrierUse,
  kBarrierInvalidate,
  kCommit,  // its arrival on an mbarrier
  kTmaRead,
  kTmaWrite,
  kMmaSharedRead,
  kTmemAllocation,
  kTmemLoad,
  kTmemStore,
  kMmaTmemRead,
  kMmaWrite,
  kTmemFree,
  kCtaExit,
};

// The threads whose strong accesses a strong access may meet without a race.
enum class MemoryScope : uint8_t { kCta, kCluster, kGpu };

using AccessId = uint32_t;

struct Access {
  AccessKind kind = AccessKind::kLoad;
  Site site;
  uint32_t cluster = 0;
  uint32_t warp = 0;  // within the cluster
  bool warp_wide = false;
  // It is over once a clock has reached `time` for `agent`, or for its lanes if it has no agent.
  std::optional<Agent> agent;
  uint32_t time = kNever;
  uint32_t accumulator = 0;  // address and width, for kMmaWrite
  uint8_t depth = 0;         // K, for kMmaWrite
  Agent cluster_agent = 0;   // for kAsyncStore: `agent`, as far as it was seen at cluster scope
  MemoryScope scope = MemoryScope::kGpu;
};

class Shadow {
 public:
  Shadow(const Kernel& kernel, Contracts& contracts);

  AccessId add(const Access& access);
  Access& operator[](AccessId id) { return accesses_[id]; }
  AccessId last_write(Cell cell) const { return nodes_[nodes_[cell].write].access; }

 private:
  friend class Recorder;

  struct Node {
    AccessId access = 0;
    Mask lanes = 0;
    Cell older = kUnwritten;  // the read before this one, or the write
    Cell write = kUnwritten;
    bool has_read = false;  // anywhere between here and the write
    bool has_atomic = false;
    bool has_narrow_scope = false;  // one that leaves out some threads that can reach the cell
    bool has_several_ctas = false;
    // The recorder that last met this node, and what it put in its place.
    uint32_t recorder = 0;
    Cell replacement = kUnwritten;
  };

  const Kernel& kernel_;
  Contracts& contracts_;
  std::vector<Access> accesses_;
  std::vector<Node> nodes_;
  uint32_t recorder_count_ = 0;
};

// Checks and records one access by some lanes, a range of cells at a time.
class Recorder {
 public:
  // `after_fence` is the clock as of the last tcgen05.fence::after_thread_sync; TMEM needs it.
  Recorder(Shadow& shadow, AccessId access, Mask lanes, SharedClock clock,
           SharedClock after_fence = nullptr);

  void touch(Cell* cells, size_t count, Space space, uint64_t address);

  bool needs_value = false;  // so the cells must have been written
  bool stores_same = false;  // a store that leaves memory as it was

 private:
  Cell replace(Cell cell);
  void check_history(Cell cell, Cell replacement);
  void check_pair(const Shadow::Node& earlier);
  bool conflicts_with(const Access& earlier) const;
  bool is_ordered_after(const Access& earlier, Mask lanes) const;
  bool is_forgiven(const Access& earlier) const;
  void check_scope(const Access& earlier, Mask lanes) const;
  void check_proxy_fence(const Access& earlier, Mask lanes) const;
  void check_tcgen05_fences(const Access& earlier, Mask lanes) const;
  std::string describe_place() const;
  [[noreturn]] void report(const char* rule, const char* relation, const Access& earlier,
                           Mask lanes) const;

  Shadow& shadow_;
  const AccessId id_;
  const Access access_;
  const Mask lanes_;
  const SharedClock clock_;
  const SharedClock after_fence_;
  const uint32_t serial_;
  Cell write_node_ = kUnwritten;
  Space space_ = Space::kGlobal;
  uint64_t address_ = 0;
};

}  // namespace ptx
