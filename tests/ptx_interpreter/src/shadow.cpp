#include "shadow.h"

#include <algorithm>

namespace ptx {
namespace {

enum Effect { kReads, kReadsAtomically, kWrites, kUpdatesAtomically };
enum Path { kGenericProxy, kAsyncProxy, kTensorCore, kOther };

struct Traits {
  const char* name;
  Effect effect;
  Path path;
};

constexpr Traits traits(AccessKind kind) {
  switch (kind) {
    case AccessKind::kLoad:
      return {"load", kReads, kGenericProxy};
    case AccessKind::kNonCoherentLoad:
      return {"non-coherent load", kReads, kGenericProxy};
    case AccessKind::kStrongLoad:
      return {"relaxed load", kReadsAtomically, kGenericProxy};
    case AccessKind::kAsyncStore:
      return {"asynchronous store", kWrites, kGenericProxy};
    case AccessKind::kStore:
      return {"store", kWrites, kGenericProxy};
    case AccessKind::kAtomic:
      return {"atomic access", kUpdatesAtomically, kGenericProxy};
    case AccessKind::kBarrierInit:
      return {"mbarrier init", kWrites, kOther};
    case AccessKind::kBarrierUse:
      return {"mbarrier operation", kReads, kOther};
    case AccessKind::kBarrierInvalidate:
      return {"mbarrier invalidation", kWrites, kOther};
    case AccessKind::kCommit:
      return {"commit", kReads, kOther};
    case AccessKind::kTmaRead:
      return {"TMA read", kReads, kAsyncProxy};
    case AccessKind::kTmaWrite:
      return {"TMA write", kWrites, kAsyncProxy};
    case AccessKind::kMmaSharedRead:
      return {"MMA read", kReads, kAsyncProxy};
    case AccessKind::kTmemAllocation:
      return {"allocation's result", kWrites, kOther};
    case AccessKind::kTmemLoad:
      return {"TMEM load", kReads, kTensorCore};
    case AccessKind::kTmemStore:
      return {"TMEM store", kWrites, kTensorCore};
    case AccessKind::kMmaTmemRead:
      return {"MMA read", kReads, kTensorCore};
    case AccessKind::kMmaWrite:
      return {"MMA write", kWrites, kTensorCore};
    case AccessKind::kTmemFree:
      return {"deallocation", kWrites, kTensorCore};
    case AccessKind::kCtaExit:
      break;
  }
  return {"release at exit", kWrites, kOther};
}

std::string describe_lanes(Mask lanes) {
  if (lanes == kAllLanes) return "";
  return std::has_single_bit(lanes) ? cat(" lane ", first_lane(lanes)) : cat(" lanes ", Hex{lanes});
}

}  // namespace

Shadow::Shadow(const Kernel& kernel, Contracts& contracts)
    : kernel_(kernel), contracts_(contracts), accesses_(1), nodes_(2) {
  nodes_[kWrittenEarlier].write = kWrittenEarlier;
}

AccessId Shadow::add(const Access& access) {
  accesses_.push_back(access);
  return accesses_.size() - 1;
}

Recorder::Recorder(Shadow& shadow, AccessId access, Mask lanes, SharedClock clock,
                   SharedClock after_fence)
    : shadow_(shadow),
      id_(access),
      access_(shadow[access]),
      lanes_(lanes),
      clock_(std::move(clock)),
      after_fence_(std::move(after_fence)),
      serial_(++shadow.recorder_count_) {
  needs_value = traits(access_.kind).effect != kWrites;
}

void Recorder::touch(Cell* cells, size_t count, Space space, uint64_t address) {
  constexpr size_t kBlock = 16;  // most accesses are made of aligned blocks with one history
  space_ = space;
  for (size_t i = 0; i < count;) {
    const Cell cell = cells[i];
    address_ = address + i;
    const Shadow::Node& node = shadow_.nodes_[cell];
    const Cell replacement = node.recorder == serial_ ? node.replacement : replace(cell);
    for (; i + kBlock <= count; i += kBlock) {
      Cell differences = 0;
      for (size_t j = 0; j < kBlock; ++j) differences |= cells[i + j] ^ cell;
      if (differences != 0) break;
      std::fill_n(cells + i, kBlock, replacement);
    }
    for (; i < count && cells[i] == cell; ++i) cells[i] = replacement;
  }
}

Cell Recorder::replace(Cell cell) {
  std::vector<Shadow::Node>& nodes = shadow_.nodes_;
  const Shadow::Node old = nodes[cell];
  if (needs_value && old.write == kUnwritten) {
    fail("unwritten", "this ", traits(access_.kind).name, describe_lanes(lanes_), " needs ",
         describe_place(), ", which nothing has written");
  }
  const Effect effect = traits(access_.kind).effect;
  const auto fresh = static_cast<Cell>(nodes.size());
  Shadow::Node node{.access = id_, .lanes = lanes_, .recorder = serial_, .replacement = fresh};
  if (effect == kWrites) {
    if (write_node_ == kUnwritten) {
      node.write = write_node_ = fresh;
      nodes.push_back(node);
    }
    check_history(cell, write_node_);
    return write_node_;
  }

  check_pair(nodes[old.write]);
  const bool follows_write = old.write == cell;
  const MemoryScope reach = space_ == Space::kGlobal ? MemoryScope::kGpu : MemoryScope::kCluster;
  node.older = cell;
  node.write = std::max(old.write, kWrittenEarlier);
  node.has_read = old.has_read || effect == kReads;
  node.has_atomic = old.has_atomic || effect == kUpdatesAtomically;
  node.has_narrow_scope = old.has_narrow_scope || access_.scope < reach;
  node.has_several_ctas =
      old.has_several_ctas || (!follows_write && shadow_[old.access].site.cta != access_.site.cta);
  // The flags spare most accesses the walk.
  if ((effect == kReads && old.has_atomic) || (effect == kUpdatesAtomically && old.has_read) ||
      (node.has_narrow_scope && node.has_several_ctas)) {
    for (Cell other = cell; nodes[other].write != other && other > kWrittenEarlier;
         other = nodes[other].older) {
      if (conflicts_with(shadow_[nodes[other].access])) check_pair(nodes[other]);
    }
  }
  nodes[cell].recorder = serial_;
  nodes[cell].replacement = fresh;
  nodes.push_back(node);
  return fresh;
}

// Of two accesses, neither of which is a plain write.
bool Recorder::conflicts_with(const Access& earlier) const {
  const Effect first = traits(earlier.kind).effect;
  const Effect second = traits(access_.kind).effect;
  if (first != kUpdatesAtomically && second != kUpdatesAtomically) return false;
  if (first == kReads || second == kReads) return true;
  const MemoryScope needed = earlier.cluster != access_.cluster     ? MemoryScope::kGpu
                             : earlier.site.cta != access_.site.cta ? MemoryScope::kCluster
                                                                    : MemoryScope::kCta;
  return std::min(earlier.scope, access_.scope) < needed;
}

// Histories share their tails, so the walk stops at the first node that this recorder has met.
void Recorder::check_history(Cell cell, Cell replacement) {
  for (Shadow::Node* node = &shadow_.nodes_[cell]; node->recorder != serial_;
       node = &shadow_.nodes_[node->older]) {
    check_pair(*node);
    node->recorder = serial_;
    node->replacement = replacement;
    if (node->older == kUnwritten) break;
  }
}

void Recorder::check_pair(const Shadow::Node& node) {
  if (node.access == 0) return;
  const Access& earlier = shadow_[node.access];
  if (earlier.cluster != access_.cluster) report("race", "races with", earlier, node.lanes);
  if (access_.kind == AccessKind::kNonCoherentLoad) {
    report("race", "may miss, in the same launch,", earlier, node.lanes);
  }
  if (!is_ordered_after(earlier, node.lanes)) {
    if (is_forgiven(earlier)) return;
    report(access_.kind == AccessKind::kCtaExit ? "exit" : "race", "races with", earlier,
           node.lanes);
  }
  if (earlier.site.cta != access_.site.cta) check_scope(earlier, node.lanes);
  const Path path = traits(access_.kind).path;
  if (path == kAsyncProxy && traits(earlier.kind).path == kGenericProxy) {
    check_proxy_fence(earlier, node.lanes);
  }
  if (path == kTensorCore) check_tcgen05_fences(earlier, node.lanes);
}

bool Recorder::is_ordered_after(const Access& earlier, Mask lanes) const {
  if (earlier.time == kNever) return false;
  if (earlier.agent) return clock_->time_of(*earlier.agent) >= earlier.time;
  if (earlier.warp == access_.warp && access_.kind != AccessKind::kCtaExit) {  // program order
    if (earlier.warp_wide && access_.warp_wide) return true;
    if (std::has_single_bit(lanes_)) lanes &= ~lanes_;
  }
  return clock_->covers(Clock::kOrdered, earlier.warp, lanes, earlier.time);
}

bool Recorder::is_forgiven(const Access& earlier) const {
  const auto forgive = [&](const char* rule, const char* relation) {
    if (shadow_.contracts_.enforces(rule)) report(rule, relation, earlier, kAllLanes);
    return true;
  };
  if (access_.kind == AccessKind::kMmaWrite && earlier.agent == access_.agent) {
    constexpr const char* kRelation = "relies on issue order to follow";
    if (earlier.kind != AccessKind::kMmaWrite) return forgive("mma-order", kRelation);
    if (earlier.accumulator != access_.accumulator) return false;
    return earlier.depth == access_.depth || forgive("mma-shape-order", kRelation);
  }
  if (earlier.kind == AccessKind::kCommit && earlier.site.cta == access_.site.cta &&
      (access_.kind == AccessKind::kBarrierInvalidate || access_.kind == AccessKind::kCtaExit)) {
    return forgive("unobserved-commit", "has not waited for");
  }
  if (stores_same && earlier.kind == AccessKind::kStore) {
    return forgive("same-value-store", "has the same value as, but races with,");
  }
  return false;
}

void Recorder::check_scope(const Access& earlier, Mask lanes) const {
  if (earlier.kind == AccessKind::kAsyncStore) {
    if (clock_->time_of(earlier.cluster_agent) >= earlier.time) return;
  } else if (earlier.kind == AccessKind::kStore || earlier.kind == AccessKind::kAtomic) {
    if (clock_->covers(Clock::kClusterWide, earlier.warp, lanes, earlier.time)) return;
  } else {
    return;
  }
  if (shadow_.contracts_.enforces("cluster-scope")) {
    report("cluster-scope", "needs a release and an acquire at cluster scope to follow", earlier,
           lanes);
  }
}

void Recorder::check_proxy_fence(const Access& earlier, Mask lanes) const {
  if (earlier.kind == AccessKind::kAsyncStore) {
    report("unsupported", "is in another proxy than", earlier, lanes);
  }
  if (clock_->covers(Clock::kProxyFenced, earlier.warp, lanes, earlier.time)) return;
  const bool after_read =
      traits(earlier.kind).effect == kReads || earlier.kind == AccessKind::kStrongLoad;
  const char* rule = after_read ? "proxy-fence-after-read" : "proxy-fence";
  if (!after_read || shadow_.contracts_.enforces(rule)) {
    report(rule, "has no fence.proxy.async after", earlier, lanes);
  }
}

void Recorder::check_tcgen05_fences(const Access& earlier, Mask lanes) const {
  if (earlier.warp_wide && access_.warp_wide && earlier.warp == access_.warp) return;
  if (earlier.agent && earlier.agent == access_.agent) return;
  const char* missing = "has no tcgen05.fence::after_thread_sync since it learnt of";
  if (earlier.agent) {  // a commit includes the fence before
    if (after_fence_->time_of(*earlier.agent) >= earlier.time) return;
  } else if (after_fence_->covers(Clock::kTcgenFenced, earlier.warp, lanes, earlier.time)) {
    return;
  } else if (!clock_->covers(Clock::kTcgenFenced, earlier.warp, lanes, earlier.time)) {
    missing = "lacks a tcgen05.fence::before_thread_sync behind";
  }
  if (shadow_.contracts_.enforces("tcgen05-fence"))
    report("tcgen05-fence", missing, earlier, lanes);
}

std::string Recorder::describe_place() const {
  if (space_ == Space::kTensor) {
    return cat("TMEM lanes from ", address_ >> 16, ", column ", low_bits(address_, 16));
  }
  return cat(space_ == Space::kGlobal ? "global" : "shared", " address ", Hex{address_});
}

void Recorder::report(const char* rule, const char* relation, const Access& earlier,
                      Mask lanes) const {
  fail(rule, "this ", traits(access_.kind).name, describe_lanes(lanes_), " at ", describe_place(),
       " ", relation, " the ", traits(earlier.kind).name, " of CTA ", earlier.site.cta, " warp ",
       earlier.site.warp, describe_lanes(lanes), ", ", shadow_.kernel_.quote(earlier.site.line));
}

}  // namespace ptx
