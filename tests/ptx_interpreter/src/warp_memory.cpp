// A warp's view of memory, and of what has happened before it.
#include "launch.h"
#include "warp.h"

namespace ptx {
namespace {

Space space_of_generic(uint64_t address) {
  for (const Space space : {Space::kShared, Space::kLocal, Space::kParam}) {
    if (address >> kWindowShift == window_of(space) >> kWindowShift) return space;
  }
  return Space::kGlobal;
}

Location locate_unshared(Space space, uint8_t* data, uint64_t size, uint64_t address,
                         uint32_t bytes) {
  if (address >= size || bytes > size - address) {
    fail("out-of-bounds", bytes, " bytes at ", space == Space::kLocal ? "local" : "parameter",
         " offset ", address, " of ", size);
  }
  return {space, address, data + address};
}

}  // namespace

Location Warp::locate(Space space, uint64_t address, uint32_t bytes, int lane, bool for_writing) {
  if (space == Space::kGeneric) {
    space = space_of_generic(address);
    address -= window_of(space);
    if (space == Space::kShared) space = Space::kSharedCluster;
  }
  if (address % bytes != 0) {
    fail("misaligned", "lane ", lane, " accesses ", bytes, " bytes at ", Hex{address});
  }
  switch (space) {
    case Space::kShared:
      return cta.locate(address, bytes);
    case Space::kSharedCluster:
      return cluster.owner_of(address).locate(address, bytes);
    case Space::kLocal: {
      const uint32_t size = launch.kernel.local_bytes;
      return locate_unshared(space, local_memory_.data() + lane * size, size, address, bytes);
    }
    case Space::kParam:
      if (for_writing) fail("out-of-bounds", "a write to a parameter");
      return locate_unshared(space, launch.parameters.data(), launch.parameters.size(), address,
                             bytes);
    default:
      if (launch.kernel.is_in_strings(address)) fail("unsupported", "an access to a global array");
      require_previous_grid_done(lane);
      return launch.memory.locate(address, bytes, for_writing);
  }
}

void Warp::require_previous_grid_done(int lane) const {
  if (launch.options.overlaps_previous && clocks[lane].time_of(kPreviousGrid) == 0) {
    fail("grid-dependency", "global memory is accessed before griddepcontrol.wait");
  }
}

AccessId Warp::add_access(AccessKind kind, bool warp_wide) {
  return launch.shadow.add({kind, site(), cluster.index, id, warp_wide, std::nullopt, time});
}

AccessId Warp::add_async_access(AccessKind kind, Agent agent, uint32_t end_time) {
  return launch.shadow.add({kind, site(), cluster.index, id, false, agent, end_time});
}

Recorder Warp::recorder(AccessId access, Mask lanes) {
  return {launch.shadow, access, lanes, clocks.known_to_all(lanes),
          at_tcgen05_fence.known_to_all(lanes)};
}

void Warp::release(Mask lanes, Clock& into) {
  clocks.add_to(into, lanes);
  into.raise(Clock::kOrdered, id, lanes, time);
  into.raise(progress, time++);
}

void Warp::release_relaxed(Mask lanes, Clock& into) {
  at_release_fence.add_to(into, lanes);
  into.raise(progress, time++);
}

// A copy ends after it is issued, but it does not publish its issuer's loads and stores.
Clock Warp::start_copy(int lane) {
  Clock at_issue;
  at_issue.join_agents(clocks[lane]);
  at_issue.raise(progress, time++);
  return at_issue;
}

// What another CTA did reaches further only if it came here at cluster scope itself.
void Warp::widen_to_cluster(Clock& released) const {
  released.promote(Clock::kClusterWide, id - index, launch.warps_per_cta());
}

void Warp::acquire(Mask lanes, const Clock& from) {
  clocks.update(lanes, [&](Clock& clock) { clock.join(from); });
}

void Warp::learn(Mask lanes, Agent agent, uint32_t agent_time) {
  clocks.update(lanes, [&](Clock& clock) { clock.raise(agent, agent_time); });
}

}  // namespace ptx
